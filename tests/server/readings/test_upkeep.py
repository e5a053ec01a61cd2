"""--keep and the index of readings.db."""

import itertools
from contextlib import closing

import pytest

from bucketwheel.server import SettingError, Settings
from bucketwheel.server.readings import upkeep
from bucketwheel.server.readings.upkeep import SqliteUpkeep
from support.disks import run_with_small_disk
from support.readings import execute, lines, opened
from support.waiting import eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "readings.db"


def ids(path):
    return [id for (id,) in execute(path, "SELECT id FROM readings")]


@pytest.mark.parametrize("typed", ["400", 400, 400.0, "0d", "1ms", "11000d"])
def test_keep_is_refused_where_it_could_be_a_slip(typed):
    with pytest.raises(SettingError, match="with its unit, such as 400d"):
        Settings(keep=typed)


@pytest.mark.parametrize("typed", ["6M", "12m", " 6 m ", "6mo", "6 months"])
def test_keep_never_takes_months_for_minutes(typed):
    with pytest.raises(SettingError, match="write 30min for minutes, or 180d for six months"):
        Settings(keep=typed)


@pytest.mark.parametrize(
    ("typed", "hours"), [("30min", 0.5), ("400D", 9600), ("2w", 336), ("1y", 8760), ("10Y", 87600)]
)
def test_the_units_of_keep(typed, hours):
    assert Settings(keep=typed).updated({}).keep == hours * 3600


def test_a_reading_that_is_still_to_be_forwarded_is_kept(path):
    lowest = [1]
    with opened(path) as store:
        store.write(lines("m", *"x" * 100, received_at=0))
        chores = SqliteUpkeep(store, 1, lambda: lowest[0])
        for lowest[0], left in (1, 100), (91, 10), (None, 0):
            list(chores.delete_before(1))
            assert ids(path) == list(range(101 - left, 101))


def test_new_readings_are_committed_between_the_steps(path):
    with opened(path) as store:
        store.write(lines("m", *"x" * 20_000, received_at=0))
        left = [20_000]
        for _ in SqliteUpkeep(store, 1).delete_before(1):
            store.write(lines("m", b"new"))
            left += execute(path, "SELECT count(*) FROM readings WHERE received_at = 0")[0]
    assert left[-1] == 0
    assert max(a - b for a, b in itertools.pairwise(left)) <= upkeep.MOST_STEP_ROWS
    assert len(ids(path)) == len(left) - 1


def test_the_index_covers_complete_segments_and_goes_with_their_readings(path, small_segments):
    with opened(path) as store:
        chores = SqliteUpkeep(store, None)
        store.write([x for n in range(1, 50) for x in lines(f"m{n % 2}", b"", received_at=n)])
        list(chores.one_round())
        assert execute(path, "SELECT * FROM segments") == [(0, 1, 15), (1, 16, 31), (2, 32, 47)]
        list(chores.delete_before(40))
    assert execute(path, "SELECT segment FROM segments") == [(2,)]
    assert execute(path, "SELECT segment, device FROM segment_devices") == [(2, "m0"), (2, "m1")]


def test_one_process_does_the_upkeep_until_it_ends(path):
    with opened(path, is_shared=True) as one, opened(path, is_shared=True) as other:
        with closing(SqliteUpkeep(other, 1)) as second:
            with closing(SqliteUpkeep(one, 1)) as first:
                list(first.one_round())
                other.write(lines("m", b"old", received_at=0))
                list(second.one_round())
                assert ids(path) == [1]
            list(second.one_round())
        assert ids(path) == []


def test_a_round_that_fails_is_logged_once_and_tried_again(monkeypatch, caplog):
    rounds = []

    def one_round():
        rounds.append(None)
        raise OSError("no luck")

    monkeypatch.setattr(upkeep, "ROUND_SECONDS", 0.001)
    with upkeep.running(one_round):
        eventually(lambda: len(rounds) > 3)
    assert caplog.text.count("no luck") == 1


ON_A_FULL_DISK = """
import sqlite3, sys
from pathlib import Path
from bucketwheel.server import Reading
from bucketwheel.server.readings.sqlite_store import SqliteStore
from bucketwheel.server.readings.upkeep import SqliteUpkeep

def write(store, day, most=10**6):
    for count in range(most):
        try:
            store.write([Reading("m", b"x" * 500, received_at=day)] * 100)
        except sqlite3.OperationalError:
            return count
    return most

path = Path("disk/readings.db")
store = SqliteStore(path)
written = write(store, 0, most=100)
if sys.argv[1] == "by another program":
    take_the_rest()
written += write(store, 0)
if sys.argv[1] == "before a restart":
    store.close()
    store = SqliteStore(path)
    store.open()
take_the_rest()
for day in 1, 2, 3:
    list(SqliteUpkeep(store, 1).delete_before(day))
    assert write(store, day) >= written - 2 > 90
with store.writing() as database:
    assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
"""


@pytest.mark.slow
@pytest.mark.parametrize("filled", ["by readings", "by another program", "before a restart"])
def test_on_a_full_disk_it_deletes_and_the_space_is_used_again(tmp_path, filled):
    run_with_small_disk(ON_A_FULL_DISK, filled, cwd=tmp_path)
