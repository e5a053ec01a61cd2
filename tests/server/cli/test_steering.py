"""status, devices, disconnect, set and top, as an operator runs them."""

import json
import os
import select
import signal
import subprocess
import termios
from urllib.parse import quote

import pytest

from bucketwheel.server.cli.devices import devices, disconnect
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.cli.sources import load_settings
from bucketwheel.server.cli.status import set as set_command
from bucketwheel.server.cli.status import status
from bucketwheel.server.cli.top import top
from support.admin import AWKWARD_IDS, app_of_any_id
from support.process import COMMAND, environment, run, serving
from support.waiting import PATIENCE


@pytest.fixture
def harness(serve, tmp_path, monkeypatch):
    """A server in the folder where commands look by default."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", environment())
    return serve(app_of_any_id(), data_dir=tmp_path / "bucketwheel-data", admin_port=0)


def test_commands_find_a_server_and_know_when_it_was_killed(tmp_path):
    with serving("--data-dir", "here", "--admin-port", 0, cwd=tmp_path) as server:
        server.expect(r"admin API is at http://127\.0\.0\.1:\d+")
        done = run("set", "Strategy=fair", "threads=32", "--data-dir", "here", cwd=tmp_path)
        assert done.stdout == "Now thread-pool with fair, on up to 32 threads.\n"
        done = run("status", "--json", cwd=tmp_path, env={"BUCKETWHEEL_DATA_DIR": "here"})
        assert json.loads(done.stdout)["threads"] == 32
        server.stop(signal.SIGKILL)
    done = run("devices", "--data-dir", "here", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "No server is running in the data folder here" in done.stderr


def test_ids_reach_the_terminal_as_text(harness, capsys):
    for id in AWKWARD_IDS:
        harness.log_in(quote(id, errors="surrogatepass"))
    devices(json=True)
    assert [each["id"] for each in json.loads(capsys.readouterr().out)] == sorted(AWKWARD_IDS)
    devices()
    assert capsys.readouterr().out.count("\n") == 1 + len(AWKWARD_IDS)
    devices()
    for id in AWKWARD_IDS:
        devices(id)
        disconnect(id)
    assert capsys.readouterr().out.replace("\n", "").isprintable()


def test_a_url_takes_its_token_from_the_folder_a_variable_or_a_file(harness, tmp_path, capsys):
    url, kept = harness.server.admin_url, tmp_path / "bucketwheel-data" / "admin.token"
    status(target=Target(admin=url))
    with pytest.raises(SystemExit, match="Cannot read the admin token"):
        status(target=Target(admin=url, data_dir="elsewhere"))
    os.environ["BUCKETWHEEL_ADMIN_TOKEN"] = kept.read_text()
    status(target=Target(admin=f"{url}/", data_dir="elsewhere"))
    assert load_settings({}, None)  # So `serve` is not stopped by the variable.
    os.environ["BUCKETWHEEL_ADMIN_TOKEN"] = "wrong"
    with pytest.raises(SystemExit, match="token is missing or wrong"):
        status(target=Target(admin=url))
    status(target=Target(admin=url, token_file=kept))
    assert capsys.readouterr().out.count("thread-pool") == 3
    for bad in "7451", "ftp://127.0.0.1", "http://127.0.0.1:port", "":
        with pytest.raises(SystemExit, match="is not a URL"):
            status(target=Target(admin=bad))


def test_set_refuses_bad_input_and_restores_a_default(harness):
    set_command("threads=3", "max-wait=1s")
    for changes, words in [
        ((), "nothing to set"),
        (("threads", "4"), "NAME=VALUE"),
        (("threads=4", "THREADS=5"), "twice"),
        (("threads=1.5",), "whole number"),
        (("thread=4",), "Did you mean threads"),
        (("self=4",), "cannot be set"),
    ]:
        with pytest.raises(SystemExit, match=words):
            set_command(*changes)
    assert harness.server.threads == 3
    set_command("threads=default")
    assert harness.server.threads == 64


def test_top_off_a_terminal_prints_one_plain_view(harness, capsys):
    top(interval=0.1)
    text = capsys.readouterr().out
    assert text.count("Frames/s") == 1
    assert "\x1b" not in text
    with pytest.raises(SystemExit, match="--interval must be"):
        top(interval=0)


@pytest.mark.parametrize(("ending", "code"), [("q", 0), ("ctrl-c", 0), ("server stops", 1)])
def test_top_leaves_the_terminal_as_it_was(harness, ending, code):
    ours, theirs = os.openpty()
    before, screen = termios.tcgetattr(theirs), bytearray()

    def expect(text):
        while text not in screen:
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen.extend(os.read(ours, 65536))

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen([COMMAND, "top"], env=environment({"TERM": "xterm"}), **streams)
    try:
        expect(b"Frames/s")
        expect(b"q or Ctrl-C: quit")
        if ending == "q":
            os.write(ours, b"q")
        elif ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            harness.close()
        expect(b"\x1b[?1049l")  # Back from the alternate screen.
        assert process.wait(PATIENCE) == code
        assert termios.tcgetattr(theirs) == before
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
