"""Threads that own their turns also hand out those of others, which must not starve their own."""

import threading

import pytest

from bucketwheel.paradigms.threads import Threads
from support.apps import app_with_login, echo
from support.waiting import Gate, eventually


@pytest.mark.parametrize("strategy", ["round-robin", "fair"])
def test_a_stream_of_logins_does_not_keep_a_thread_from_its_devices(
    serve, gate, monkeypatch, strategy
):
    app = app_with_login()
    events = echo(app, gate)
    server = serve(app, paradigm="thread-per-object", objects_per_thread=9, strategy=strategy)
    busy, next_in_line = server.log_in("busy"), server.log_in("next")
    assert next_in_line.ask(b"hello") == b"hello"
    busy.send_lines(b"wait")
    gate.expect()

    others, start = Gate(), Threads.start

    def start_login(threads, *args, **options):
        """Only the devices' thread gets to hand out turns."""
        if "device" in threading.current_thread().name:
            events.append("login")
        else:
            others.wait()
        return start(threads, *args, **options)

    monkeypatch.setattr(Threads, "start", start_login)
    try:
        server.connect().send_lines(b"first")
        others.expect()
        next_in_line.send_lines(b"reading")
        server.expect(table_depth=1)
        for number in range(5):
            server.connect().send_lines(b"%d" % number)
        server.expect(table_depth=6)
        gate.open()
        eventually(lambda: b"reading" in events)
    finally:
        others.open()
    assert events[: events.index(b"reading")].count("login") <= 2
