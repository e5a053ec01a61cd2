"""A thread on reused memory is still a new thread, and behaves as one of `threading` does."""

import json
import subprocess
import sys
import threading

import pytest

from bucketwheel.paradigms.os_threads import LightThread
from support.waiting import PATIENCE


def run(function):
    results = []
    thread = LightThread("test", lambda: results.append(function()))
    thread.start()
    thread.join(PATIENCE)
    assert not thread.is_alive()
    assert thread not in threading.enumerate()
    return results[0]


def test_no_thread_sees_what_an_earlier_one_left():
    local = threading.local()

    def count():
        local.count = getattr(local, "count", 0) + 1
        return local.count

    assert {run(count) for _ in range(200)} == {1}


def test_more_end_at_once_than_are_kept(gate):
    threads = [LightThread("test", gate.wait) for _ in range(200)]
    for thread in threads:
        thread.start()
    gate.expect(200)
    assert len({thread.ident for thread in threads}) == 200
    assert set(threads) <= set(threading.enumerate())
    gate.open()
    for thread in threads:
        thread.join(PATIENCE)
    assert not any(thread.is_alive() for thread in threads)


def test_its_stack_holds_the_deepest_recursion_that_python_allows():
    def parse():
        with pytest.raises(RecursionError):
            json.loads("[" * 1_000_000)
        return True

    assert run(parse)


def test_a_profiler_follows_it():
    seen = set()
    threading.setprofile(lambda *_: seen.add(threading.get_ident()))
    try:
        assert run(threading.get_ident) in seen
    finally:
        threading.setprofile(None)


FORKING = """
import multiprocessing, threading
from bucketwheel.paradigms.os_threads import LightThread

def run(function):
    thread = LightThread("test", function)
    thread.start()
    thread.join()

def fork():
    child = multiprocessing.get_context("fork").Process(target=run, args=[lambda: print("child")])
    child.start()
    child.join()
    print(child.exitcode, threading.current_thread().name)

run(int)
run(fork)
"""


def test_it_can_fork_a_child_that_starts_threads_and_exits_cleanly():
    command = [sys.executable, "-W", "ignore", "-c", FORKING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("child\n0 bucketwheel-test\n", "")
