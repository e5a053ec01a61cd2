import logging.handlers
import socket
import subprocess

import pytest

from support.examples import EXAMPLES, converse, load, printed
from support.peer import Peer
from support.process import serving
from support.waiting import PATIENCE, eventually

STREAMS = {
    "mixed": (b"5 <14>w<14>x\r\n5 <14>y\n<14>z\0", ["<14>w", "<14>x", "<14>y", "<14>z"]),
    "a date is no count": (b"2026-03-01 boot\n<14>x\n", ["2026-03-01 boot", "<14>x"]),
    "a number is no count": (b"404 not found\n", ["404 not found"]),
    "NUL": (b"<14>x\0<14>y\0", ["<14>x", "<14>y"]),
    "LF after NUL is text": (b"<12>x\0<11>y\nz\0", ["<12>x", "<11>y\nz"]),
    "a stray NUL": (b"<14>x\0\n<14>y\n<14>z\n", ["<14>x", "<14>y", "<14>z"]),
    "the close ends the last": (b"<14>x\n<14>y", ["<14>x", "<14>y"]),
    "a count with no PRI": (b"5 <14>x1 y5 <14>z", ["<14>x", "y", "<14>z"]),
    "a count is of bytes": ("8 <14>é\nx".encode(), ["<14>é\nx"]),
    "not UTF-8": (b"<14>\xe9\x1b[2J\n", ["<14>\\xe9\x1b[2J"]),
}


@pytest.fixture
def server(serve):
    return serve(load("syslog_sink")["app"])


def texts(capsys):
    return [line["message"] for line in printed(capsys)]


def once_finished(server, capsys):
    eventually(lambda: server.statistics().closes and not server.statistics().connections)
    return texts(capsys)


@pytest.mark.parametrize(("stream", "expected"), STREAMS.values(), ids=STREAMS)
def test_each_message_is_printed_and_nothing_is_sent(server, capsys, stream, expected):
    assert converse(server, stream) == b""
    assert texts(capsys) == expected
    server.expect(errors=0, discarded_bytes=0)


def test_an_absurd_count_is_refused_from_its_header(server, capsys, caplog):
    peer = server.connect()
    peer.send(b"<14>x\n99999999 <14>")
    assert peer.read_to_end() == b""
    assert texts(capsys) == ["<14>x"]
    assert "longer than the limit" in caplog.text


def test_lines_that_wait_for_a_nul_are_released_when_the_sender_goes_quiet(serve, capsys):
    server = serve(load("syslog_sink")["app"], frame_timeout=0.05)
    peer = server.connect()
    peer.send(b"<14>w\0<14>x\n<14>y\n")
    eventually(lambda: server.statistics().frames == 3)
    peer.send(b"<14>z\n")
    peer.finish()
    assert once_finished(server, capsys) == ["<14>w", "<14>x", "<14>y", "<14>z"]


@pytest.mark.skipif("util-linux" not in subprocess.getoutput("logger -V"), reason="needs logger")
@pytest.mark.parametrize("flags", [[], ["--octet-count"]])
def test_logger(server, capsys, flags):
    sent = [f"température {number}" for number in range(1000)]
    command = ["logger", "--tcp", "--server", "127.0.0.1", "--port", str(server.server.port)]
    subprocess.run(command + flags, input="\n".join(sent).encode(), check=True, timeout=PATIENCE)
    assert [text.rpartition("] ")[2] for text in once_finished(server, capsys)] == sent


def test_sysloghandler(server, capsys):
    address = "127.0.0.1", server.server.port
    handler = logging.handlers.SysLogHandler(address, socktype=socket.SOCK_STREAM)
    logger = logging.Logger("meter")
    logger.addHandler(handler)
    logger.warning("low")
    logger.error("failed:\n  no power")
    handler.close()
    assert once_finished(server, capsys) == ["<12>low", "<11>failed:\n  no power"]


def test_the_command_prints_a_message_while_its_sender_is_still_connected(tmp_path):
    with serving(EXAMPLES / "syslog_sink.py", cwd=tmp_path) as server:
        peer = Peer(server.port)
        peer.send(b"<14>hello\n")
        server.expect('{"host": "127.0.0.1", "message": "<14>hello"}\n')
        peer.close()
        assert server.stop() == 0
