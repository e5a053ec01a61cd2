"""While revisions.db cannot be written, changes wait, leases go on, and then all resumes."""

import pytest

from bucketwheel.server.cluster.store import StoreRefused, memory
from support.apps import app_with_login, echo
from support.coordinating import on_a_loop, put, values
from support.waiting import eventually


@pytest.fixture(autouse=True)
def few_revisions(monkeypatch):
    monkeypatch.setattr(memory, "REVISIONS_AT_ONCE", 10)
    monkeypatch.setattr(memory, "RETRY_SECONDS", 0)


class Fault:
    """Puts a folder where the file was, which not even root can write to."""

    def __init__(self, folder):
        self._path = folder / memory.REVISIONS_FILE
        self._moved = self._path.rename(folder / "moved")
        self._path.mkdir()

    def mend(self):
        self._path.rmdir()
        self._moved.rename(self._path)


@on_a_loop
async def test_leases_still_end_and_no_unrecorded_revision_is_used(tmp_path, monkeypatch):
    store = memory.Memory(tmp_path)
    leases = [await store.grant(600) for _ in range(25)]
    for lease in leases:
        await put(store, f"held/{lease}", lease=lease)
    fault = Fault(tmp_path)
    with pytest.raises(StoreRefused, match=r"revisions\.db"):
        for _ in range(100):
            await put(store, "key")
    for lease in leases:
        await store.renew(lease)
        await store.revoke(lease)
    assert await values(store, "held/") == {}
    fault.mend()
    monkeypatch.setattr(memory.time, "time_ns", lambda: 0)  # So that only the file knows.
    assert await put(memory.Memory(tmp_path), "key") > store._revision


def test_a_worker_serves_through_the_fault_and_takes_logins_after_it(cluster, tmp_path, caplog):
    cluster.store.memory = memory.Memory(tmp_path)  # As a supervisor has it.
    app = app_with_login()
    echo(app)
    worker = cluster.add(app, drain_timeout=1)
    held, lease = worker.log_in("held"), worker.node.lease.id
    assert held.ask(b"before") == b"before"
    fault = Fault(tmp_path)
    waiting = [worker.connect() for _ in range(30)]
    for number, peer in enumerate(waiting):
        peer.send_lines(b"meter-%d" % number, b"after")
    eventually(lambda: "claims are waiting" in caplog.text)
    assert held.ask(b"during") == b"during"
    fault.mend()
    for peer in waiting:
        assert [peer.read_line(), peer.read_line()] == [b"OK", b"after"]
    assert worker.node.lease.is_valid and worker.node.lease.id == lease
    assert "revisions.db" in caplog.text
