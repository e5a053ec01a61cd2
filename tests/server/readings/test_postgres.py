"""--store, against a real PostgreSQL."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from bucketwheel.server import BadRecord, Reading, Server, StartupError
from bucketwheel.server.readings.search import Selection
from bucketwheel.server.urls import ServiceUrl
from support.collector import converse, logged_in
from support.postgres import PASSWORD, Postgres, query
from support.process import run, serving
from support.readings import lines, storing_app
from support.waiting import eventually, stays

# Longer than the collector would wait for a local disk.
OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", 6))
WINDOWS = [1] * 20 + [10, 200, 2000]  # Lines that each device sends before it waits.
MOST_LINES = 2_000_000


@pytest.fixture
def postgres(shared_postgres):
    """The product's module, which imports psycopg."""
    from bucketwheel.server.readings import postgres

    return postgres


@pytest.fixture
def store(postgres, postgres_url):
    with closing(postgres.PostgresStore(ServiceUrl(postgres_url))) as store:
        store.open()
        yield store


def test_a_reply_waits_for_the_commit(serve, postgres, postgres_url, tmp_path):
    peer = serve(storing_app(), store=postgres_url, data_dir=tmp_path).connect()
    with postgres.connect(ServiceUrl(postgres_url)) as other:
        other.execute("LOCK TABLE readings")
        peer.send_lines(b"1")
        eventually(lambda: query(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert peer.hears_nothing()
    assert peer.read_line() == b"OK"
    assert query(postgres_url, "SELECT id, source, payload FROM readings") == [(1, None, b"1")]
    assert not list(tmp_path.glob("readings*"))


def test_forwarded_rows_keep_their_source_and_id(postgres, store, postgres_url):
    with store.transaction() as database:
        postgres.copy_readings(database, [Reading("m", b"", id=70)], "a1")
    store.write(lines("m", b""))
    assert query(postgres_url, "SELECT source, id FROM readings") == [("a1", 70), (None, 2)]


def test_only_a_refusal_of_the_data_is_a_bad_record(store, postgres_url):
    query(postgres_url, "ALTER TABLE readings ADD UNIQUE (payload) INITIALLY DEFERRED")
    for bad in lines("m", b"1", b"1"), lines("m\0", b""), lines("m", b"", data={"a": "\0"}):
        with pytest.raises(BadRecord):
            store.write(bad)
    query(postgres_url, "ALTER TABLE readings RENAME payload TO gone")
    with pytest.raises(StartupError, match='"payload"'):
        store.write(lines("m", b"1"))
    query(postgres_url, "ALTER TABLE readings RENAME gone TO payload")
    store.write(lines("m", b"1"))
    assert query(postgres_url, "SELECT payload FROM readings") == [(b"1",)]


def test_a_value_past_a_limit_of_postgresql_is_a_bad_record(store, postgres_url):
    for length in 3200, 10_000:  # Random, or the index would compress it.
        with pytest.raises(BadRecord, match="index row"):
            store.write(lines(random.Random(1).randbytes(length // 2).hex(), b""))
    with pytest.raises(BadRecord, match="stack depth"), store.transaction() as database:
        database.execute("SELECT repeat('[', 1000000)::jsonb")
    store.write(lines("m", b"1"))
    assert query(postgres_url, "SELECT device FROM readings") == [("m",)]


@pytest.mark.slow
def test_a_database_that_is_out_of_transaction_ids_blames_no_reading(postgres):
    with Postgres() as server, closing(postgres.PostgresStore(ServiceUrl(server.url))) as store:
        store.open()
        store.close()
        server.use_up_transaction_ids()
        with pytest.raises(StartupError, match="wraparound"):
            store.write(lines("m", b"1"))


def test_commits_are_synchronous_whatever_the_server_s_default(postgres, shared_postgres):
    url = ServiceUrl(f"{shared_postgres.url}?options=-csynchronous_commit%3Doff")
    with postgres.connect(url) as database:
        assert database.execute("SHOW synchronous_commit").fetchall() == [("on",)]


def test_servers_that_start_together_make_one_table(postgres, postgres_url):
    stores = [postgres.PostgresStore(ServiceUrl(postgres_url)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda store: (store.open(), store.close()), stores))
    assert query(postgres_url, "SELECT version FROM readings_format") == [(1,)]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("UPDATE readings_format SET version = 2", "have format 2.*Upgrade"),
        ("DROP TABLE readings_format", "not Bucketwheel's"),
    ],
)
def test_a_table_that_it_does_not_know_stops_the_start(store, postgres_url, change, said):
    query(postgres_url, change)
    with pytest.raises(StartupError, match=said):
        Server(storing_app(), store=postgres_url, port=0).start()


def test_a_follower_waits_for_an_earlier_id_that_commits_later(postgres, store):
    from bucketwheel.server.readings.postgres_search import PostgresSearch

    with (
        ThreadPoolExecutor(1) as pool,
        closing(PostgresSearch(store.url, Selection(), follows=True)) as search,
    ):
        with postgres.connect(store.url) as slow:
            postgres.copy_readings(slow, lines("m", b"first"))
            store.write(lines("n", b"second"))
            found = pool.submit(list, search.unread())
            assert stays(lambda: not found.done())
        assert [each.payload for each in found.result()] == ["first", "second"]


@pytest.mark.slow
def test_no_password_is_shown(tmp_path, postgres_url):
    wrong = postgres_url.replace(PASSWORD, f"{PASSWORD}x")
    refused = run("serve", "--port=0", "--store", wrong, cwd=tmp_path)
    assert refused.returncode == 1 and "password authentication failed" in refused.stderr
    misspelt = run("serve", f"--stor={postgres_url}", cwd=tmp_path)
    with serving("--store", postgres_url, "--processes=2", cwd=tmp_path) as server:
        server.expect("Readings go to postgresql://127.0.0.1")
        assert converse(server.port, b"HELLO m\n1\n") == [b"OK", b"OK"]
        status = run("status", "--json", cwd=tmp_path)
    assert PASSWORD not in refused.stderr + misspelt.stderr + status.stdout + server.output


def test_psycopg_is_imported_only_for_a_store_and_its_absence_is_explained(tmp_path):
    program = """
import sys
from bucketwheel.server import Server
from bucketwheel.server.collector import collector
with Server(collector("."), port=0):
    assert not {"psycopg", "aiohttp"} & set(sys.modules)
sys.modules["psycopg"] = None
Server(collector("."), port=0, store="postgresql://127.0.0.1/none").start()
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert ran.stderr.rstrip().endswith(b"-m pip install 'psycopg[binary]'")


class Fleet:
    """Devices that count upwards. Each stops at finish(), or when its connection breaks."""

    def __init__(self, port):
        self.acknowledged = [0] * len(WINDOWS)
        self._is_finishing = threading.Event()
        self._pool = ThreadPoolExecutor(len(WINDOWS))
        self._devices = [self._pool.submit(self._run, port, n) for n in range(len(WINDOWS))]

    def wait_for_progress(self):
        before = list(self.acknowledged)
        eventually(lambda: all(a > b for a, b in zip(self.acknowledged, before, strict=True)))

    def finish(self):
        """Returns whether every connection had lasted."""
        self._is_finishing.set()
        self._pool.shutdown()
        return False not in [bool(device.result()) for device in self._devices]

    def check(self, url):
        """A line may be stored twice, but its first copies are all there, and in order."""
        stored = "SELECT device, array_agg(convert_from(payload, 'UTF8') ORDER BY seq)"
        rows = dict(query(url, f"{stored} FROM readings GROUP BY device"))
        for n, acknowledged in enumerate(self.acknowledged):
            numbers = list(dict.fromkeys(map(int, rows[str(n)])))
            assert numbers == list(range(len(numbers)))
            assert len(numbers) >= acknowledged > 0
        return rows

    def _run(self, port, n):
        with suppress(ConnectionError), logged_in(port, n) as (peer, replies):
            peer.settimeout(OUTAGE_SECONDS + 30)
            while not self._is_finishing.is_set() and (first := self.acknowledged[n]) < MOST_LINES:
                peer.sendall(b"".join(b"%d\n" % (first + k) for k in range(WINDOWS[n])))
                for _ in range(WINDOWS[n]):
                    if not (reply := replies.readline()).endswith(b"\n"):
                        return False
                    assert reply == b"OK\n"
                    self.acknowledged[n] += 1
            return True


@pytest.mark.slow
def test_kill_9_of_the_server_under_load_loses_no_acknowledged_line(tmp_path, postgres_url):
    with serving("--store", postgres_url, cwd=tmp_path) as server:
        fleet = Fleet(server.port)
        for _ in range(3):
            fleet.wait_for_progress()
        server.stop(signal.SIGKILL)
    fleet.finish()
    fleet.check(postgres_url)


@pytest.mark.slow
@pytest.mark.timeout(OUTAGE_SECONDS + 60)
def test_a_crash_of_postgresql_cuts_off_no_device_and_loses_nothing(tmp_path):
    flood = [b"%01000d" % n for n in range(100_000)]  # 100 MB, from a device that does not wait.
    with (
        Postgres() as postgres,
        serving("--store", postgres.url, "--threads=4", cwd=tmp_path) as server,
        ThreadPoolExecutor(1) as pool,
        logged_in(server.port, "flooder") as (flooder, replies),
    ):
        process, fleet = psutil.Process(server.process.pid), Fleet(server.port)
        for _ in range(3):
            fleet.wait_for_progress()
        threads, memory = process.num_threads(), process.memory_info().rss

        postgres.crash()
        flooder.settimeout(OUTAGE_SECONDS + 45)
        pool.submit(flooder.sendall, b"\n".join(flood) + b"\n")
        deadline = time.monotonic() + OUTAGE_SECONDS
        while time.monotonic() < deadline:
            assert converse(server.port, b"HELLO newcomer\n") == [b"OK"]
            assert process.num_threads() <= threads + 4
            assert process.memory_info().rss < memory + 32 * 2**20
            time.sleep(0.1)

        postgres.start()
        fleet.wait_for_progress()
        assert fleet.finish()
        assert replies.read(3 * len(flood)) == b"OK\n" * len(flood)
        assert server.stop() == 0
        assert fleet.check(postgres.url)["flooder"] == [line.decode() for line in flood]
    assert "works again" in server.output
    assert PASSWORD not in server.output
