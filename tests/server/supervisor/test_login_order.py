"""The workers of one port keep the order of a device that does not wait for its login's reply.

Here they are threads, each with a port of its own, so that a test can choose who gets what.
"""

import asyncio
from threading import Event

import pytest

from bucketwheel.fastcore import Framer
from bucketwheel.server import Accept, App, Reject
from bucketwheel.server.cluster.ownership import claims
from bucketwheel.server.supervisor import login_order
from bucketwheel.server.supervisor.accept_balancer import (
    AcceptBalancer,
    Phase,
    WorkerSlot,
    new_balancer_file,
)
from support.waiting import PATIENCE, Gate, eventually, stays

FOR_EVER = 100 * PATIENCE


class StallingLines(Framer):
    """The line "stall" holds up the reader."""

    def __init__(self, gate):
        self._wait = lambda: gate.wait()  # A framer is copied for each connection. A gate is not.

    def split(self, data, eof):
        if data.startswith(b"stall"):
            self._wait()
        end = data.find(b"\n")
        return (None, 0) if end < 0 else (data[:end], end + 1)

    def encode(self, reply):
        return reply + b"\n"


class Siblings:
    """A login's first word is its id. Worker a's hook waits at the gate if it ends in "slow"."""

    def __init__(self, cluster, balancer):
        self.gate = Gate()
        self.handled = []
        self.balancer = balancer
        self.a, self.b = (self._add(cluster, name, slot) for slot, name in enumerate("ab"))
        eventually(lambda: len(self.a.node.members) == len(self.b.node.members) == 2)

    def send_hastily(self, worker, login, frame):
        peer = worker.connect()
        peer.send_lines(login, frame)
        return peer

    def note_questions(self, worker, answer):
        pending_commands = []

        async def noting(marks):
            pending_commands.append(marks)
            return await answer()

        worker.server.wiring.peers.answer(login_order.PENDING_LOGINS, noting)
        return pending_commands

    def _add(self, cluster, name, slot):
        app = App(framing=StallingLines(self.gate))

        @app.login
        def login(connection, frame):
            if name == "a" and frame.endswith(b"slow"):
                self.gate.wait()
            if name == "a" and b"unwelcome" in frame:
                return Reject()
            return Accept(frame.split()[0].decode(), reply=b"OK")

        @app.message
        def message(device, frame):
            self.handled.append(frame)
            return frame

        slot = WorkerSlot(self.balancer, slot, slot, 2)
        return cluster.add(
            app,
            f"s/{name}",
            "s",
            admin_listeners=[],
            slot=slot,
            processes=2,
            data_dir=None,
            threads=4,
        )


@pytest.fixture
def siblings(cluster, monkeypatch):
    monkeypatch.setattr(login_order, "EARLIER_LOGIN_SECONDS", FOR_EVER)
    monkeypatch.setattr(login_order, "ANSWER_SECONDS", FOR_EVER)
    with new_balancer_file(2) as file:
        (balancer := AcceptBalancer(file.fileno())).enter(Phase.OPEN)
        siblings = Siblings(cluster, balancer)
        yield siblings
        siblings.gate.open()
        siblings.a.close(), siblings.b.close()  # They use the file.


def assert_the_newer_waits_and_wins(siblings, older, login, release):
    newer = siblings.send_hastily(siblings.b, login, b"2")
    assert newer.hears_nothing() and stays(lambda: not siblings.handled)
    release()
    assert newer.read_lines(2) == [b"OK", b"2"]
    assert older.read_to_end() == b"OK\n1\n"
    assert newer.ask(b"3") == b"3"
    assert siblings.handled == [b"1", b"2", b"3"]


@pytest.mark.parametrize("late_seconds", [FOR_EVER, 0])
def test_a_login_waits_for_the_hook_of_an_earlier_one(siblings, monkeypatch, late_seconds):
    monkeypatch.setattr(claims, "LATE_SECONDS", late_seconds)
    older = siblings.send_hastily(siblings.a, b"meter slow", b"1")
    siblings.gate.expect()
    assert_the_newer_waits_and_wins(siblings, older, b"meter slow", siblings.gate.open)


def test_a_login_waits_for_an_earlier_one_that_is_not_read_yet(siblings):
    siblings.a.connect().send_lines(b"stall")
    siblings.gate.expect()
    older = siblings.send_hastily(siblings.a, b"meter", b"1")
    siblings.a.expect(connections=2)
    assert_the_newer_waits_and_wins(siblings, older, b"meter", siblings.gate.open)


def test_a_login_waits_for_the_claim_of_an_earlier_one_with_other_bytes(siblings):
    is_writing, may_write = Event(), Event()
    transact = siblings.a.link.transact

    async def slow_transaction(transactions):
        if "meter" in repr(transactions):
            is_writing.set()
            await asyncio.to_thread(may_write.wait, PATIENCE)
        return await transact(transactions)

    siblings.a.link.transact = slow_transaction
    older = siblings.send_hastily(siblings.a, b"meter nonce-1", b"1")
    assert is_writing.wait(PATIENCE)
    assert_the_newer_waits_and_wins(siblings, older, b"meter nonce-2", may_write.set)


def test_an_earlier_login_that_is_rejected_ends_the_wait(siblings):
    older = siblings.send_hastily(siblings.a, b"meter unwelcome slow", b"1")
    siblings.gate.expect()
    newer = siblings.send_hastily(siblings.b, b"meter unwelcome slow", b"2")
    assert newer.hears_nothing()
    siblings.gate.open()
    assert older.finish() == b""
    assert newer.read_lines(2) == [b"OK", b"2"]


def test_a_stuck_hook_is_waited_for_only_so_long_and_then_supersedes_nobody(siblings, monkeypatch):
    monkeypatch.setattr(login_order, "EARLIER_LOGIN_SECONDS", 0.01)
    monkeypatch.setattr(claims, "LATE_SECONDS", 0)
    older = siblings.send_hastily(siblings.a, b"meter slow", b"1")
    siblings.gate.expect()
    newer = siblings.send_hastily(siblings.b, b"meter slow", b"2")
    assert newer.read_lines(2) == [b"OK", b"2"]
    siblings.gate.open()
    assert older.read_to_end() == b"OK\n1\n"
    assert newer.ask(b"3") == b"3"


def test_other_devices_and_silent_connections_hold_nobody_up(siblings):
    siblings.a.connect()
    siblings.send_hastily(siblings.a, b"tracker slow", b"1")
    siblings.gate.expect()
    siblings.b.log_in("meter")


def test_waiting_logins_hold_up_no_other_device_however_many_calls_it_takes(siblings, monkeypatch):
    monkeypatch.setattr(login_order, "MARKS_IN_A_CALL", 1)
    siblings.send_hastily(siblings.a, b"meter slow", b"0")
    siblings.gate.expect()
    for number in range(1, 4):
        last = siblings.send_hastily(siblings.b, b"meter slow", b"%d" % number)
        siblings.b.log_in(f"tracker-{number}")
    assert not siblings.handled
    siblings.gate.open()
    assert last.read_lines(2) == [b"OK", b"3"]
    assert siblings.handled == [b"0", b"1", b"2", b"3"]


def test_a_later_connection_holds_up_no_earlier_one(siblings):
    siblings.a.connect()  # So that a is asked.
    siblings.a.expect(connections=1)
    earlier = siblings.b.connect()
    siblings.b.expect(connections=1)
    siblings.send_hastily(siblings.a, b"meter slow", b"2")
    siblings.gate.expect()
    assert earlier.ask(b"meter slow") == b"OK"


def test_a_worker_that_does_not_answer_is_waited_for_once(siblings, monkeypatch):
    pending_commands = siblings.note_questions(siblings.a, asyncio.Event().wait)
    siblings.a.connect()
    siblings.a.expect(connections=1)
    monkeypatch.setattr(login_order, "ANSWER_SECONDS", 0.01)
    siblings.b.log_in("meter")
    eventually(lambda: pending_commands)
    monkeypatch.setattr(login_order, "ANSWER_SECONDS", FOR_EVER)
    siblings.b.log_in("tracker")
    assert len(pending_commands) == 1


def test_a_worker_is_not_asked_once_its_connections_have_logged_in_or_gone(siblings):
    pending_commands = siblings.note_questions(siblings.a, lambda: asyncio.sleep(0, []))
    siblings.a.log_in("tracker")
    assert siblings.a.connect().finish() == b""
    assert siblings.send_hastily(siblings.a, b"unwelcome", b"1").finish() == b""
    eventually(lambda: not any(siblings.balancer.pending_logins))
    siblings.b.log_in("meter")
    assert not pending_commands
