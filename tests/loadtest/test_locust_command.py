"""`bucketwheel locust` changes locust's defaults, and nothing that the user has chosen."""

import json
import shlex
import sys

import psutil
import pytest

from bucketwheel.loadtest.locust_command import locust
from support.mock_server import refusing_port
from support.process import run, running
from support.waiting import eventually

# It ends locust before any socket is opened.
SHOW_CHOICES = """
import json
from locust import User, events, task

class Mine(User):
    {body}
    @task
    def nothing(self): pass

@events.init.add_listener
def show(environment, **_):
    print(json.dumps([environment.host or Mine.host, environment.parsed_options.web_host]))
    raise SystemExit
"""


def test_without_locust_it_names_the_command_that_installs_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "locust", None)
    with pytest.raises(SystemExit, match="2"):
        locust("--headless")
    assert f"{shlex.quote(sys.executable)} -m pip install locust\n" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--help"], "--spawn-rate"), (["--version"], "locust 2"), (["-l"], "Storm")],
)
def test_flags_reach_locust_whatever_files_the_folder_has(tmp_path, flags, said):
    for name in "locust.py", "locustfile.py":
        (tmp_path / name).write_text("raise SystemExit('the wrong file')")
    done = run("locust", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert said in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env", "config", "body", "chosen"),
    [
        (["-f", "mine.py"], {}, "", "", ["tcp://127.0.0.1:7450", "127.0.0.1"]),
        (["-fmine.py"], {}, "", "host = 'own'", ["own", "127.0.0.1"]),
        (["--locustfile=mine.py", "-H", "flag", "--web-host=::1"], {}, "", "", ["flag", "::1"]),
        ([], {"LOCUST_LOCUSTFILE": "mine.py", "LOCUST_HOST": "env"}, "", "", ["env", "127.0.0.1"]),
        ([], {}, "locustfile = mine.py\nhost = file\nweb-host = ::1", "", ["file", "::1"]),
    ],
    ids=["default", "class", "flags", "variables", "config file"],
)
def test_the_users_own_choices_win(tmp_path, flags, env, config, body, chosen):
    (tmp_path / "mine.py").write_text(SHOW_CHOICES.format(body=body))
    (tmp_path / "locust.conf").write_text(config)
    done = run("locust", "--headless", *flags, cwd=tmp_path, env=env)
    assert json.loads(done.stdout) == chosen, done.stderr


@pytest.mark.slow
def test_the_page_and_the_master_listen_only_on_loopback(tmp_path):
    with refusing_port() as page, refusing_port() as master:
        pass
    flags = "--web-port", page, "--master", "--master-bind-port", master
    with running("locust", *flags, cwd=tmp_path) as command:
        command.expect(f"http://127.0.0.1:{page}")
        process = psutil.Process(command.process.pid)
        eventually(lambda: len(process.net_connections()) == 2)
        addresses = {tuple(each.laddr) for each in process.net_connections()}
    assert addresses == {("127.0.0.1", page), ("127.0.0.1", master)}
