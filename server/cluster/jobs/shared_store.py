"""jobs.db in a cluster: shared by the workers of --processes, or left behind by --etcd."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bucketwheel.server.database import checked_version, explained
from bucketwheel.server.errors import StartupError
from bucketwheel.server.jobs.errors import LeadershipLost
from bucketwheel.server.jobs.store import DATABASE_FILE, SCHEMA_VERSION, Store


class SharedStore(Store):
    """Each transaction takes the write lock, and only then checks that this is still the leader.

    A successor begins with a write. If ours has the lock first, it commits before the successor
    reads anything. If not, it sees that write, however long we were frozen and whatever we believe.
    """

    def __init__(self, folder: Path, is_leading: Callable[[], bool]) -> None:
        super().__init__(folder)
        self._is_leading = is_leading
        self._version: int | None = None  # It changes when any other connection commits.
        try:
            with self._transaction():
                self._db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        except BaseException:
            self.close()
            raise

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with super()._transaction():
            (version,) = self._db.execute("PRAGMA data_version").fetchone()
            if self._version not in (None, version):
                raise LeadershipLost(f"another process has written to {DATABASE_FILE}")
            if not self._is_leading():
                raise LeadershipLost("this worker no longer leads")
            self._version = version
            yield


def check_folder(folder: Path, *, is_left_behind: bool) -> None:
    """Raise StartupError for a newer format, or for unended jobs that nobody would go on with."""
    if not (path := folder / DATABASE_FILE).exists():
        return
    with explained(path), closing(sqlite3.connect(path)) as database:
        if not (checked_version(database, path, SCHEMA_VERSION) and is_left_behind):
            return
        query = "SELECT id FROM jobs WHERE ended_at IS NULL AND state != 'draft' ORDER BY id"
        ids = [str(id) for (id,) in database.execute(query)]
    if ids:
        raise StartupError(
            f"{path} has jobs that have not ended ({', '.join(ids[:10])}), and with --etcd jobs "
            "are kept in etcd. Serve without --etcd until they have ended or you have cancelled "
            "them, or move that file away to give them up."
        )
