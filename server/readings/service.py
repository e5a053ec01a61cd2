"""Put a store behind app.readings while a server runs."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.errors import SettingError
from bucketwheel.server.extras import require_psycopg
from bucketwheel.server.readings import upkeep
from bucketwheel.server.readings.forwarding.service import Forwarding, forget_targets
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.readings.rows import prepared
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteStore
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.sink import Sink, SinkWriter, SinkWriters


class FolderReadings(Sink[Reading]):
    """An app.readings that names its own folder, where the file is made at the start."""

    def __init__(self, folder: Path, *, timeout: float | None = None) -> None:
        super().__init__(None, "readings", timeout=timeout)
        self.folder = folder
        self.is_required = True


class ReadingsWriter(SinkWriter):
    """Times frames out only while the store writes nothing.

    A burst can put a store that works many seconds behind, and one-way senders do not resend.
    """

    def __init__(self, sinks: list[Sink[Reading]], write: Callable[[list[Reading]], None]) -> None:
        self._written_at = -math.inf

        def write_and_note(readings: list[Reading]) -> None:
            write(readings)
            self._written_at = time.monotonic()

        super().__init__(
            sinks[0], write_and_note, is_built_in=True, aliases=sinks[1:], prepare=prepared
        )

    def expire(self) -> None:
        if time.monotonic() - self._written_at >= (self.sink.timeout or 0):
            super().expire()


def start_readings(
    of_apps: Sequence[Sink[Reading]],
    settings: Settings,
    sinks: SinkWriters,
    app_loop: AppLoop,
    resources: ExitStack,
) -> Forwarding | None:
    """Before the first accept. Raises StartupError for a store that cannot be used.

    Returns the forwarding, if there is a target. The caller runs it.
    """
    folder = store_folder(of_apps, settings)
    is_required = any(each.is_required for each in of_apps)
    if folder is not None and not settings.forward:
        forget_targets(folder)
    if settings.store is not None:
        require_psycopg("--store")
        from bucketwheel.server.readings.postgres import PostgresStore

        remote = resources.enter_context(closing(PostgresStore(settings.store)))
        remote.open()
        if settings.keep is not None:
            second = resources.enter_context(closing(PostgresStore(settings.store)))
            expiry = upkeep.Expiry(settings.keep, second.delete_before)
            resources.enter_context(upkeep.running(expiry.one_round))
        _start_writers(of_apps, sinks, remote.write)
        return None

    if folder is None:
        if is_required:
            raise SettingError("This app stores readings, so it needs a data_dir or a store.")
        if settings.keep is not None:
            raise SettingError("keep needs a data_dir or a store, or it would do nothing.")
        if settings.forward:
            raise SettingError("forward needs a data_dir, to keep readings and positions in.")
        return None
    store = SqliteStore(folder / DATABASE_FILE, is_shared=settings.processes is not None)
    resources.callback(store.close)
    # Otherwise the first reading makes the file, so an app that puts none has none.
    if is_required or settings.keep is not None or store.path.exists():
        store.open()
    forwarding = None
    if settings.forward:
        forwarding = Forwarding(settings.forward, store, app_loop, resources)
        sinks.also_skip(forwarding.skip)
    lowest = forwarding.lowest_unforwarded if forwarding else lambda: None
    chores = resources.enter_context(closing(upkeep.SqliteUpkeep(store, settings.keep, lowest)))
    resources.enter_context(upkeep.running(chores.one_round))
    _start_writers(of_apps, sinks, store.write)
    return forwarding


def store_folder(of_apps: Sequence[Sink[Reading]], settings: Settings) -> Path | None:
    """A server has one store."""
    folders = [each.folder for each in of_apps if isinstance(each, FolderReadings)]
    if settings.data_dir is not None and len(folders) < len(of_apps):
        folders.append(settings.data_dir)
    if len({each.resolve() for each in folders}) > 1:
        shown = " and ".join(dict.fromkeys(map(str, folders)))
        raise SettingError(f"A server keeps all its apps' readings in one folder, not in {shown}.")
    return folders[0] if folders else None


def _start_writers(
    of_apps: Sequence[Sink[Reading]], sinks: SinkWriters, write: Callable[[list[Reading]], None]
) -> None:
    """Apps share a queue, and so their commits, unless their time-outs differ."""
    for timeout in dict.fromkeys(each.timeout for each in of_apps):
        sinks.start(ReadingsWriter([each for each in of_apps if each.timeout == timeout], write))
