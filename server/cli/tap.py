"""bucketwheel tap: show what devices send and are sent, as it happens."""

import json as jsonlib
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.admin import AdminError, Refused
from bucketwheel.clients.capture import CaptureError, CaptureWriter
from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.tap import POLL_SECONDS, Event, TapEvents
from bucketwheel.clients.tap_text import event_lines
from bucketwheel.clients.text import printable
from bucketwheel.server.cli.remote import NEARBY, Target, reaching


def tap(
    glob: str | None = None,
    /,
    *,
    peer: Annotated[str | None, Parameter(metavar="ADDRESS")] = None,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"], metavar="FILE")] = None,
    json: Switch = False,
    target: Target = NEARBY,
) -> None:
    """Show the bytes that devices send and are sent, until Ctrl-C. Secret logins are masked.

    Parameters
    ----------
    glob
        An id, or a pattern such as `meter-*`. Without it, every connection.
    peer
        Only connections from this address, `ADDRESS:PORT`, or network such as `10.0.0.0/24`.
    output
        Also write a capture, for `bucketwheel replay`.
    json
        Print each event as a line of JSON.
    """
    stops: list[int] = []
    with reaching(target) as server, ExitStack() as stack:
        for number in signal.SIGINT, signal.SIGTERM:  # So that no event is half written.
            before = signal.signal(number, lambda number, _: stops.append(number))
            stack.callback(signal.signal, number, before)
        events = server.tap(glob, peer=peer)
        stack.callback(_end, events)
        try:
            capture = output and stack.enter_context(closing(CaptureWriter(output)))
            place = f" at {peer}" if peer else ""
            _say(f"Tapping {glob or 'every device'}{place}. Ctrl-C ends it.")
            for batch in _batches(events, stops):
                if capture:
                    capture.write(batch)
                for event in batch:
                    print(jsonlib.dumps(event) if json else "\n".join(event_lines(event)))
                sys.stdout.flush()
        except CaptureError as error:
            raise AdminError(str(error)) from None


def _batches(events: TapEvents, stops: list[int]) -> Iterator[list[Event]]:
    """It outlasts a restart of the server, and polls once more after a request to stop."""
    is_reachable, is_last = True, False
    while not is_last:
        is_last = bool(stops)
        time.sleep(POLL_SECONDS)
        try:
            batch, is_reachable = events.poll(), True
        except AdminError as error:
            if isinstance(error, Refused) and error.status < 500:
                raise
            if is_reachable:
                _say(f"{error} Trying again.")
            batch, is_reachable = [], False
        yield batch


def _end(events: TapEvents) -> None:
    with suppress(AdminError):  # The tap then ends for want of polls.
        events.close()


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
