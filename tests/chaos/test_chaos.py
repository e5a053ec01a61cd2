"""Three etcd members, three nodes, devices that hop between them, and one fault after another.

Run it with -s to see its figures. CHAOS_SEED picks the routes and the order of the faults.
"""

import json
import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from bucketwheel.clients.admin import AdminClient
from chaos import history
from chaos.history import Fault
from support.etcd import Etcd, has_lease_faults
from support.process import serving
from support.relay import Relay
from support.waiting import eventually

LEASE = 4
DEVICE_TIMEOUT = LEASE / 2
CALM_SECONDS = 2.0
HEALTH_CHECK_SECONDS = 1.0
PERMITS = 3
PARTITIONS = 400
SEED = int(os.environ.get("CHAOS_SEED", "1"))


class Node:
    def __init__(self, name, folder, etcd, running):
        self.name = name
        self.is_in_rotation = True  # As a load balancer's health check would have it.
        self.relays = [running.enter_context(Relay(url)) for url in etcd.urls]
        self.admin = AdminClient(folder / name)
        self._folder, self._running = folder, running
        self.start()

    def start(self):
        self.command = self._running.enter_context(
            serving(
                Path(__file__).with_name("target.py"),
                f"--etcd={','.join(relay.url for relay in self.relays)}",
                f"--node-name={self.name}",
                f"--data-dir={self.name}",
                f"--lease={LEASE}",
                cwd=self._folder,
            )
        )
        self.process, self.port = self.command.process, self.command.port


class Device(threading.Thread):
    """Sends numbered frames, and resends one that was not acknowledged.

    One that hops gives up on a silent node. One with a `home` waits for it to come back.
    """

    def __init__(self, id, nodes, stopping, home=None):
        super().__init__(daemon=True)
        self.id, self.home = id, home
        self.acknowledged_at = []
        self.wrong_replies = []
        self._nodes, self._stopping = nodes, stopping
        self._random = random.Random(f"{SEED} {id}")

    def run(self):
        node = left_open = None
        while not self._stopping.is_set():
            others = [each for each in self._nodes if each.is_in_rotation and each is not node]
            node = self.home or self._random.choice(others)
            link = socket.socket()
            link.settimeout(LEASE * 4 if self.home else DEVICE_TIMEOUT)
            with suppress(OSError):
                link.connect(("127.0.0.1", node.port))
                self._visit(link)
            if left_open:
                left_open.close()
            left_open = link  # As a modem does, so that the next login has a socket to supersede.
            time.sleep(0.01)
        left_open.close()

    def _visit(self, link):
        with link.makefile("rb") as replies:
            link.sendall(f"{self.id}\n".encode())
            if replies.readline() != b"OK\n":
                return
            while not self._stopping.is_set():
                first = len(self.acknowledged_at)
                link.sendall(b"%d\n" % first)
                if not (reply := replies.readline()):
                    return
                if reply != b"%d\n" % first:
                    self.wrong_replies.append(reply)
                    return
                self.acknowledged_at.append(time.monotonic())
                if not self.home and self._random.random() < 0.2:
                    # It leaves with a frame unanswered, so the handover has work to wait for.
                    link.sendall(b"%d\n" % (first + 1))
                    return


def takeover_seconds():
    """Until others may take what a silent node held: its lease, and any grace period."""
    return LEASE * (2 if has_lease_faults() else 1)


def wait_out(victim):
    time.sleep(HEALTH_CHECK_SECONDS)
    victim.is_in_rotation = False
    time.sleep(takeover_seconds() + LEASE / 2 - HEALTH_CHECK_SECONDS)
    victim.is_in_rotation = True


def inflict(kind, nodes, etcd):
    """A node's fault falls on the leader, so that jobs change hands too."""
    name = eventually(lambda: nodes[0].admin.cluster()["leader"])
    victim = next(node for node in nodes if node.name == name)
    pid, start = victim.process.pid, time.monotonic()
    if kind == "kill":
        victim.process.kill()
        victim.process.wait()
        start = time.monotonic()
        victim.start()  # It waits for its old lease to end.
        eventually(lambda: victim.admin.cluster()["leader"])  # Once any grace period is over.
    elif kind == "freeze":
        victim.process.send_signal(signal.SIGSTOP)
        wait_out(victim)
        victim.process.send_signal(signal.SIGCONT)
    elif kind == "cut":
        for relay in victim.relays:
            relay.cut()
        start = time.monotonic()
        wait_out(victim)
        for relay in victim.relays:
            relay.mend()
    else:
        pid = 0
        member = etcd.leader()
        member.kill()
        time.sleep(LEASE)
        member.start()  # A node that started while it was down would get a grace period.
    return Fault(kind, pid, start, time.monotonic())


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_the_promises_hold_through_every_fault(tmp_path):
    kinds = ["kill", "freeze", "cut", "etcd"]
    random.Random(SEED).shuffle(kinds)
    faults, stopping = [], threading.Event()
    with ExitStack() as running:
        etcd = running.enter_context(Etcd(tmp_path / "etcd", members=3))
        nodes = [Node(name, tmp_path, etcd, running) for name in "abc"]
        hoppers = [Device(f"meter-{number}", nodes, stopping) for number in range(18)]
        hoppers += [Device(f"pooled-{number}", nodes, stopping) for number in range(5)]
        devices = hoppers + [Device(f"loyal-{n.name}", nodes, stopping, home=n) for n in nodes]
        running.callback(stopping.set)
        job = nodes[1].admin.submit_job("once", {"count": PARTITIONS}, concurrency=6, rate=20)
        started = time.monotonic()
        for device in devices:
            device.start()
        for kind in kinds:
            time.sleep(CALM_SECONDS)
            faults.append(inflict(kind, nodes, etcd))
            eventually(lambda: all(node.admin.status()["state"] == "running" for node in nodes))
        time.sleep(CALM_SECONDS)
        stopping.set()
        ended = time.monotonic()
        for device in devices:
            device.join()
        while not nodes[2].admin.job(job["id"])["ended_at"]:
            time.sleep(0.2)
        partitions = list(nodes[0].admin.partitions(job["id"]))
        assert [node.command.stop() for node in nodes] == [0, 0, 0]

    events = [json.loads(line) for line in (tmp_path / "history").read_text().splitlines()]
    handlers = history.spans(events, "handler", faults)
    acknowledged = [(d.id, number) for d in devices for number in range(len(d.acknowledged_at))]
    waits = {d.id: history.longest_wait(d.acknowledged_at, started, ended) for d in hoppers}
    states = Counter(each["state"] for each in partitions)
    errors = Counter(event["name"] for event in events if event["kind"] == "error")
    print(
        f"\n{kinds}: {len(acknowledged)} frames acknowledged, "
        f"{len({(span.device, span.epoch) for span in handlers})} claims used, "
        f"{len(history.overlaps(handlers))} overlaps, errors {dict(errors)}, "
        f"longest wait {max(waits.values()):.1f} s, partitions {dict(states)}"
    )

    assert [reply for device in devices for reply in device.wrong_replies] == []
    assert history.missing_frames(acknowledged, handlers) == []
    assert history.forbidden_overlaps(handlers, faults, LEASE) == []
    assert history.out_of_order(handlers, faults, LEASE) == []
    assert history.started_in_doubt(handlers, faults, LEASE) == []
    assert set(errors) == {"Superseded"}
    assert history.most_holders(events, faults) == PERMITS
    # A device may be waiting on the silent node when another could take it over.
    recovery = takeover_seconds() + LEASE + DEVICE_TIMEOUT
    assert max(waits.values()) < recovery, waits
    for device in devices:  # Those that stayed with their node are served again once it is back.
        for fault in faults:
            assert any(0 < at - fault.end < recovery for at in device.acknowledged_at), device.id

    assert history.repeated_partitions(events) == []
    finished = {event["key"] for event in events if event["kind"] == "partition-end"}
    assert {each["key"] for each in partitions if each["state"] == "succeeded"} <= finished
    assert states["succeeded"] + states["interrupted"] == PARTITIONS
    assert states["interrupted"] <= 3 * 6  # What each lost node can have been running.
