"""Connections are served when there are more than one call of poll() may take.

macOS refuses over 10,240. Linux refuses more than the descriptor limit, which can be lowered under
open sockets. Only the reader that `make test-poll` builds calls poll().
"""

import resource
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import bucketwheel
from support.collector import converse
from support.peer import Peer
from support.process import serving


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's prlimit")
@pytest.mark.parametrize("paradigm", ["thread-pool"])
@pytest.mark.parametrize("most", [16, 0])  # With 0, every call fails.
def test_every_connection_is_served_past_the_limit(tmp_path, paradigm, most):
    same_build = {"PYTHONPATH": str(Path(bucketwheel.__file__).absolute().parents[1])}
    with ExitStack() as opened:
        server = opened.enter_context(serving("--paradigm", paradigm, cwd=tmp_path, env=same_build))
        assert converse(server.port, b"HELLO first\n1\n") == [b"OK", b"OK"]
        peers = [opened.enter_context(closing(Peer(server.port))) for _ in range(50)]
        for number, peer in enumerate(peers):
            assert peer.ask(b"HELLO meter-%d" % number) == b"OK"
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (most, limits[1]))
        assert [peer.ask(b"21.5") for peer in peers] == [b"OK"] * 50
