import queue
import sys

import pytest

from bucketwheel.server.errors import StartupError
from bucketwheel.server.process.loading import load_app

SOURCE = "from bucketwheel.server import App\n{} = App()\nlimit = 3\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "fleet").mkdir()
    (tmp_path / "meters.py").write_text(SOURCE.format("app"))
    (tmp_path / "queue.py").write_text(SOURCE.format("app"))
    (tmp_path / "fleet/trackers.py").write_text(SOURCE.format("gateway"))
    (tmp_path / "fleet/main.py").write_text("from trackers import gateway as app")
    (tmp_path / "empty.py").touch()
    (tmp_path / "needy.py").write_text("import needy_driver")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("meters", "fleet", "fleet.trackers", "trackers", "main", "empty", "needy"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "module", "name"),
    [
        ("meters:app", "meters", "app"),
        ("meters", "meters", "app"),
        ("meters.py", "meters", "app"),
        ("./meters.py:app", "meters", "app"),
        ("fleet.trackers:gateway", "fleet.trackers", "gateway"),
        ("fleet/trackers.py:gateway", "trackers", "gateway"),
        ("fleet/main.py", "trackers", "gateway"),  # It imports a sibling.
    ],
)
def test_each_form_finds_the_app(target, module, name):
    assert load_app(target) is getattr(sys.modules[module], name)


def test_a_file_does_not_supersede_a_module_of_its_name():
    load_app("queue.py")
    assert sys.modules["queue"] is queue


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("metres:app", r"no module metres .* Did you mean meters\?"),
        ("metres.py", r"no file metres.py. Did you mean meters.py\?"),
        ("fleet.tracker:gateway", r"Did you mean fleet.trackers\?"),
        ("fleet/trackers", r"Did you mean fleet/trackers.py\?"),
        ("meters.app", r"Did you mean meters:app\?"),
        ("meters:ap", r"nothing named ap. Did you mean :app\?"),
        ("fleet/trackers.py", r"nothing named app. Did you mean :gateway\?"),
        ("meters:limit", "limit in .* is of type int, not bucketwheel.server.App"),
        ("empty.py", r"Add `app = App\(\)`"),
        (":app", "Give MODULE:APP or FILE.py"),
        ("nowhere/else.py", "no file nowhere/else.py. Give MODULE:APP"),
    ],
)
def test_a_slip_is_explained(target, message):
    with pytest.raises(StartupError, match=message):
        load_app(target)


@pytest.mark.parametrize("target", ["needy:app", "needy.py"])
def test_a_failed_import_inside_the_module_is_not_taken_for_a_slip(target):
    with pytest.raises(ModuleNotFoundError, match="needy_driver"):
        load_app(target)
