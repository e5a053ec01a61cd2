"""The examples, loaded afresh for each test, and conversations with them."""

import json
import runpy
from pathlib import Path

from support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    """The example's globals."""
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def converse(server, *chunks):
    """Send the chunks, half-close, and return all that the server says until it has finished."""
    peer = server.connect()
    for chunk in chunks:
        peer.send(chunk)
    replies = peer.finish()
    eventually(lambda: server.statistics().connections == 0)
    return replies


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]
