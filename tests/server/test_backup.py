import sqlite3
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.backup import back_up
from bucketwheel.server.collector import collector
from bucketwheel.server.readings.sqlite_store import SqliteReader
from support.collector import stored
from support.process import run
from support.readings import execute, lines, opened
from support.waiting import eventually


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    with opened(tmp_path / "data/readings.db") as store:
        store.write(lines("m", b"0"))
    return tmp_path / "data"


def restore(archive, folder):
    """As the docs say."""
    folder.mkdir(0o700, exist_ok=True)
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder


def test_a_backup_under_load_has_all_that_was_acknowledged_before_it(serve, data, tmp_path):
    peer = serve(collector(data), data_dir=data, admin_port=0).log_in("HELLO m")
    (data / "own").mkdir()
    (data / "own/notes.txt").write_text("kept")
    acknowledged, is_done = [0], threading.Event()

    def send():
        while not is_done.is_set():
            assert peer.ask(b"%d" % len(acknowledged)) == b"OK"
            acknowledged.append(len(acknowledged))

    with ThreadPoolExecutor(1) as pool, closing(sqlite3.connect(data / "own/app.sqlite")) as own:
        own.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 'only in the WAL'")
        sending = pool.submit(send)
        eventually(lambda: len(acknowledged) > 10)
        before = len(acknowledged)
        result = run("backup", "fleet.tar.gz", "--data-dir", data, cwd=tmp_path)
        is_done.set()
        sending.result()
    assert result.returncode == 0, result.stderr

    copy = restore(tmp_path / "fleet.tar.gz", tmp_path / "restored")
    files = [each for each in copy.rglob("*") if each.is_file()]
    names = {each.name for each in files} - {"devices.db"}  # That is made with its first batch.
    assert names == {"readings.db", "jobs.db", "notes.txt", "app.sqlite"}
    assert {stat.S_IMODE(x.stat().st_mode) for x in [*files, tmp_path / "fleet.tar.gz"]} == {0o600}
    assert execute(copy / "own/app.sqlite", "SELECT * FROM t") == [("only in the WAL",)]
    numbers = [int(payload) for _, payload in stored(copy)]
    assert numbers == list(range(len(numbers))) and len(numbers) >= before
    assert serve(collector(copy), data_dir=copy).log_in("HELLO m").ask(b"again") == b"OK"


def test_each_restore_has_a_new_source_even_onto_the_same_inode(data, tmp_path):
    path = data / "readings.db"
    back_up(data, tmp_path / "b.tar")
    with closing(SqliteReader(path)) as reader:
        seen = [reader.source]
    for _ in range(2):
        path.write_bytes((restore(tmp_path / "b.tar", tmp_path / "out") / path.name).read_bytes())
        with opened(path), closing(SqliteReader(path)) as reader:
            assert reader.source not in seen
            assert reader.sources()[seen[0]] == 1
            seen.append(reader.source)


def test_positions_and_failed_frames_are_copied_before_the_readings(data, tmp_path):
    for name in "commands.db", "failed.db", "forward.db", "jobs.db":
        execute(data / name, "CREATE TABLE t (a)")
    names = back_up(data, tmp_path / "b.tar")
    assert names == ["forward.db", "failed.db", "jobs.db", "readings.db", "commands.db"]


def test_only_the_server_s_own_working_files_are_left_out(data, tmp_path):
    users = ["trip-journal", "door-lock", "a-wal", "a", "a-shm", "own/lock", "own/admin.token"]
    ours = ["lock", "admin.token", "forward-lock", "upkeep-lock", "failed.retry-lock"]
    ours += ["read.token", "command.token"]
    for name in [*users, *ours, *(f"nodes/a/{each}" for each in ours), "jobs.db-lock"]:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).touch()
    assert set(back_up(data, tmp_path / "b.tar")) == {"readings.db", *users}


def test_a_linked_folder_is_copied(data, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "photo").write_text("kept")
    (disk / "loop").symlink_to(data)
    (data / "photos").symlink_to(disk)
    assert back_up(data, tmp_path / "b.tar") == ["readings.db", "photos/photo"]
    assert (restore(tmp_path / "b.tar", tmp_path / "out") / "photos/photo").read_text() == "kept"
    with pytest.raises(StartupError, match="inside the data folder"):
        back_up(data, disk / "b.tar")
    disk.rename(tmp_path / "unmounted")
    with pytest.raises(StartupError, match="photos is a link to nothing"):
        back_up(data, tmp_path / "b.tar")


@pytest.mark.parametrize("name", ["b.tar", "b.tar.gz"])
def test_it_replaces_an_earlier_backup_and_no_other_tar(data, tmp_path, name):
    subprocess.run(["tar", "-caf", archive := tmp_path / name, "-C", data, "."], check=True)
    other = archive.read_bytes()
    with pytest.raises(StartupError, match="not an earlier backup"):
        back_up(data, archive)
    assert archive.read_bytes() == other
    archive.unlink()
    (empty := tmp_path / "empty").mkdir()
    (empty / "lock").touch()
    assert [back_up(x, archive) for x in (empty, data, data)] == [[], *[["readings.db"]] * 2]


def test_a_backup_that_fails_leaves_the_earlier_one_and_nothing_else(data, tmp_path):
    back_up(data, archive := tmp_path / "b.tar")
    earlier = archive.read_bytes()
    (data / "torn.db").write_bytes(b"SQLite format 3\0" + b"\xff" * 5000)
    with pytest.raises(StartupError, match="Cannot back"):
        back_up(data, archive)
    assert archive.read_bytes() == earlier
    assert {each.name for each in tmp_path.iterdir()} == {"data", "b.tar"}


@pytest.mark.parametrize(
    ("folder", "target", "said"),
    [
        ("typo", "b.tar", "not a data folder"),
        ("data", "data/b.tar", "inside the data folder"),
        ("data", "typo/b.tar", "There is no folder"),
        ("data", "app.py", "not an earlier backup"),
    ],
)
def test_a_wrong_path_is_explained(data, tmp_path, folder, target, said):
    (tmp_path / "app.py").write_text("app = App()")
    with pytest.raises(StartupError, match=said):
        back_up(tmp_path / folder, tmp_path / target)
