"""bucketwheel trace: record which thread runs each device's turns."""

import json as jsonlib
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from bucketwheel.clients.admin import AdminError
from bucketwheel.clients.flag_types import Switch, Time
from bucketwheel.clients.text import printable
from bucketwheel.clients.trace_page import trace_page
from bucketwheel.clients.traces import omissions, summary
from bucketwheel.server.cli.remote import NEARBY, Target, reaching


def trace(
    *,
    seconds: Time = 2.0,
    json: Switch = False,
    html: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    target: Target = NEARBY,
) -> None:
    """Record a running server's turns, and print a summary.

    Parameters
    ----------
    seconds
        How long to record, up to a minute.
    json
        Print every turn, as one JSON object.
    html
        Also write a page with a lane for each thread.
    """
    with reaching(target) as server:
        recorded = server.trace(seconds=seconds)
        if json:
            print(jsonlib.dumps(recorded))
        else:
            for label, text in summary(recorded):
                print(f"{label:<15}{printable(text)}")
        sys.stdout.flush()
        for sentence in omissions(recorded):
            print(printable(sentence), file=sys.stderr)
        if html:
            try:
                html.expanduser().write_text(trace_page(recorded), encoding="utf-8")
            except OSError as error:
                raise AdminError(f"Cannot write {html}: {error.strerror}.") from None
            print(printable(f"Wrote {html}."), file=sys.stderr)
