"""What a handler or a sink raises to tell the server what to do next."""

import math


class Retry(Exception):
    """Run this again after `after` seconds, with no thread held meanwhile.

    From a handler, the frame stays first in its mailbox. From a sink, the batch is not split.
    """

    def __init__(self, after: float = 1.0) -> None:
        if not (isinstance(after, int | float) and 0 <= after < math.inf):
            raise ValueError(f"after must be 0 or more seconds, not {after!r:.80}")
        super().__init__(f"retry in {after:g} s")
        self.after = float(after)


class BadRecord(Exception):
    """From a sink: a record of this batch can never be written. The server finds out which."""
