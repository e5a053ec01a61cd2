"""bucketwheel top: a live view of a running server.

A thread waits for the server, so that keys and a change of size are seen at once. However the
command ends, the terminal is left as it was.
"""

import os
import queue
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from bucketwheel.clients.admin import AdminClient, HungUp, Partial
from bucketwheel.clients.flag_types import Time
from bucketwheel.clients.trends import Sample, Trends
from bucketwheel.server.cli.dashboard import draw
from bucketwheel.server.cli.remote import NEARBY, Target, reaching
from bucketwheel.server.errors import SettingError

SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 60
KEY_SECONDS = 0.05
BUSIEST_ON_SCREEN, BUSIEST_IN_PRINT = 50, 10
PRINTED_LINES = 1000
KEYS = Text("q or Ctrl-C: quit", "dim", no_wrap=True, overflow="crop")


def top(*, interval: Time = 1.0, target: Target = NEARBY) -> None:
    """Watch a running server, until q or Ctrl-C. Off a terminal, print one view and end.

    Parameters
    ----------
    interval
        The time between views. Rates and percentiles are over that time.
    """
    with reaching(target) as server:
        if not SHORTEST_SECONDS <= interval <= LONGEST_SECONDS:
            raise SettingError(
                f"--interval must be from {SHORTEST_SECONDS} to {LONGEST_SECONDS} seconds."
            )
        console = Console()
        trends = Trends(Sample(server.status(), server.histograms(), []))
        if sys.stdout.isatty() and not console.is_dumb_terminal:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                _watch(server, interval, trends, console)
        else:
            trends.add(_sample(server, interval, BUSIEST_IN_PRINT))
            print(draw(trends, console, PRINTED_LINES).plain)


def _sample(server: AdminClient, seconds: float, devices: int) -> Sample:
    try:
        busiest = server.busiest(seconds=seconds, limit=devices)
    except Partial as partial:  # The status names who is missing.
        busiest = partial.found
    except HungUp:
        if "workers" not in server.status():
            raise
        # The worker was replaced in the middle of a long watch. Another answers from now on.
        busiest = []
    return Sample(server.status(), server.histograms(), busiest)


def _watch(server: AdminClient, interval: float, trends: Trends, console: Console) -> None:
    samples: queue.Queue[Sample | Exception] = queue.Queue(1)

    def take_samples() -> None:
        try:
            samples.put(_sample(server, min(interval, 0.25), BUSIEST_ON_SCREEN))  # A quick start.
            while True:
                samples.put(_sample(server, interval, BUSIEST_ON_SCREEN))
        except Exception as error:
            samples.put(error)

    threading.Thread(target=take_samples, daemon=True).start()
    drawn_at = console.size
    first = Text("Measuring. Press q to leave.")
    with _keys() as pressed, Live(first, console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        while b"q" not in pressed().lower():
            if not samples.empty():
                if isinstance(sample := samples.get(), Exception):
                    raise sample
                trends.add(sample)
            elif console.size == drawn_at:
                continue
            drawn_at = console.size
            live.update(Group(draw(trends, console, drawn_at.height - 1), KEYS), refresh=True)


@contextmanager
def _keys() -> Iterator[Callable[[], bytes]]:
    """Give a function that waits a moment, and returns what was typed."""

    def typed() -> bytes:
        if not select.select([sys.stdin], [], [], KEY_SECONDS)[0]:
            return b""
        return os.read(sys.stdin.fileno(), 1024) or b"q"  # The terminal has gone.

    def nothing() -> bytes:
        time.sleep(KEY_SECONDS)
        return b""

    if not sys.stdin.isatty():
        yield nothing
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield typed
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
