"""`tap` and `replay`, as a user runs them."""

import json
import signal
import stat
from contextlib import closing
from itertools import takewhile

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.capture import CaptureError, CaptureWriter
from bucketwheel.clients.tap_text import event_lines
from bucketwheel.clients.tokens import device_token, read_secret
from bucketwheel.server import App, Listener
from bucketwheel.server.cli.replay import replay
from bucketwheel.server.collector import collector
from support.apps import app_with_login, echo
from support.peer import Peer
from support.process import run, running, serving

VERSION_1 = '{"format": "bucketwheel-capture", "version": 1}\n'


def login_app():
    echo(app := app_with_login())
    return app


def capture(folder, *steps, transport="tcp"):
    """A step is (kind, bytes), or (kind, bytes, other fields)."""
    events = [{"kind": "open", "transport": transport}]
    events += [{"kind": kind, "hex": data.hex(), **dict(*more)} for kind, data, *more in steps]
    path = folder / "capture"
    path.write_text(VERSION_1 + "".join(f"{json.dumps(each)}\n" for each in events))
    return path


def status_of(path, **flags):
    try:
        replay(path, **flags)
    except SystemExit as exit:
        return exit.code
    return 0


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--processes", 2)], ids=["alone", "workers"])
def test_a_capture_holds_no_token_and_replays(tmp_path, flags):
    (tmp_path / "secret").write_text("s" * 40)
    secret = "--device-secret-file", "secret"
    token = device_token(read_secret(tmp_path / "secret"), "m-1").encode()
    with serving(*secret, *flags, cwd=tmp_path) as server:
        port = server.port
        with running("tap", "m-*", "-o", "m.tap", cwd=tmp_path) as tap:
            tap.expect("Tapping m-")
            for _ in range(4):
                with closing(Peer(port)) as peer:
                    assert peer.ask(b"HELLO m-1 " + token) == peer.ask(b"\x1b[2J21.5") == b"OK"
            tap.expect(r"(?s)(closed \(.*){4}")
            assert tap.stop(signal.SIGINT) == 0
        assert "HELLO m-1 ******" in tap.output and ".[2J21.5." in tap.output
        assert '"kind": "line"' in tap.output and "\x1b" not in tap.output
        text = (tmp_path / "m.tap").read_text()
        assert text.startswith(VERSION_1) and token[:6].hex() not in text
        assert stat.S_IMODE((tmp_path / "m.tap").stat().st_mode) == 0o600

        played = run("replay", "m.tap", "--port", port, *secret, cwd=tmp_path)
        assert played.stdout == "Played 4 connections with 8 replies: no differences.\n"
        assert played.returncode == 0
        masked = run("replay", "m.tap", "--port", port, cwd=tmp_path)
        assert masked.returncode == 2 and "Left out 4 connections" in masked.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replies", "said"),
    [
        ([b"ho\n"], "Line 6, meter: the replies differ at byte 1"),
        ([b"hi\n", b"more\n"], "captured 8 bytes"),
        ([], "captured 0 bytes"),
    ],
    ids=["wrong", "missing", "extra"],
)
def test_replay_shows_where_replies_differ(serve, tmp_path, capsys, replies, said):
    steps = ("in", b"a\n"), ("out", b"OK\n"), ("in", b"hi\n", {"device": "meter"})
    path = capture(tmp_path, *steps, *(("out", each) for each in replies))
    assert status_of(path, port=serve(login_app()).server.port, timeout=2) == 1
    output = capsys.readouterr().out
    assert said in output and output.endswith("1 difference.\n")


@pytest.mark.slow
def test_replay_sends_datagrams(serve, tmp_path):
    app = App()
    app.message(lambda device, frame: frame.upper())
    port = serve([Listener(app, 0, transport="udp")]).server.port
    path = capture(tmp_path, ("in", b"a"), ("out", b"A"), transport="udp")
    assert status_of(path, port=port) == 0


def test_a_login_file_takes_the_place_of_a_masked_login(serve, tmp_path):
    server = serve(login_app())
    masked = "in", b"****", {"masked": 4, "is_frame": True}
    padding = "in", b"\n", {"is_padding": True}
    path = capture(tmp_path, masked, padding, ("out", b"OK\n", {"device": "m"}))
    (login := tmp_path / "login").write_bytes(b"my-{device}\n")
    assert status_of(path, port=server.server.port, login_file=login) == 0
    assert server.server.device("my-m")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a capture"),
        (VERSION_1.replace("1", "2"), "has format 2"),
        (VERSION_1 + '{"kind": "open"}\n{"kind": "in", "hex": "4', "Line 3 of"),
        ("\ufeff" + VERSION_1.replace("\n", "\r\n\r\n"), "has no connection"),
    ],
)
def test_a_bad_capture_is_refused_before_anything_is_sent(serve, tmp_path, capsys, text, cause):
    server = serve(login_app())
    (path := tmp_path / "capture").write_text(text)
    assert status_of(path, port=server.server.port) == 2
    assert cause in capsys.readouterr().err
    assert server.server._engine.listeners[0].accepted == 0


def test_only_a_capture_is_replaced_and_its_mode_is_not_kept(tmp_path):
    path = capture(tmp_path)
    path.chmod(0o644)
    CaptureWriter(path).close()
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (VERSION_1, 0o600)
    path.write_text("notes")
    with pytest.raises(CaptureError, match="is not a capture"):
        CaptureWriter(path)


def test_a_device_s_text_stays_text():
    reading = {"data": {"text": "\x9b2J\u202e"}}
    event = {"kind": "reading", "time": 0, "device": "a\x1b[2J\n", "reading": reading}
    assert all(line.isprintable() for line in event_lines(event))


@pytest.mark.slow
@pytest.mark.parametrize(("start", "id"), [(b"\r\n", "m"), (b"", "f" * 40)], ids=["blank", "hex"])
def test_the_secret_replays_any_login_that_the_collector_took(serve, tmp_path, start, id):
    (secret := tmp_path / "secret").write_text("s" * 40)
    server = serve(collector(tmp_path), data_dir=tmp_path, device_secret_file=secret)
    login = f"HELLO {id} {device_token(read_secret(secret), id)}".encode()
    path = tmp_path / "capture"
    with AdminClient(tmp_path).tap(None) as tap, closing(CaptureWriter(path)) as writer:
        peer = server.connect()
        assert peer.ask(start + login) == peer.ask(b"21.5") == b"OK"
        peer.finish()
        writer.write(takewhile(lambda event: event["kind"] != "close", tap))
    assert status_of(path, port=server.server.port, device_secret_file=secret) == 0
