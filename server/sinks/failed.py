"""failed.db: the frames whose handler raised, or whose records were bad, kept to be run again.

A frame is stored through a sink of its own, so failures share commits, and the frame counts as
pending until it is on disk. The file is made at the first failure. Any thread may call, and other
processes may use the file at the same time.
"""

import base64
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.errors import StartupError
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.setting_kinds import Transport
from bucketwheel.server.sinks.sink import Sink, SinkWriter
from bucketwheel.server.storage import DatabaseFiles, FileMoved, explained, open_durable, write_lock

DATABASE_FILE = "failed.db"
SCHEMA_VERSION = 1
DEVICE_SHARE = 10  # One device may hold a tenth of the limit.
ROW_OVERHEAD_BYTES = 100
ROWS_A_COMMIT = 1000
PAGE_ROWS = 1000
PAGE_BYTES = 4 * 2**20
LARGEST_ID = 2**63 - 1
COLUMNS = "app, device, host, port, local_host, local_port, transport, time, error, frame"

# device is UTF-8 that may hold a lone surrogate. The row of usage with no device is the total.
SCHEMA = """
CREATE TABLE frames (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    app TEXT NOT NULL,
    device BLOB NOT NULL,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    local_host TEXT NOT NULL,
    local_port INTEGER NOT NULL,
    transport TEXT NOT NULL,
    time REAL NOT NULL,
    error TEXT NOT NULL,
    size INTEGER NOT NULL,
    frame BLOB NOT NULL
);
CREATE TABLE usage (
    device BLOB PRIMARY KEY,
    frames INTEGER NOT NULL,
    size INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TRIGGER added AFTER INSERT ON frames BEGIN
    INSERT INTO usage VALUES (new.device, 1, new.size), (x'', 1, new.size)
    ON CONFLICT (device) DO UPDATE SET frames = frames + 1, size = size + new.size;
END;
CREATE TRIGGER deleted AFTER DELETE ON frames BEGIN
    UPDATE usage SET frames = frames - 1, size = size - old.size WHERE device IN (old.device, x'');
    DELETE FROM usage WHERE device = old.device AND frames = 0;
END;
"""


@dataclass(slots=True)
class FailedFrame:
    app: str
    device: str
    peer: tuple[str, int]
    local: tuple[str, int]
    transport: Transport
    time: float
    error: str
    frame: bytes
    id: int = 0

    @property
    def size(self) -> int:
        return len(self.frame) + len(self.device) + len(self.error) + ROW_OVERHEAD_BYTES

    def describe(self) -> dict[str, Any]:
        try:
            frame: dict[str, str | None] = {"frame": self.frame.decode()}
        except UnicodeDecodeError:
            frame = {"frame": None, "frame_base64": base64.b64encode(self.frame).decode()}
        fields = {name: getattr(self, name) for name in ("id", "app", "device", "time", "error")}
        return fields | {"peer": format_address(*self.peer)} | frame


@dataclass(frozen=True)
class FrameFilter:
    """Which failed frames are meant. By default, all."""

    device: str | None = None
    ids: Sequence[int] = ()
    apps: Sequence[str] = ()

    @property
    def where(self) -> tuple[str, list[object]]:
        terms, values = ["1"], list[object]()
        if self.device is not None:
            terms.append("device = ?")
            values.append(_stored(self.device))
        if self.apps:
            terms.append(f"app IN ({','.join('?' * len(self.apps))})")
            values += self.apps
        if self.ids:
            terms.append(f"id IN ({','.join(str(int(id)) for id in self.ids)})")
        return " AND ".join(terms), values


class FailedStore:
    """The file. Each method raises StartupError if it cannot be used."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / DATABASE_FILE
        self._lock = threading.Lock()  # Guards the rest, which is set once the file exists.
        self._opened = ExitStack()
        self._database: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            self._opened.close()
            self._database = None

    def add(self, frames: Sequence[FailedFrame]) -> None:
        values: list[object] = []
        for x in frames:
            values += [x.app, _stored(x.device), *x.peer, *x.local, x.transport]
            values += [x.time, _as_text(x.error), x.frame, x.size]
        with self._writing() as database:
            database.execute(
                f"INSERT INTO frames ({COLUMNS}, size) VALUES "
                + ",".join(["(?,?,?,?,?,?,?,?,?,?,?)"] * len(frames)),
                values,
            )

    def usage(self, device: str = "") -> tuple[int, int]:
        """How many frames it has, and their size. With no device, those of all."""
        found = self._read("SELECT frames, size FROM usage WHERE device = ?", [_stored(device)])
        return found[0] if found else (0, 0)

    def newest_id(self) -> int:
        return sum(id for (id,) in self._read("SELECT id FROM frames ORDER BY id DESC LIMIT 1", []))

    def page(self, chosen: FrameFilter, after: int, up_to: int = LARGEST_ID) -> list[FailedFrame]:
        """The next few, oldest first."""
        where, values = chosen.where
        rest = f"FROM frames WHERE id > ? AND id <= ? AND {where} ORDER BY id LIMIT {PAGE_ROWS}"
        total = 0
        for id, size in self._read(f"SELECT id, size {rest}", [after, up_to, *values]):
            if (total := total + size) >= PAGE_BYTES:
                up_to = id
                break
        return [
            FailedFrame(row[0], row[1].decode(errors="surrogatepass"), row[2:4], row[4:6], *row[6:])
            for row in self._read(f"SELECT {COLUMNS}, id {rest}", [after, up_to, *values])
        ]

    def drop(self, chosen: FrameFilter) -> int:
        """Returns how many. It takes small steps, so that new failures are stored meanwhile."""
        where, values = chosen.where
        query = f"SELECT id FROM frames WHERE id > ? AND id <= ? AND {where} LIMIT {ROWS_A_COMMIT}"
        dropped, after, newest = 0, 0, self.newest_id()
        while ids := [id for (id,) in self._read(query, [after, newest, *values])]:
            self.note_retries(dict.fromkeys(ids))
            dropped, after = dropped + len(ids), max(ids)
        return dropped

    def note_retries(self, errors: Mapping[int, str | None]) -> None:
        """By id. A frame with no error is deleted, and any other gets its new one."""
        handled = [id for id, error in errors.items() if error is None]
        again = [(_as_text(error), id) for id, error in errors.items() if error is not None]
        with self._writing() as database:
            database.execute(f"DELETE FROM frames WHERE id IN ({','.join(map(str, handled))})")
            database.executemany("UPDATE frames SET error = ? WHERE id = ?", again)

    def _read(self, query: str, values: list[object]) -> list[Any]:
        with self._lock, explained(self.path):
            if self._database is None and not self.path.exists():
                return []
            return self._open().execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, explained(self.path):
            database = self._open()
            with self._write_lock, database:
                try:
                    self._files.check()
                except FileMoved as error:
                    raise StartupError(f"{error}.") from None
                database.execute("BEGIN IMMEDIATE")
                yield database

    def _open(self) -> sqlite3.Connection:
        if self._database is None:
            self._opened.close()  # What an attempt that failed has left.
            self._write_lock = self._opened.enter_context(write_lock(self.path, is_shared=True))
            with self._write_lock:
                database = open_durable(self.path, SCHEMA, SCHEMA_VERSION, "frames")
            self._opened.callback(database.close)
            self._files = DatabaseFiles(database, self.path)
            self._opened.callback(self._files.checkpoint_if_moved)
            self._database = database
        return self._database


# With what closes its connection, if its device will send it again.
QueuedFailure = tuple[FailedFrame, Callable[[], None] | None]


class FailedFrames:
    """A running server's way into the store, which keeps it within --max-failed."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        """Raises StartupError for a file that cannot be used."""
        self.store = FailedStore(folder)
        self._reader = FailedStore(folder)  # A second connection, which waits for no commit.
        self._count = self._reader.usage()[0]
        self._max_bytes = max_bytes
        self._sink = Sink[QueuedFailure](None, "failed", batch=ROWS_A_COMMIT)
        self.writer = SinkWriter(self._sink, self._write, is_built_in=True, fails_frames=False)
        self._lock = threading.Lock()  # Guards the next.
        self._queued: Counter[str] = Counter()  # Bytes by device, and under "" those of all.

    @property
    def count(self) -> int:
        with suppress(StartupError):
            self._count = self._reader.usage()[0]
        return self._count

    def obstacle(self, device: str, *, is_in_the_way: bool) -> str | None:
        """Why no more of its frames can be kept now, if so.

        A frame that is in the way of a retry or a handover may use a further tenth of the limit.
        Otherwise a paused device would block the very retry that makes room for it.
        """
        share = self._max_bytes // DEVICE_SHARE
        spare = share if is_in_the_way else 0
        if self.writer.queue.backlog and (error := self.writer.batches.error):
            return error
        try:
            for whose, most in ("", self._max_bytes + spare), (device, share + spare):
                if self._reader.usage(whose)[1] + self._queued[whose] >= most:
                    return f"{'its share of ' if whose else ''}--max-failed is used up"
        except StartupError as error:
            return str(error)
        return None

    def close(self) -> None:
        self._reader.close()
        self.store.close()

    def keep(self, frame: FailedFrame, give_up: Callable[[], None] | None) -> None:
        """In the frame's turn. If the file cannot be written, give_up() is called or it waits."""
        with self._lock:
            self._queued.update({"": frame.size, frame.device: frame.size})
        self._sink.put((frame, give_up))

    def _write(self, queued: list[QueuedFailure]) -> None:
        try:
            self.store.add([frame for frame, _ in queued])
        except StartupError as error:
            if not any(give_up for _, give_up in queued):
                raise
            if len(queued) == 1 and (give_up := queued[0][1]):
                give_up()
                self._dequeue(queued)
            raise BadRecord(str(error)) from None  # The writer then finds each that can give up.
        self._dequeue(queued)

    def _dequeue(self, queued: list[QueuedFailure]) -> None:
        with self._lock:
            for frame, _ in queued:
                for whose in "", frame.device:
                    self._queued[whose] -= frame.size
                    if not self._queued[whose]:
                        del self._queued[whose]


def _stored(device: str) -> bytes:
    return device.encode(errors="surrogatepass")


def _as_text(error: str) -> str:
    return error.encode(errors="backslashreplace").decode()
