"""The state of a running server that its parts share: what is in force, and whether it is stopping.

Any thread may read it. The coroutines run on the server's loop.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bucketwheel.paradigms import names
from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.server.devices.event_log import EventLog
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.engine import Engine
from bucketwheel.server.errors import SettingError
from bucketwheel.server.executor import ExecutorConfig
from bucketwheel.server.health import HealthMonitor
from bucketwheel.server.known.service import KnownDevices
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import LoopCalls
from bucketwheel.server.readings.forwarding.service import Forwarding
from bucketwheel.server.settings import CHANGEABLE, Settings


class Runtime:
    def __init__(self, apps: Sequence[Handlers], settings: Settings) -> None:
        self.apps = apps
        self.settings = settings
        self.executor_config = ExecutorConfig.of(settings)
        self.address = ""  # Where devices connect, once the first port is bound.
        self.engine: Engine | None = None  # Until the app's lifespan has begun.
        self.forwarding: Forwarding | None = None
        self.readings_folder: Path | None = None
        self.events = EventLog()  # Of this process's devices.
        self.health = HealthMonitor(apps, settings.data_dir)
        self.known = KnownDevices(apps, settings)
        self.loop_calls = LoopCalls()
        self.job_totals: Callable[[], dict[str, dict[str, int]]] | None = None  # It blocks.
        self.changing = asyncio.Lock()  # Held during a change, and from the start of the drain.
        self.stop_requested = asyncio.Event()
        self.has_crashed = False
        self._stop_requests = 0

    @property
    def running_engine(self) -> Engine:
        assert self.engine is not None, "the server has not started"
        return self.engine

    @property
    def paradigm_name(self) -> str:
        return names.paradigms.name_of(self.executor_config.paradigm)

    @property
    def strategy_name(self) -> str:
        return names.strategies.name_of(self.executor_config.strategy)

    @property
    def is_stopping(self) -> bool:
        return self._stop_requests > 0

    @property
    def is_hurried(self) -> bool:
        """Whether a second request to stop has abandoned the drain."""
        return self._stop_requests > 1

    @property
    def state(self) -> str:
        if self.is_stopping:
            return "draining"
        return "switching" if self.changing.locked() else "running"

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._stop_requests += 1
        self.loop_calls.call(self.stop_requested.set)

    def crash(self) -> None:
        """Stop, and count as failed. Unlike a second request_stop(), it lets a drain go on."""
        self.has_crashed = True
        if not self.is_stopping:
            self.request_stop()

    def checked(self, changes: Mapping[str, Any]) -> tuple[Settings, ExecutorConfig]:
        """What would be in force after these changes. Raises SettingError."""
        for name in changes:
            if name not in CHANGEABLE:
                raise SettingError(
                    f"{name} cannot be set on a running server.{did_you_mean(name, CHANGEABLE)} "
                    f"These can: {', '.join(CHANGEABLE)}."
                )
        settings = self.settings.updated(changes)
        return settings, ExecutorConfig.of(settings)

    def change_before_start(self, changes: Mapping[str, Any]) -> None:
        self.settings, self.executor_config = self.checked(changes)

    async def change(self, changes: Mapping[str, Any]) -> None:
        self._refuse_if_stopping()  # Or it would wait for the drain, which holds the lock.
        async with self.changing:
            self._refuse_if_stopping()
            settings, config = self.checked(changes)
            await self.running_engine.change(config, give_up=lambda: self.is_stopping)
            self.settings, self.executor_config = settings, config
        log.info(
            "now %s with %s, on up to %d threads",
            self.paradigm_name,
            self.strategy_name,
            config.most_threads,
        )

    def _refuse_if_stopping(self) -> None:
        if self.is_stopping:
            raise SettingError("Nothing was changed: the server is stopping.")
