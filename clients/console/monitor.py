"""The console's one connection to the server, and the last minutes of its figures.

All tabs share it. It runs on the console's loop, and each call to the server blocks a thread.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from anyio import to_thread

from bucketwheel.clients.admin import AdminClient, AdminError, Json
from bucketwheel.clients.admin_files import TOKEN_FILES
from bucketwheel.clients.trends import Sample, Trends

T = TypeVar("T")

SAMPLE_SECONDS = 1.0
HISTORY_SECONDS = 300
ACCESS_LEVELS = [name.removesuffix(".token") for name in TOKEN_FILES]  # The least first.

Point = dict[str, float | None]


class Monitor:
    def __init__(self, connect: Callable[[], AdminClient]) -> None:
        """`connect` may raise AdminError. It is called again after a failure to find the server."""
        self._connect = connect
        self._client: AdminClient | None = None
        self.trends: Trends | None = None  # Until the server has answered once.
        self.asked_at = 0.0  # On the monotonic clock. The status is no older than this.
        self.capabilities: Json = {}
        self.error: str | None = None  # Why the server is out of reach now.
        self.history: deque[tuple[float, Point]] = deque()  # An empty point is a gap.

    @property
    def status(self) -> Json | None:
        """The latest, which is old if there is an `error`."""
        return self.trends.latest.status if self.trends else None

    @property
    def latest(self) -> Point:
        return self.history[-1][1] if self.history else {}

    def allows(self, needed: str) -> bool:
        access = self.capabilities.get("access", ACCESS_LEVELS[0])
        return ACCESS_LEVELS.index(access) >= ACCESS_LEVELS.index(needed)

    async def call(self, function: Callable[[AdminClient], T]) -> T:
        """If this is cancelled, the call is left to end by itself."""
        return await to_thread.run_sync(
            lambda: function(self._client or self._connect()), abandon_on_cancel=True
        )

    async def sample(self) -> None:
        point: Point = {}
        asked_at = time.monotonic()
        try:
            if self._client is None:
                client = await self.call(lambda client: client)
                self.capabilities = await self.call(AdminClient.capabilities)
                self._client = client
            sample = await self.call(lambda admin: Sample(admin.status(), admin.histograms(), []))
        except AdminError as error:
            self.error, self._client = str(error), None
        else:
            if self.trends is None or self.error is not None:
                self.trends = Trends(sample)
            elif self.trends.add(sample):
                point = _point(self.trends)
            self.error, self.asked_at = None, asked_at
        now = time.time()
        self.history.append((now, point))
        while self.history[0][0] < now - HISTORY_SECONDS:
            self.history.popleft()


def _point(trends: Trends) -> Point:
    status = trends.latest.status
    point: Point = {name: values[-1] for name, values in trends.series.items()}
    for kind, times in trends.times.items():
        point |= {f"{kind.removesuffix('_time')}_{name}": times[name] for name in ("p50", "p99")}
    for name, key in ("sink_lag", "sinks"), ("forward_lag", "forward"):
        point[name] = max((each["lag"] or 0 for each in status[key]), default=None)
    return point
