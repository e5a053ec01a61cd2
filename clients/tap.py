"""The client's end of a tap: poll a server, and put its nodes' events into one sequence."""

import heapq
import secrets
import time
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

POLL_SECONDS = 0.1

Event = dict[str, Any]


class TapEvents:
    """An endless iterator of a tap's events. Close it, or use it in `with`. For one thread."""

    def __init__(self, request: Callable[..., Any], devices: str | None, peer: str | None) -> None:
        self._request = request
        self._path = f"/tap/{secrets.token_hex(16)}"
        self._choice = {"devices": devices, "peer": peer}
        self._polls: dict[str | None, int] = {}  # The last of each node.
        self._missing: set[str] = set()
        self._unread = deque(self._fetch())

    def poll(self) -> list[Event]:
        """The events that have come, without waiting. It may be called again after an error."""
        self._unread += self._fetch()
        events = list(self._unread)
        self._unread.clear()
        return events

    def close(self) -> None:
        """End the tap. It also ends by itself if it is not polled for 10 s."""
        self._request("DELETE", self._path)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._unread:
            time.sleep(POLL_SECONDS)
            self._unread += self._fetch()
        return self._unread.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(self) -> list[Event]:
        answer = self._request("POST", self._path, body=self._choice)
        gaps, of_nodes, is_first = [], [], not self._polls
        for page in answer["nodes"]:
            node, last = page["node"], self._polls.get(page["node"])
            if last is None and not is_first:
                gaps.append(_gap(node, "it has joined, and is tapped from now on"))
            elif last is not None and page["poll"] != last + 1:
                gaps.append(_gap(node, "the tap was interrupted"))
            self._polls[node] = page["poll"]
            of_nodes.append([each | {"node": node} for each in page["events"]])
        missing = {each["node"]: each["error"] for each in answer["missing"]}
        gaps += [_gap(node, missing[node]) for node in missing.keys() - self._missing]
        self._missing = set(missing)
        # A merge keeps each node's own order, even if its clock has stepped.
        return [*gaps, *heapq.merge(*of_nodes, key=itemgetter("time"))]


def _gap(node: str | None, reason: str) -> Event:
    return {"kind": "gap", "time": time.time(), "node": node, "reason": reason}
