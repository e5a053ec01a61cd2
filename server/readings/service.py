"""Put a store behind app.readings while a server runs."""

from contextlib import ExitStack
from pathlib import Path

from bucketwheel.server.errors import SettingError
from bucketwheel.server.extras import require_psycopg
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteStore
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.sink import Sink, SinkWriter, SinkWriters


class FolderReadings(Sink[Reading]):
    """An app.readings that names its own folder, where the file is made at the start."""

    def __init__(self, folder: Path, *, timeout: float | None = None) -> None:
        super().__init__(None, "readings", timeout=timeout)
        self.folder = folder


def start_readings(
    sink: Sink[Reading], settings: Settings, sinks: SinkWriters, resources: ExitStack
) -> None:
    """Before the first accept. Raises StartupError for a store that cannot be used."""
    if settings.store is not None:
        require_psycopg("--store")
        from bucketwheel.server.readings.postgres import PostgresStore

        remote = PostgresStore(settings.store)
        remote.open()
        resources.callback(remote.close)
        sinks.start(SinkWriter(sink, remote.write, is_built_in=True))
        return

    folder = sink.folder if isinstance(sink, FolderReadings) else settings.data_dir
    if folder is None:
        if settings.keep is not None:
            raise SettingError("keep needs a data_dir or a store, or it would do nothing.")
        return
    store = SqliteStore(folder / DATABASE_FILE, is_shared=settings.processes is not None)
    resources.callback(store.close)
    # Otherwise the first reading makes the file, so an app that puts none has none.
    if isinstance(sink, FolderReadings) or settings.keep is not None or store.path.exists():
        store.open()
    sinks.start(SinkWriter(sink, store.write, is_built_in=True))
