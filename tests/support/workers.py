"""An app that says which process and which code answered, and ways to look at a supervisor."""

import os
import signal
import socket
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import psutil

from support.peer import Peer
from support.process import serving
from support.waiting import eventually

# Each frame gets "<pid> <version> <epoch>". "hold" returns only once a file named "go" exists.
APP = """
import logging, os, re, time
from bucketwheel.server import Accept, App
open("imported-by", "a").write(f"{os.getpid()}\\n")
app = App()
app.login(lambda connection, frame: Accept(frame.decode(), reply=b"%d" % os.getpid()))

@app.message
def answer(device, frame):
    logging.getLogger("mine").warning("handling %s", frame.decode())
    if frame.isdigit():  # Each worker queues its log, so the log does not show their order.
        with open("handled", "ab") as handled:
            handled.write(frame + b"\\n")
    while frame == b"hold" and not os.path.exists("go"):
        time.sleep(0.01)
    if frame == b"compute":  # For ever, with the GIL held.
        print("computing")  # The log's thread may not get the GIL again.
        re.match("(a*)*b", "a" * 100)
    return f"{os.getpid()} VERSION {device.epoch}".encode()
"""


def write_app(folder, version="one", more=""):
    (folder / "app.py").write_text(APP.replace("VERSION", version) + more)


@contextmanager
def supervised(folder, *flags, processes=2, **options):
    write_app(folder)
    with serving("app.py", "--processes", processes, *flags, cwd=folder, **options) as server:
        yield server


def workers(server):
    return {each.pid for each in psutil.Process(server.process.pid).children()}


def has_ended(pid):
    """An orphan stays a zombie where nothing reaps it. Its last thread closes its files."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def freeze(pid):
    """Each thread stops by itself, some time after the signal."""
    os.kill(pid, signal.SIGSTOP)
    threads = [psutil.Process(each.id) for each in psutil.Process(pid).threads()]
    eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in threads))


def is_refused(port):
    try:
        socket.create_connection(("127.0.0.1", port)).close()
    except ConnectionError:
        return True
    return False


@contextmanager
def device(port, name=None):
    """A peer that has logged in, with the `pid` of its worker."""
    with closing(Peer(port)) as peer:
        peer.pid = int(peer.ask(name or os.urandom(8).hex().encode()))
        yield peer


def visit(port):
    """Connect, have one frame answered and leave. Returns the pid and the code's version."""
    with device(port) as peer:
        return peer.pid, peer.ask(b"hi").split()[1].decode()


def hasty_order(server, folder, count):
    """Send each number on a new connection, waiting for nothing. Returns the order of handling."""
    with ExitStack() as held:
        for number in range(count):
            peer = held.enter_context(closing(Peer(server.port)))
            peer.send_lines(b"meter", b"%d" % number)
            peer.half_close()
        assert len(peer.read_to_end().splitlines()) == 2
    assert server.stop() == 0
    return [int(number) for number in (folder / "handled").read_text().split()]


def most_taken(waiters, window=40):
    """The most that one has of any so many in a row."""
    assert len(waiters) >= window
    starts = range(len(waiters) - window + 1)
    return max(max(Counter(waiters[n : n + window]).values()) for n in starts)
