"""A password that is typed into a URL is never printed, wherever the URL was given."""

import json

import pytest

from bucketwheel.server.cli.sources import load_settings
from bucketwheel.server.errors import SettingError
from bucketwheel.server.settings import Settings
from support.process import run

URL = "http://me:hunter2@127.0.0.1:1"


@pytest.mark.parametrize(
    "given",
    [
        URL,
        "http://:hunter2@127.0.0.1:1",
        "me:hunter2@127.0.0.1:1",
        "http://me:hunter2@127.0.0.1",
        "http://me:hunter2, hunter2/@#'hunter2@127.0.0.1:1",
        "http://me:12#hunter2@127.0.0.1:1",
        "http://me:hunter2://hunter2@127.0.0.1:1",
        "http://127.0.0.1:1?user=me&password=hunter2",
        "http://127.0.0.1:1?password=hunter2@hunter2",
        f"http://127.0.0.1:2,{URL},{URL}",
        ["http://127.0.0.1:2", URL],
    ],
)
def test_no_source_of_settings_shows_it(given, tmp_path, monkeypatch):
    def refusal(load, *arguments, **keywords):
        with pytest.raises(SettingError, match="--etcd-password-file") as caught:
            load(*arguments, **keywords)
        return str(caught.value)

    text = given if isinstance(given, str) else ",".join(given)
    (tmp_path / "config.toml").write_text(f"etcd = {json.dumps(given)}")
    said = refusal(Settings, etcd=given) + refusal(load_settings, {"etcd": text}, None)
    said += refusal(load_settings, {}, tmp_path / "config.toml")
    monkeypatch.setenv("BUCKETWHEEL_ETCD", text)
    assert "hunter2" not in said + refusal(load_settings, {}, None)


def test_the_rest_of_the_url_is_shown_even_for_the_wrong_setting():
    with pytest.raises(SettingError, match=r"not 'http://\*\*\*@127\.0\.0\.1:1'"):
        Settings(etcd_prefix=URL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["serve", "--etcd", URL],
        ["serve", f"--etcdd={URL}"],
        ["serve", "--etcd", "127.0.0.1:1,", URL],
        ["serve", "--etcd", "127.0.0.1:1,", URL.removeprefix("http://")],
        [f"--etcd={URL}", "serve"],
        ["cluster", "--etcd", "127.0.0.1:1", URL],
    ],
)
def test_no_slip_on_the_command_line_shows_it(arguments, tmp_path):
    ended = run(*arguments, cwd=tmp_path)
    assert ended.returncode and "***@127.0.0.1" in ended.stderr
    assert "hunter2" not in ended.stdout + ended.stderr
