"""The paradigm at work: its instance, its threads and its turns."""

from collections.abc import Callable

from bucketwheel.fastcore.reader import Reader
from bucketwheel.fastcore.turn import Runner
from bucketwheel.fastcore.waking import prepare_for_many_threads
from bucketwheel.paradigms import Options, Paradigm, Threads, Turns
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.logs import log
from bucketwheel.server.settings import Settings

MANY_THREADS = 256


class Crew:
    def __init__(
        self,
        kind: type[Paradigm],
        settings: Settings,
        runner: Runner,
        reader: Reader,
        *,
        on_room: Callable[[], None],
        on_crash: Callable[[], None],
    ) -> None:
        self.crashed = False
        self.threads = Threads(settings.threads or kind.default_threads, on_room)
        self._turns = Turns(
            runner,
            reader,
            one_call=kind.one_call_per_turn,
            one_connection=kind.one_connection_per_turn,
            overlap=kind.overlaps,
        )
        options = Options(settings.min_threads, settings.objects_per_thread)
        self.paradigm = kind(self._turns, self.threads, options)
        self._on_crash = on_crash
        runner.limit_logins(self.paradigm.max_logins())

    def start(self) -> None:
        if self.threads.limit > MANY_THREADS:
            prepare_for_many_threads()
        self.threads.start(self._run, counted=False)

    def stop(self, timeout: float) -> None:
        self._turns.close()
        self.threads.close()
        self.threads.join(timeout)

    def connection_closed(self, connection: Connection) -> None:
        self.paradigm.connection_closed(connection)

    def device_forgotten(self, device: Device) -> None:
        self.paradigm.device_forgotten(device)

    def _run(self) -> None:
        try:
            self.paradigm.run()
        except BaseException:
            # Better to stop than to go on accepting frames that nobody will handle.
            log.exception("the paradigm failed, so the server is stopping")
            self.crashed = True
            self._on_crash()
