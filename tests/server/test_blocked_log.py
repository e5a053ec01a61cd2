"""A log that nobody reads holds up nothing, and what it drops is counted."""

import json
import logging
import os
import queue
import re
import subprocess
import threading
from contextlib import closing, contextmanager

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import log_queue
from bucketwheel.server.log_queue import queue_handler
from bucketwheel.server.logs import log
from support.admin import fetch
from support.apps import app_with_login, echo
from support.collector import converse
from support.peer import Peer
from support.process import COMMAND, Running, environment, serving
from support.waiting import PATIENCE, eventually

APP = """
import logging, sys, threading, warnings
from bucketwheel.server import Accept, App, Reject
app = App()
app.login(lambda _, frame: Reject() if frame == b"bad" else Accept(frame.decode(), reply=b"OK"))

@app.message
def flood(device, frame):
    for number in range(int(frame)):
        logging.getLogger("mine").warning("%d %s", number, "x" * 3000)
    warnings.warn("a warning")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    return b"done"
"""
OWN_HANDLER = """
class Own(logging.Handler):
    def emit(self, record):
        print(record.getMessage(), file=sys.__stderr__)
logging.root.addHandler(Own())
"""
slow = pytest.mark.slow


@contextmanager
def flooded(folder, *flags, more=""):
    """A server whose output is a full pipe, after more messages than its queue holds."""
    (folder / "app.py").write_text(APP + more)
    with subprocess.Popen(
        [COMMAND, "serve", "app.py", "--port", "0", *flags],
        cwd=folder,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            port = int(re.search(r"listening on \S+:(\d+)", process.stdout.readline())[1])
            with closing(Peer(port)) as peer:
                assert peer.ask(b"meter") == b"OK"
                assert peer.ask(b"2000") == b"done"
            assert converse(port, b"bad\n") == []  # The server's own logger reports this.
            assert converse(port, b"other\n") == [b"OK"]
            yield process
        finally:
            process.kill()


@slow
@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ([], ""),
        (["--processes", "1"], ""),
        ([], "logging.basicConfig()"),
        ([], "logging.basicConfig(stream=sys.stdout)"),
        ([], "logging.basicConfig(filename='/dev/stderr')"),
        ([], OWN_HANDLER),
    ],
    ids=["alone", "workers", "root-stderr", "root-stdout", "root-file", "root-own"],
)
def test_a_full_pipe_stops_neither_logins_nor_the_admin_api_nor_a_signal(tmp_path, flags, more):
    with flooded(tmp_path, *flags, more=more) as process:
        assert AdminClient(tmp_path / "bucketwheel-data").status()["dropped_log_messages"] > 0
        process.terminate()
        assert process.wait(PATIENCE) == 0


@slow
def test_once_the_log_flows_it_says_how_much_it_dropped_and_has_the_last_lines(tmp_path):
    with flooded(tmp_path, "--log-format", "json") as process:
        server = Running(process)
        server.expect("rejected")
        dropped = AdminClient(tmp_path / "bucketwheel-data").status()["dropped_log_messages"]
        assert server.stop() == 0
    lines = [line for line in server.output.splitlines() if line.startswith("{")]
    messages = "\n".join(json.loads(line)["message"] for line in lines)
    assert sum(map(int, re.findall(r"(\d+) log messages were dropped", messages))) == dropped
    assert len(re.findall(r"\d+ xxx", messages)) == 2000 - dropped < 2000
    assert "Stopping" in messages


def test_a_root_logger_that_writes_to_a_file_has_written_before_the_reply(tmp_path):
    (tmp_path / "app.py").write_text(APP + "logging.basicConfig(filename='log')")
    with serving("app.py", cwd=tmp_path) as server:
        assert converse(server.port, b"meter\n2000\n") == [b"OK", b"done"]
        assert (tmp_path / "log").read_text().count("WARNING:mine") == 2000


def test_a_blocked_handler_does_not_hold_up_an_embedded_server(serve, gate, tmp_path, monkeypatch):
    messages = []

    class Blocked(logging.Handler):
        def emit(self, record):
            gate.wait()
            messages.append(record.getMessage())

    monkeypatch.setattr(log, "handlers", [Blocked()])
    monkeypatch.setattr(log_queue, "CAPACITY_BYTES", 1)
    app = app_with_login()
    echo(app)
    server = serve(app, data_dir=tmp_path, admin_port=0)
    before = server.statistics().dropped_log_messages
    for _ in range(4):
        assert fetch(server.server, "/status", authorization=None)[0] == 401  # Logs on the loop.
        gate.expect()
    assert server.log_in("meter").ask(b"hello") == b"hello"
    assert server.statistics().dropped_log_messages == before + 2
    metrics = fetch(server.server, "/metrics")[1]
    assert f"bucketwheel_dropped_log_messages_total {before + 2}.0" in metrics
    gate.open()
    eventually(lambda: len(messages) == 3)
    assert messages[1].startswith("2 log messages were dropped")


def test_a_write_that_fails_is_counted_and_reported_later():
    written, is_mended = [], threading.Event()

    def write(batch):
        if not is_mended.is_set():
            raise OSError(os.strerror(28))
        written.extend(batch)

    with closing(log_queue.LogQueue(write, "lost {}".format)) as queue:
        for message in ("one", "two"):
            queue.put(message, 1)
            assert log_queue.flush_logs()
        is_mended.set()
        queue.put("three", 1)
        assert log_queue.flush_logs()
    assert written == ["lost 2", "three"]


def test_a_queued_handler_keeps_its_later_filters_and_its_structured_messages():
    emitted = queue.SimpleQueue()
    handler = logging.Handler()
    handler.emit = emitted.put
    queue_handler(handler)
    handler.addFilter(lambda record: "secret" not in record.getMessage())
    logger = logging.Logger("mine")
    logger.addHandler(handler)
    logger.error("secret=%d", 1)
    logger.error({"event": "stored"})
    assert emitted.get(timeout=PATIENCE).msg == {"event": "stored"}
    handler.handle._records.queue.close()
