"""Copy a data folder into a tar file, whether or not a server is running in it.

Each SQLite database is copied as of one commit, and no writer waits for that. They are copied one
after another, in an order under which a restored server may repeat work but skips none.
"""

import os
import sqlite3
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from bucketwheel.clients.admin_files import TOKEN_FILE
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


def back_up(folder: Path, target: Path) -> list[str]:
    """Returns the names in it. `target` is replaced only by a whole backup that is on disk."""
    try:
        _check(folder, target)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            archive = Path(scratch, "archive")
            with open(archive, "wb", opener=open_private) as file:
                with (
                    tarfile.open(target.name, "w:gz", file, compresslevel=1)
                    if target.suffix.lower() in (".gz", ".tgz")
                    else tarfile.open(target.name, "w", file)
                ) as tar:
                    for path in sorted(_files(folder), key=_rank):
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
    if target.resolve().is_relative_to(folder.resolve()):
        raise StartupError(f"{target} is inside the data folder. Name a file outside it.")
    if not target.parent.is_dir():
        raise StartupError(f"There is no folder {target.parent}.")
    if target.exists() and not (
        target.is_file() and (target.stat().st_size == 0 or tarfile.is_tarfile(target))
    ):
        raise StartupError(f"{target} exists, and is not an earlier backup. Name another file.")


def _files(folder: Path) -> Iterator[Path]:
    """Without what belongs to a running server: locks, sockets, tokens and SQLite's logs."""
    for path in folder.iterdir():
        if path.is_dir():
            if not path.is_symlink():
                yield from _files(path)
        elif path.is_file() and not (
            path.name in (LOCK_FILE, TOKEN_FILE, DATABASE_FILE + STAMP_SUFFIX)
            or path.name.endswith((LOCK_SUFFIX, *filter(None, SQLITE_SUFFIXES)))
        ):
            yield path


def _rank(path: Path) -> tuple[int, Path]:
    return (*COPIED_FIRST, path.name).index(path.name), path


def _add(tar: tarfile.TarFile, path: Path, name: str, copy: Path) -> None:
    with suppress(FileNotFoundError):
        with path.open("rb") as file:
            is_database = file.read(len(SQLITE_HEADER)) == SQLITE_HEADER
        if is_database:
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
