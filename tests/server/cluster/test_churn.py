"""Seeded storms of logins, frames and lost leases on three nodes: no overlap, and no loss."""

import random
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

from bucketwheel.server import Accept, App, Superseded
from bucketwheel.server.cluster import lease
from bucketwheel.server.cluster.ownership import claims
from support.harness import PARADIGMS
from support.waiting import eventually

IDS = [b"x", b"y", b"z"]
STEPS = 150


class Witness:
    def __init__(self):
        self.outcomes = Counter()
        self.faults = []
        self._lock = threading.Lock()
        self._running = {}  # For each device: (node, epoch) of the handlers that are running.
        self._epochs = {}

    def app(self, name, kind, may_be_stranded):
        app = App()
        if "login" in kind:
            app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))
        if "identify" in kind:
            app.identify(lambda connection, frame: frame.split()[0].decode())

        @app.message
        def message(device, frame):
            me = name, device.epoch
            with self._lock:
                for other in self._running.setdefault(device.id, []):
                    if not may_be_stranded or other[0] == name or other[1] == device.epoch:
                        self.faults.append(f"{device.id}: {me} overlaps {other}")
                if device.epoch < self._epochs.get(device.id, 1) and not may_be_stranded:
                    self.faults.append(f"{device.id}: {me} has a lower epoch than the last")
                self._epochs[device.id] = device.epoch
                self._running[device.id].append(me)
            time.sleep(0.0005)
            with self._lock:
                self._running[device.id].remove(me)
                self.outcomes[frame] += 1

        @app.error
        def error(connection, frame, error):
            with self._lock:
                self.outcomes[frame] += 1
                if not (may_be_stranded and isinstance(error, Superseded)):
                    self.faults.append(f"{frame}: {error!r}")

        return app


@pytest.mark.parametrize("outages", [False, True])
@pytest.mark.parametrize("kind", ["login", "identify", "login and identify"])
@pytest.mark.parametrize("seed", [1])
def test_every_frame_has_one_outcome_in_one_place(cluster, monkeypatch, kind, outages, seed):
    monkeypatch.setattr(claims, "SHORTEST_HOLD_SECONDS", 0.003)
    monkeypatch.setattr(lease, "RENEWALS", 500)
    choose, witness = random.Random(seed), Witness()
    nodes = [
        cluster.add(witness.app(name, kind, outages), name, paradigm=paradigm, forget_after=0)
        for name, paradigm in zip("abc", choose.sample(PARADIGMS, 3), strict=True)
    ]
    sent, left_open = [], []
    for step in range(STEPS):
        node, id = choose.choice(nodes), choose.choice(IDS)
        if outages and choose.random() < 0.1:
            cluster.mend(node) if node.link.is_cut else cluster.cut_off(node)
        frames = [
            b"%b %d-%d" % (choose.choice(IDS) if "identify" in kind else id, step, number)
            for number in range(choose.randrange(4))
        ]
        peer = node.connect()
        peer.send_lines(*([id] if "login" in kind else []), *frames)  # It waits for no reply.
        sent += frames
        left_open.append(peer) if choose.random() < 0.3 else peer.half_close()
        time.sleep(choose.choice([0, 0, 0.002]))
    for node in nodes:
        cluster.mend(node)
    for peer in left_open:
        with suppress(OSError):
            peer.half_close()
    for node in nodes:
        eventually(lambda node=node: sum(node.statistics().closes.values()) == len(node._peers))
        node.expect(connections=0, devices=0)

    assert witness.faults == []
    assert {witness.outcomes[frame] for frame in sent} <= ({0, 1} if outages else {1})
    # What lay behind a login that was turned away made no frame, and is counted as bytes.
    unseen = sum(len(frame) + 1 for frame in sent if not witness.outcomes[frame])
    assert unseen == sum(node.statistics().discarded_bytes for node in nodes)
    for node in nodes:
        ownership = node.server._engine._ownership
        eventually(lambda o=ownership: not (o._claims_by_id or o._gate._gates or o._in_flight))
