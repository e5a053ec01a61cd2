"""bucketwheel send, and the admin route and client method under it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.clients.admin import AdminClient, Refused
from bucketwheel.server.cli.devices import send
from bucketwheel.server.cli.remote import Target
from support.apps import app_with_login, echo
from support.process import run
from support.waiting import PATIENCE


@pytest.fixture
def server(serve, tmp_path):
    app = app_with_login()
    echo(app)
    return serve(app, data_dir=tmp_path)


@pytest.fixture
def peer(server):
    peer = server.log_in("d")
    assert peer.ask(b"up") == b"up"
    return peer


@pytest.fixture
def sending(tmp_path):
    with ThreadPoolExecutor() as threads:
        target = Target(data_dir=str(tmp_path))
        yield lambda *words, **flags: threads.submit(send, *words, target=target, **flags)


def test_the_command_sends_one_frame(peer, tmp_path):
    result = run("send", "d", "00 ff", "--hex", "--data-dir", tmp_path, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "Sent to d.\n")
    assert peer.finish() == b"\0\xff\n"


def test_wait_alone_shows_the_next_frame_and_loses_no_telemetry(peer, sending, capsys):
    sent = sending("d", "état?", wait=True)
    assert peer.read_line() == "état?".encode()
    assert peer.ask(b"21.5\x1b\xff") == b"21.5\x1b\xff"
    sent.result()
    assert capsys.readouterr().out == "21.5\\x1b\\xff\n"


def test_match_takes_its_answer_while_the_api_goes_on(peer, sending, capsys, tmp_path):
    sent = sending("d", "3f", hex=True, match="21")
    assert peer.read_line() == b"?"
    with pytest.raises(Refused, match=r"another ask open.*nothing was sent"):
        AdminClient(tmp_path).send("d", "second", wait=0.02)
    peer.send_lines(b"21.5", b"!\xff")
    sent.result()
    assert (capsys.readouterr().out, peer.finish()) == ("21ff\n", b"21.5\n")


@pytest.mark.parametrize(
    ("words", "flags", "cause"),
    [
        (("nobody", "x"), {}, "No device 'nobody'"),
        (("d", "two\nlines"), {}, "line ending"),
        (("d", "abc"), {"hex": True}, "hex digits"),
        (("d", "\udcff"), {}, "use --hex"),
        (("d", "x"), {"match": ""}, "cannot be empty"),
        (("d", "x"), {"timeout": float("nan")}, "--timeout"),
    ],
)
def test_bad_input_is_named_and_nothing_is_sent(peer, sending, words, flags, cause):
    assert cause in sending(*words, **flags).exception(PATIENCE).code
    assert peer.finish() == b""


def test_silence_a_hang_up_and_an_offline_device_are_errors(peer, sending):
    assert "did not answer within 0.02 s" in sending("d", "1", timeout=0.02).exception().code
    sent = sending("d", "2", wait=True)
    assert (peer.read_lines(2), peer.finish()) == ([b"1", b"2"], b"")
    assert "disconnected before it answered" in sent.exception().code
    assert "offline" in sending("d", "3").exception().code
