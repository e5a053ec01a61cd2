"""Several writers on one data folder, as under --processes."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bucketwheel.server.collector import collector
from bucketwheel.server.collector.app import Commander
from bucketwheel.server.storage import write_lock
from support.collector import converse, stored
from support.process import run, running, serving
from support.readings import lines, opened
from support.waiting import stays


def shared(thing):
    thing.is_shared = True
    return thing


def test_a_commit_waits_for_the_file_lock(tmp_path):
    path = tmp_path / "readings.db"
    with (
        opened(path, is_shared=True) as store,
        ThreadPoolExecutor() as threads,
        write_lock(path, True) as lock,
    ):
        with lock:
            appended = threads.submit(store.write, lines("meter", b"1"))
            assert stays(lambda: not appended.done())
        appended.result()
    assert stored(tmp_path) == [("meter", "1")]


def test_writers_that_start_together_lose_nothing_and_keep_the_log_short(tmp_path):
    path = tmp_path / "readings.db"

    def write(name):
        with opened(path, is_shared=True) as store:
            for _ in range(40):
                store.write(lines(name, b"x" * 100_000))
                yield (tmp_path / "readings.db-wal").stat().st_size

    with ThreadPoolExecutor(4) as threads:
        longest = max(threads.map(max, map(write, "abcd")))
    assert len(stored(tmp_path)) == 160
    assert longest < 5 * 2**20  # SQLite's 1,000 pages, and one commit. They wrote 16 MB.


def test_no_two_processes_give_a_command_the_same_number(tmp_path):
    commanders = [shared(Commander(tmp_path / "commands.db")) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        taken = threads.map(lambda each: [each._next_number() for _ in range(2500)], commanders)
        assert len({number for numbers in taken for number in numbers}) == 10_000


def test_a_lone_collector_makes_no_lock_file(serve, tmp_path):
    assert serve(collector(tmp_path)).log_in("HELLO m").ask(b"1") == b"OK"
    assert not list(tmp_path.glob("*-lock"))


@pytest.mark.slow
def test_workers_store_every_line_and_follow_shows_each_once(tmp_path):
    sent = b"".join(b"%d\n" % n for n in range(300))
    with ExitStack() as held:
        server = held.enter_context(serving("--processes", 3, cwd=tmp_path))
        follower = held.enter_context(running("readings", "--follow", "--json", cwd=tmp_path))
        replies = held.enter_context(ThreadPoolExecutor(30)).map(
            lambda n: converse(server.port, b"HELLO meter-%d\n" % n + sent), range(30)
        )
        assert list(replies) == [[b"OK"] * 301] * 30
        follower.expect('"id": 9000,')
        follower.stop(signal.SIGINT)
        assert server.stop() == 0
    shown = [json.loads(line) for line in follower.output.splitlines()]
    assert [(each["device"], each["payload"]) for each in shown] == stored(
        tmp_path / "bucketwheel-data"
    )


@pytest.mark.slow
def test_the_supervisor_refuses_a_database_that_it_cannot_use(tmp_path):
    (tmp_path / "readings.db").write_text("not a database, " * 100)
    result = run("serve", "--processes", 2, "--port", 0, "--data-dir", ".", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("Cannot use readings.db")) == (1, 1)


def test_nodes_with_their_own_folders_never_use_the_same_command_number(serve, etcd, tmp_path):
    numbers = set()
    nodes = [
        serve(collector(tmp_path / name), data_dir=tmp_path / name, node_name=name, **etcd)
        for name in "ab"
    ]
    for node in nodes:
        peer = node.connect()
        assert peer.ask(b"HELLO meter") == b"OK"
        node.server.jobs.submit("command", {"text": "PING"}, ids=["meter"])
        _, number, _ = peer.read_line().split()
        peer.send_lines(b"ACK " + number)
        numbers.add(int(number))
    assert len(numbers) == 2 and max(numbers) < 2**63
