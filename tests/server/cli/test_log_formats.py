import json
import re
from contextlib import closing

from support.peer import Peer
from support.process import running

APP = """
import logging
from bucketwheel.server import App

app = App()

@app.message
def message(device, frame):
    text = frame.decode().replace("|", "\\n")
    logging.getLogger("mine").warning("got %s", text)
    raise ValueError(text)
"""
ESCAPED = r"x\nFORGED \x1b[2J\x9b"


def log_of(folder, *flags):
    (folder / "app.py").write_text(APP)
    with running("serve", "app.py", "--port", 0, *flags, cwd=folder) as server:
        with closing(Peer(int(server.expect(r"listening on \S+:(\d+)")[1]))) as peer:
            peer.send_lines("x|FORGED \x1b[2J\x9b".encode())
            assert peer.finish() == b""
        assert server.stop() == 0
        return server.output


def test_text_escapes_every_logger_and_debug_shows_ordinary_closes(tmp_path):
    log = log_of(tmp_path, "--log-level", "debug")
    assert f" WARNING got {ESCAPED}\n" in log
    assert f"\n  ValueError: {ESCAPED}\n" in log
    assert re.search(r" DEBUG \S+: closed \(eof\)\n", log)
    assert log.replace("\n", "").isprintable()


def test_every_line_is_json_and_the_level_leaves_out_what_is_below_it(tmp_path):
    log = log_of(tmp_path, "--log-format", "json", "--log-level", "error")
    entries = [json.loads(line) for line in log.splitlines()]
    assert [entry["level"] for entry in entries] == ["info", "error", "info"]  # Start and stop.
    assert entries[1]["traceback"].endswith(f"\n  ValueError: {ESCAPED}")
