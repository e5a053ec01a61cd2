"""The loads, grouped by the section of the page that shows them."""

from dataclasses import dataclass

from bucketwheel.loadtest.benchmarks.contenders import (
    COROUTINES,
    FLOOR,
    GEVENT,
    INLINE,
    PARADIGMS,
    POOL,
    SERVERS,
    SHARED_COMMIT,
    Contender,
)

WITH_FLOOR = (*SERVERS, FLOOR)
NEVER_BLOCKING_A_LOOP = tuple(each for each in SERVERS if each is not INLINE)


@dataclass(frozen=True)
class Trial:
    title: str
    connections: int
    contenders: tuple[Contender, ...] = SERVERS
    handler: str = "echo"
    depth: int = 1
    python_framer: bool = False
    tls: bool = False
    reconnect: bool = False
    storm: bool = False  # The connections all arrive at once, beside an established one.
    seconds: float = 0.4  # For how long a round sends new lines.


TRIALS = {
    "handlers": (
        Trial("Pipelined echo", 100, WITH_FLOOR, depth=16),
        Trial("Blocking", 1000, NEVER_BLOCKING_A_LOOP, handler="block"),
        Trial("Computing", 1000, handler="compute"),
        Trial("One hog", 100, handler="hog", seconds=0.75),
        Trial("Python framer", 1000, (*PARADIGMS, INLINE), python_framer=True),
    ),
    "waiting": (
        # Long, because the time that the pool takes to grow is part of the first round.
        Trial("Waiting", 1000, (*PARADIGMS, GEVENT, COROUTINES), handler="wait", seconds=1.5),
        Trial("Awaiting", 1000, (*PARADIGMS, COROUTINES), handler="awaited"),
        Trial("Storing", 1000, (*PARADIGMS, SHARED_COMMIT), handler="store"),
    ),
    "tls": (
        Trial("TLS echo", 100, tls=True),
        Trial("New TLS connections", 16, tls=True, reconnect=True),
    ),
    "handshakes": (Trial("3,000 handshakes", 3000, (POOL, INLINE), tls=True, storm=True),),
    # Short, because each closed connection keeps one of the system's ports for a while.
    "reconnects": (Trial("New connections", 16, WITH_FLOOR, reconnect=True, seconds=0.2),),
    "connections": (
        Trial("1 connection", 1, WITH_FLOOR),
        Trial("100 connections", 100, WITH_FLOOR),
        Trial("1,000 connections", 1000, WITH_FLOOR),
        Trial("10,000 connections", 10_000, WITH_FLOOR, seconds=1.0),
    ),
}
