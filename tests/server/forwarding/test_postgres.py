import contextlib
import itertools
import random
import shutil
import sqlite3
from urllib.parse import urlsplit

import pytest

from bucketwheel.server import Reading
from support.forwarding import caught_up, failing, fleet, rewind, set_aside, store, until
from support.postgres import PASSWORD, query
from support.relay import Relay
from support.waiting import eventually


def rows(url):
    return query(url, "SELECT device, convert_from(payload, 'UTF8') FROM readings ORDER BY seq")


def test_readings_keep_their_source_and_id(forwarding, postgres_url, tmp_path):
    store(tmp_path, ("earlier", "0"))
    forwarding(postgres_url)
    store(tmp_path, Reading("van", b"\xff\0", kind="position", latitude=1.5, data={"speed": 3}))
    caught_up(tmp_path)
    ((source, *rest),) = query(
        postgres_url, "SELECT source, id, device, payload, kind, latitude, data FROM readings"
    )
    assert rest == [2, "van", b"\xff\0", "position", 1.5, {"speed": 3}]
    assert query(postgres_url, "SELECT source, position FROM readings_positions") == [(source, 2)]


def test_a_position_that_was_not_saved_here_repeats_nothing(forwarding, postgres_url, tmp_path):
    server = forwarding(postgres_url)
    store(tmp_path, *fleet(30)[:20])
    caught_up(tmp_path)
    assert server.server.stop()
    with contextlib.closing(sqlite3.connect(tmp_path / "forward.db")) as database, database:
        database.execute("UPDATE targets SET position = 5, delivered = 5")
    query(postgres_url, "DELETE FROM readings")  # As a consumer may, so only the position can tell.
    store(tmp_path, *fleet(30)[20:])
    forwarding(postgres_url)
    caught_up(tmp_path)
    assert rows(postgres_url) == fleet(30)[20:]


def test_a_link_that_is_lost_during_the_commit_repeats_nothing(forwarding, postgres_url, tmp_path):
    import psycopg

    def waiting():
        return query(postgres_url, "SELECT count(*) FROM pg_locks WHERE NOT granted")[0][0]

    port = urlsplit(postgres_url).port
    with contextlib.ExitStack() as link, psycopg.connect(postgres_url) as holder:
        relay = link.enter_context(Relay(postgres_url))
        # When the relay has gone, libpq goes on to the second host.
        hosts = f"&host=127.0.0.1,127.0.0.1&port={relay.port},{port}"
        forwarding(postgres_url + hosts)
        store(tmp_path, ("first", "0"))
        caught_up(tmp_path)
        query(
            postgres_url,
            "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(13); RETURN NULL; END';"
            "CREATE CONSTRAINT TRIGGER stall AFTER INSERT ON readings INITIALLY DEFERRED "
            "FOR EACH ROW EXECUTE FUNCTION stall()",
        )
        holder.execute("SELECT pg_advisory_xact_lock(13)")
        store(tmp_path, *fleet(10))
        eventually(lambda: waiting() == 1)  # The commit is under way.
        link.close()
        eventually(lambda: waiting() == 2)  # The second try waits for the result of the first.
        holder.commit()
        caught_up(tmp_path)
    assert rows(postgres_url) == [("first", "0"), *fleet(10)]


def test_a_rewind_adds_only_the_rows_that_are_missing(forwarding, postgres_url, tmp_path):
    store(tmp_path, *fleet(30)[:10])
    forwarding(postgres_url)
    store(tmp_path, *fleet(30)[10:])
    caught_up(tmp_path)
    query(postgres_url, "DELETE FROM readings WHERE id = 15")
    for _ in range(2):
        rewind(tmp_path)
        caught_up(tmp_path)
        assert sorted(rows(postgres_url)) == sorted(fleet(30))


def test_bad_rows_are_set_aside_until_a_rewind_stores_them(forwarding, postgres_url, tmp_path):
    forwarding(postgres_url)
    store(tmp_path, ("first", "0"))
    caught_up(tmp_path)
    query(postgres_url, "ALTER TABLE readings ADD CONSTRAINT not_7 CHECK (payload <> '7')")
    store(tmp_path, *fleet(20), ("nul\0", "in the id"), Reading("a", "in JSON", data={"x": "\0"}))
    caught_up(tmp_path)
    assert rows(postgres_url) == [("first", "0")] + [x for x in fleet(20) if x[1] != "7"]
    assert [payload for payload, _ in set_aside(tmp_path)] == ["7", "in the id", "in JSON"]
    assert "not_7" in set_aside(tmp_path)[0][1]

    query(postgres_url, "ALTER TABLE readings DROP CONSTRAINT not_7")
    rewind(tmp_path)
    assert caught_up(tmp_path)["set_aside"] == 2
    assert sorted(rows(postgres_url)) == sorted([("first", "0"), *fleet(20)])


def test_an_id_too_long_for_the_index_holds_nobody_up(forwarding, postgres_url, tmp_path):
    forwarding(postgres_url)
    store(tmp_path, ("a", "1"), (random.Random(1).randbytes(1600).hex(), "long"), ("a", "2"))
    assert caught_up(tmp_path)["set_aside"] == 1
    assert rows(postgres_url) == [("a", "1"), ("a", "2")]


@pytest.mark.parametrize("kept", [0, 12])
def test_a_database_that_lost_commits_gets_them_again(forwarding, postgres_url, tmp_path, kept):
    store(tmp_path, ("from before the target", "0"))
    forwarding(postgres_url)
    store(tmp_path, *fleet(30)[:20])
    caught_up(tmp_path)
    query(postgres_url, "DELETE FROM readings WHERE id > %s", kept)
    query(postgres_url, "UPDATE readings_positions SET position = %s, highest = %s", kept, kept)
    store(tmp_path, *fleet(30)[20:])
    caught_up(tmp_path)
    assert rows(postgres_url) == fleet(30)


@pytest.mark.parametrize(("lost", "clock_step"), [(5, -1), (10, 0), (15, 1)])
def test_a_store_that_is_rolled_back_unnoticed_skips_nothing(
    forwarding, postgres_url, tmp_path, lost, clock_step
):
    """As by a snapshot of the disk. It then gets more, as many or fewer readings than it lost."""
    times = itertools.count(1e9, clock_step)

    def run(readings):
        server = forwarding(postgres_url)
        store(tmp_path, *(Reading(*each, received_at=next(times)) for each in readings))
        caught_up(tmp_path)
        assert server.server.stop()

    run(fleet(30)[:10])
    for name in "readings", "forward":
        with contextlib.closing(sqlite3.connect(tmp_path / f"{name}.db")) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copyfile(tmp_path / f"{name}.db", tmp_path / f"{name}.old")
    run(fleet(30)[10 : 10 + lost])
    for name in "readings", "forward":
        for log in tmp_path.glob(f"{name}.db-[ws][ah][lm]"):
            log.unlink()
        shutil.copyfile(tmp_path / f"{name}.old", tmp_path / f"{name}.db")  # The inode stays.
    run(fleet(30)[10 + lost :])
    assert rows(postgres_url) == fleet(30)


def test_a_wrong_password_is_an_outage_and_is_not_shown(forwarding, postgres_url, tmp_path, caplog):
    (password := tmp_path / "password").write_text("hunter2")
    forwarding(postgres_url.replace(f":{PASSWORD}", "") + f"&password_file={password}")
    store(tmp_path, ("a", "1"))
    assert "password authentication failed" in (error := failing(tmp_path))
    assert "hunter2" not in error + caplog.text
    password.write_text(PASSWORD)
    until(tmp_path, lambda target: target["position"] == 1)
