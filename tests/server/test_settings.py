import re
from pathlib import Path

import pytest

from bucketwheel.server.errors import SettingError
from bucketwheel.server.settings import DECLARATIONS, Settings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "given", "held"),
    [
        ("port", "80", 80),
        ("port", " 0 ", 0),
        ("threads", "10_000", 10_000),
        ("threads", None, None),
        ("max_buffered", "256MiB", 256 * 2**20),
        ("max_buffered", "1.5 gib", 3 * 2**29),
        ("max_buffered", "2MB", 2_000_000),
        ("max_buffered", "4096", 4096),
        ("max_buffered", 4096, 4096),
        ("drain_timeout", "30", 30.0),
        ("drain_timeout", 30, 30.0),
        ("drain_timeout", "30s", 30.0),
        ("drain_timeout", "20ms", 0.02),
        ("drain_timeout", ".5", 0.5),
        ("drain_timeout", "2m", 120.0),
        ("drain_timeout", "1H", 3600.0),
        ("keepalive_idle", "2m", 120),
        ("log_level", "DEBUG", "debug"),
        ("data_dir", "some/folder", Path("some/folder")),
        ("data_dir", "~/data", Path.home() / "data"),
        ("paradigm", dict, dict),
    ],
)
def test_a_value_is_parsed(name, given, held):
    value = getattr(Settings(**{name: given}), name)
    assert (value, type(value)) == (held, type(held))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("port", 65536),
        ("port", -1),
        ("port", "http"),
        ("port", None),
        ("port", True),
        ("threads", 0),
        ("threads", 2.5),
        ("threads", "2.5"),
        ("threads", "1,000"),
        ("threads", "4s"),
        ("threads", 2**31),
        ("max_buffered", "256M"),
        ("max_buffered", "1024.5"),
        ("max_buffered", 256),
        ("drain_timeout", "soon"),
        ("drain_timeout", "-1s"),
        ("drain_timeout", float("nan")),
        ("drain_timeout", float("inf")),
        ("drain_timeout", 10**400),
        ("host", ""),  # To a socket, this would mean every interface.
        ("host", 1),
        ("keepalive_idle", "500ms"),
        ("log_format", "xml"),
        ("data_dir", ""),
        ("data_dir", "a\0b"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, given):
    with pytest.raises(SettingError, match=f"^{name} must be .*, not {re.escape(repr(given))}"):
        Settings(**{name: given})


def test_min_threads_may_not_pass_threads():
    assert Settings(min_threads=4, threads=4).min_threads == 4
    with pytest.raises(SettingError, match=r"min_threads \(5\) is above threads \(4\)"):
        Settings(min_threads=5, threads=4)


def test_an_update_keeps_the_rest_and_catches_a_slip():
    assert Settings(port=1).updated({"threads": "2"}) == Settings(port=1, threads=2)
    with pytest.raises(SettingError, match=r"treads is not a setting. Did you mean threads\?"):
        Settings().updated({"treads": 2})


def test_the_docs_list_every_setting_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    # Not the table of the defaults under --etcd, which names some settings again.
    tables = "".join(re.findall(r"^\| Flag \| Default \|.*?\n\n", page, re.MULTILINE | re.DOTALL))
    found = re.findall(r"^\| `--([a-z-]+)` \| (.*?) \|", tables, re.MULTILINE)
    assert sorted(flag for flag, _ in found) == sorted(x.replace("_", "-") for x in DECLARATIONS)
    rows = dict(found)
    for name, declaration in DECLARATIONS.items():
        if declaration.default is not None:
            shown = rows[name.replace("_", "-")].strip("`")
            assert declaration.parse(shown, name) == declaration.default
