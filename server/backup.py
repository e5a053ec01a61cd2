"""Copy a data folder into a tar file, whether or not a server is running in it.

Each SQLite database is copied as of one commit, and no writer waits for that. They are copied one
after another, in an order under which a restored server may repeat work but skips none.
"""

import gzip
import os
import sqlite3
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from bucketwheel.clients.admin_files import TOKEN_FILES
from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, STAMP_SUFFIX, mark_as_backup
from bucketwheel.server.storage import (
    DATABASES,
    LOCK_FILE,
    LOCK_SUFFIX,
    SQLITE_SUFFIXES,
    open_private,
)

SQLITE_HEADER = b"SQLite format 3\0"
# A position is never past the readings, a retried frame is in one file or both, and the files of
# numbers, which come later, cover every number that a job has used.
COPIED_FIRST = ("forward.db", "failed.db", "jobs.db", DATABASE_FILE)

# What belongs to a running server, in its data folder.
WORKING_FILES = {
    LOCK_FILE,
    *TOKEN_FILES,
    DATABASE_FILE + STAMP_SUFFIX,
    *(name + LOCK_SUFFIX for name in (*DATABASES, "failed.retry", "forward", "upkeep")),
}
# A comment in the archive's first header, which tar ignores. It tells a backup from any other tar.
MARK = "bucketwheel backup, format 1"
GZIP_HEADER = b"\x1f\x8b"


def back_up(folder: Path, target: Path) -> list[str]:
    """Returns the names in it. `target` is replaced only by a whole backup that is on disk."""
    try:
        _check(folder, target)
        paths = sorted(_files(folder, target), key=_rank)
        mark = {"comment": MARK}
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            archive = Path(scratch, "archive")
            with open(archive, "wb", opener=open_private) as file:
                with (
                    tarfile.open(target.name, "w:gz", file, compresslevel=1, pax_headers=mark)
                    if target.suffix.lower() in (".gz", ".tgz")
                    else tarfile.open(target.name, "w", file, pax_headers=mark)
                ) as tar:
                    for path in paths:
                        _add(tar, path, str(path.relative_to(folder)), Path(scratch, "copy"))
                    names = tar.getnames()
                file.flush()
                os.fsync(file.fileno())
            archive.replace(target)
        parent = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)
    except (OSError, sqlite3.Error) as error:
        raise StartupError(
            f"Cannot back {folder} up to {target}: {error}. "
            "Check both paths, their permissions and the free space."
        ) from None
    return names


def _check(folder: Path, target: Path) -> None:
    if not any((folder / name).exists() for name in (LOCK_FILE, *DATABASES)):
        raise StartupError(f"{folder} is not a data folder. Name one with --data-dir.")
    if not target.parent.is_dir():
        raise StartupError(f"There is no folder {target.parent}.")
    if target.exists() and not (
        target.is_file() and (target.stat().st_size == 0 or _is_backup(target))
    ):
        raise StartupError(f"{target} exists, and is not an earlier backup. Name another file.")


def _is_backup(path: Path) -> bool:
    opener = gzip.open if _starts_with(path, GZIP_HEADER) else open
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), opener(path, "rb") as file:
        file.seek(tarfile.BLOCKSIZE)
        return f" comment={MARK}\n".encode() in file.read(tarfile.BLOCKSIZE)
    return False


def _files(folder: Path, target: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """It follows links. `above` has the real paths of the folders that led to this one."""
    if (real := folder.resolve()) in above:  # A loop, whose files are copied already.
        return
    if target.resolve().is_relative_to(real):
        raise StartupError(f"{target} is inside the data folder, in {folder}. Name a file outside.")
    is_data_folder = not above or folder.parent.name == "nodes"  # Under --etcd each node has one.
    for path in folder.iterdir():
        if path.is_dir():
            yield from _files(path, target, (*above, real))
        elif path.is_file():
            if not ((is_data_folder and path.name in WORKING_FILES) or _is_sqlite_log(path)):
                yield path
        elif path.is_symlink() and not path.exists():  # As to a disk that is not mounted.
            raise StartupError(f"{path} is a link to nothing. Mend it or remove it.")


def _is_sqlite_log(path: Path) -> bool:
    """Whether it is a -wal, -shm or -journal, whose commits the copy of its database has."""
    name, dash, suffix = path.name.rpartition("-")
    return dash + suffix in SQLITE_SUFFIXES and (
        name in DATABASES or _starts_with(path.parent / name, SQLITE_HEADER)
    )


def _starts_with(path: Path, header: bytes) -> bool:
    if path.is_file():
        with suppress(FileNotFoundError), path.open("rb") as file:
            return file.read(len(header)) == header
    return False


def _rank(path: Path) -> tuple[int, Path]:
    return (*COPIED_FIRST, path.name).index(path.name), path


def _add(tar: tarfile.TarFile, path: Path, name: str, copy: Path) -> None:
    with suppress(FileNotFoundError):
        if is_database := _starts_with(path, SQLITE_HEADER):
            _copy_database(path, copy)
        with (copy if is_database else path).open("rb") as file:
            entry = tarfile.TarInfo(name)
            status = os.fstat(file.fileno())
            entry.size, entry.mtime, entry.mode = status.st_size, int(status.st_mtime), 0o600
            entry.uid, entry.gid = path.stat().st_uid, path.stat().st_gid
            tar.addfile(entry, file)
    copy.unlink(missing_ok=True)


def _copy_database(path: Path, copy: Path) -> None:
    with (
        closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as source,
        closing(sqlite3.connect(copy)) as database,
    ):
        database.execute("PRAGMA synchronous = OFF")  # It is the archive that must last.
        source.backup(database)  # In one step, since a commit between two would restart it.
        if path.name == DATABASE_FILE:
            mark_as_backup(database)
