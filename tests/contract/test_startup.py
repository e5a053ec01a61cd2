"""Running a server inside a program, and what is refused before it serves."""

import os
import socket
from contextlib import suppress

import pytest

from bucketwheel.server import App, Server, StartupError
from support.apps import echo_app
from support.harness import server_threads
from support.peer import Peer


def test_a_with_block_serves_and_leaves_the_disk_alone(paradigm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server(echo_app(), paradigm=paradigm, port=0) as server:
        assert server.address == f"127.0.0.1:{server.port}"
        assert server.paradigm_name == paradigm
        peer = Peer(server.port)
        assert peer.ask(b"hello") == b"hello"
        peer.close()
    assert list(tmp_path.iterdir()) == []


def port_of_our_own():
    """Below those that the kernel hands out, so no other test is given it while it is free."""
    for port in range(10_000 + os.getpid() % 1000 * 20, 32_768):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


@pytest.mark.lone_server  # Two nodes would need two names.
def test_one_app_serves_twice_at_once_and_again_on_the_same_port(serve):
    app = echo_app()
    port = port_of_our_own()
    first, second = serve(app, port=port), serve(app)
    assert first.connect().ask(b"hello") == second.connect().ask(b"hello") == b"hello"
    first.close()
    assert serve(app, port=port).connect().ask(b"again") == b"again"


def test_a_busy_port_is_named_and_the_lifespan_never_opens(serve):
    app = echo_app()
    opened = []

    @app.lifespan
    def lifespan():
        opened.append(True)
        yield

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=str(port)):
            serve(app, port=port)
    assert opened == []


def test_a_lifespan_that_fails_to_open_leaves_nothing_behind(serve, tmp_path):
    app = echo_app()

    @app.lifespan
    def lifespan():
        raise LookupError("no database")
        yield

    threads = server_threads()
    with pytest.raises(LookupError, match="no database"):
        serve(app, data_dir=tmp_path)
    assert server_threads() <= threads
    assert serve(echo_app(), data_dir=tmp_path).connect().ask(b"hello") == b"hello"


def test_an_app_without_a_message_hook_is_refused(serve):
    with pytest.raises(StartupError, match="message"):
        serve(App())


@pytest.mark.parametrize("hook", ["identify", "setup", "dispatch", "job", "pipeline"])
def test_a_function_that_cannot_be_async_is_refused(hook):
    async def coroutine(*arguments):
        pass

    with pytest.raises(StartupError, match="async"):
        getattr(App(), hook)(coroutine)
