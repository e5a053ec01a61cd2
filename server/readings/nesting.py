"""The limit on how deeply a reading's `data` is nested. No I/O.

Encoders and decoders of JSON recurse, so the depth at which one fails depends on its caller's
stack. With a limit far below that, whatever was stored can be read, printed and forwarded.
"""

import re
from itertools import accumulate
from typing import Any

import msgspec

MOST_DEPTH = 100
LONGEST_SHALLOW_TEXT = 2 * MOST_DEPTH  # Each level takes two brackets.
ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]+')  # Strings, and what is between.


def is_too_deep(text: str) -> bool:
    """Of JSON, in linear time and without recursion."""
    if len(text) <= LONGEST_SHALLOW_TEXT or text.count("[") + text.count("{") <= MOST_DEPTH:
        return False
    steps = (1 if bracket in "[{" else -1 for bracket in ALL_BUT_BRACKETS.sub("", text))
    return any(depth > MOST_DEPTH for depth in accumulate(steps))


def decoded_data(text: str | None) -> Any:
    """A stored `data`. One past the limit, as another program may write, stays text."""
    if text is None:
        return None
    return {"unparsed": text} if is_too_deep(text) else msgspec.json.decode(text)
