"""One node at a time handles a device, under every paradigm."""

import time

import pytest

from bucketwheel.server import Accept, App, Stage, Superseded
from bucketwheel.server.cluster.ownership import claims, manager
from bucketwheel.server.cluster.records import ClaimRecord, Ticket, encode_record
from bucketwheel.server.cluster.store import Put, Transaction
from support.apps import app_with_login, note_disconnects, note_errors, one_way
from support.harness import PARADIGMS
from support.peer import UPLOAD, numbered, uploading
from support.waiting import Gate, eventually, stays

every_paradigm = pytest.mark.parametrize("server_settings", [{"paradigm": p} for p in PARADIGMS])


class Fleet:
    """Nodes a and b, whose handlers note (node, frame, epoch) in one list."""

    def __init__(self, cluster, make_app):
        self.gate = Gate()
        self.handled = []
        self.errors, self.disconnects = {}, {}
        self._cluster = cluster
        self._make_app = make_app

    def add(self, name, **settings):
        app = self._make_app()

        def message(device, frame):
            if frame.endswith(b"wait"):
                self.gate.wait()
            self.handled.append((name, frame, device.epoch))
            if frame.endswith(b"count"):
                device.state["count"] = device.state.get("count", 0) + 1
                return b"%d" % device.state["count"]
            return frame

        if not app.stages:
            app.message(message)
        self.errors[name] = note_errors(app)
        self.disconnects[name] = note_disconnects(app)
        return self._cluster.add(app, name, **{"lease": 2} | settings)

    @property
    def frames(self):
        return [(node, frame) for node, frame, _ in self.handled]

    def superseded(self, name):
        assert all(isinstance(error, Superseded) for _, error in self.errors[name])
        return [frame for frame, _ in self.errors[name]]


@pytest.fixture
def fleet_of(cluster):
    fleets = []

    def fleet_of(make_app=app_with_login):
        fleets.append(fleet := Fleet(cluster, make_app))
        return fleet, fleet.add("a"), fleet.add("b")

    yield fleet_of
    for fleet in fleets:
        fleet.gate.open()


def test_a_handover_waits_for_the_whole_of_a_one_way_upload(cluster, gate):
    apps = app_with_login(), app_with_login()
    on_a, on_b = (one_way(app, gate) for app in apps)
    a, b = cluster.add(apps[0], "a", device_backlog=8), cluster.add(apps[1], "b")
    with uploading(a.log_in("meter"), [b"wait", *UPLOAD]):
        a.expect(paused_connections=1)
        b.log_in("meter").send_lines(b"new")
        assert stays(lambda: not on_b)
        gate.open()
    eventually(lambda: on_b)
    assert on_a == [b"wait", *UPLOAD]


def identifying_app(**options):
    app = App(**options)
    app.identify(lambda connection, frame: frame.split()[0].decode())
    return app


def back_in_touch(cluster, node):
    cluster.mend(node)
    eventually(lambda: node.node.lease.is_valid)


@every_paradigm
def test_the_old_node_finishes_and_closes_before_the_new_one_begins(fleet_of):
    fleet, a, b = fleet_of()
    old = a.log_in("meter")
    old.send_lines(b"wait", b"1", b"2")
    fleet.gate.expect()
    new = b.log_in("meter")
    new.send_lines(b"3")
    assert stays(lambda: not fleet.handled)
    fleet.gate.open()
    assert new.read_line() == b"3"
    assert old.read_to_end() == b"wait\n1\n2\n"
    assert fleet.frames == [("a", b"wait"), ("a", b"1"), ("a", b"2"), ("b", b"3")]
    epochs = [epoch for *_, epoch in fleet.handled]
    assert 0 < epochs[0] == epochs[2] < epochs[3]
    old.close()
    a.expect(connections=0, handovers=1, claims=1, closes={"superseded": 1})
    assert fleet.disconnects["a"] == []
    new.close()
    eventually(lambda: fleet.disconnects["b"] == [("meter", "eof")])


@every_paradigm
def test_a_chain_of_logins_is_served_in_order_and_loses_nothing(fleet_of):
    fleet, a, b = fleet_of()
    c = fleet.add("c")
    a.log_in("meter").send_lines(b"wait")
    fleet.gate.expect()
    route = [b, a, a, c, b]
    for node, frame in zip(route, numbered(5), strict=True):
        peer = node.log_in("meter")
        peer.send_lines(frame)
    fleet.gate.open()
    assert peer.read_line() == b"4"
    assert fleet.frames == list(zip("abaacb", [b"wait", *numbered(5)], strict=True))
    epochs = [epoch for *_, epoch in fleet.handled]
    assert epochs == sorted(set(epochs))
    assert peer.ask(b"still") == b"still"


def test_state_lasts_only_while_no_other_node_has_had_the_device(fleet_of):
    _, a, b = fleet_of()
    counts = [node.log_in("meter").ask(b"count") for node in (a, a, b, b, a, a)]
    assert counts == [b"1", b"2", b"1", b"2", b"1", b"2"]


def test_frames_cost_the_store_nothing(fleet_of):
    _, a, _ = fleet_of()
    peer = a.log_in("meter")
    a.link.is_cut = True
    peer.send_lines(*numbered(100))
    assert peer.read_lines(100) == numbered(100)


def test_a_login_is_answered_only_once_its_claim_is_recorded(fleet_of, cluster):
    _, a, _ = fleet_of()
    a.link.is_cut = True
    peer = a.connect()
    peer.send_lines(b"meter", b"1")
    assert peer.hears_nothing()
    cluster.mend(a)
    assert peer.read_lines(2) == [b"OK", b"1"]


def test_overlapping_handlers_all_end_before_a_handover(fleet_of):
    fleet, a, b = fleet_of(lambda: app_with_login(ordered=False))
    a.log_in("meter").send_lines(b"wait", b"1")
    eventually(lambda: fleet.frames == [("a", b"1")])
    new = b.log_in("meter")
    new.send_lines(b"2")
    assert stays(lambda: len(fleet.frames) == 1) and new.hears_nothing()
    fleet.gate.open()
    assert new.read_line() == b"2"
    assert fleet.frames == [("a", b"1"), ("a", b"wait"), ("b", b"2")]


def test_state_goes_though_the_claim_that_was_to_inherit_it_is_the_one_lost(fleet_of, cluster):
    fleet, a, b = fleet_of(lambda: app_with_login(ordered=False))
    old = a.log_in("meter")
    assert old.ask(b"count") == b"1"
    old.send_lines(b"wait")
    fleet.gate.expect()
    a.log_in("meter")
    queue = a.server._engine._ownership._claims_by_id["meter"]._claims
    eventually(lambda: queue[0].stage is claims.ClaimStage.LEFT)
    elsewhere = b.log_in("meter")
    cluster.cut_off(a)
    assert elsewhere.ask(b"count") == b"1"
    fleet.gate.open()
    eventually(lambda: not a.server._engine.running_turns())
    back_in_touch(cluster, a)
    assert a.log_in("meter").ask(b"count") == b"1"


def test_a_claim_that_lands_after_its_node_has_forgotten_it_is_withdrawn(fleet_of, cluster):
    _, a, b = fleet_of()
    late = Put(
        a.node.devices.key("meter"), encode_record(ClaimRecord((Ticket(a.node.lease.id, 99),)))
    )
    cluster.store.run(lambda memory: memory.transact([Transaction({}, [late])]))
    assert b.log_in("meter").ask(b"1") == b"1"


def test_the_disconnect_hook_is_skipped_however_soon_the_old_socket_closes(fleet_of, monkeypatch):
    fleet, a, b = fleet_of()
    old = a.log_in("meter")
    supersede = claims.DeviceClaims._supersede

    def supersede_and_stall(self, connection):
        supersede(self, connection)
        old.read_to_end()
        old.close()
        a.expect(connections=0)

    monkeypatch.setattr(claims.DeviceClaims, "_supersede", supersede_and_stall)
    assert b.log_in("meter").ask(b"1") == b"1"
    assert fleet.disconnects["a"] == []


def test_the_disconnect_hook_runs_however_soon_a_returning_device_leaves(fleet_of, monkeypatch):
    fleet, a, b = fleet_of()
    a.log_in("meter").ask(b"1")
    b.log_in("meter").ask(b"2")
    a._peers[0].close()
    a.expect(connections=0)
    b.close()
    eventually(lambda: len(a.node.members) == 1)
    grant = claims.DeviceClaims._grant

    def grant_and_stall(self, claim, record):
        login = claim.login
        grant(self, claim, record)
        login.send_reply()
        a.expect(connections=0)

    monkeypatch.setattr(claims.DeviceClaims, "_grant", grant_and_stall)
    peer = a.connect()
    peer.send_lines(b"meter")
    peer.half_close()
    eventually(lambda: fleet.disconnects["a"] == [("meter", "eof")])


def test_two_sockets_whose_replies_wait_for_each_others_ids_both_go_on(cluster):
    size = 600_000

    def app():
        app = identifying_app()
        app.message(lambda device, frame: b"." * size if frame.endswith(b"big") else frame)
        return app

    one, two = cluster.add(app()).connect(), cluster.add(app()).connect()
    assert (one.ask(b"x"), two.ask(b"y")) == (b"x", b"y")
    one.send_lines(b"y", *[b"x big"] * 3)
    two.send_lines(b"x", *[b"y big"] * 3)
    assert [len(line) for line in one.read_lines(4)] == [1, size, size, size]
    assert [len(line) for line in two.read_lines(4)] == [1, size, size, size]


def test_a_call_is_refused_once_the_device_has_moved(fleet_of):
    _, a, b = fleet_of()
    a.log_in("meter")
    device = a.server.device("meter")
    eventually(lambda: device.is_held)  # With no GIL, the reply can leave just before the grant.
    assert device.call(lambda: 7) == 7
    assert b.log_in("meter").ask(b"1") == b"1"
    assert not device.is_held
    with pytest.raises(ConnectionError, match="moved to another node"):
        device.call(lambda: 7)


@pytest.mark.parametrize("id", ["a/b", "a%2Fb", "../\0\n", "\udc80", "é" * 1024])
def test_any_id_can_be_claimed(cluster, id):
    def app():
        app = App()
        app.login(lambda connection, frame: Accept(id, reply=b"OK"))
        return app

    fleet = Fleet(cluster, app)
    a, b = fleet.add("a"), fleet.add("b")
    old = a.log_in("x")
    assert b.log_in("x").ask(b"1") == b"1"
    assert old.read_to_end() == b""
    assert a.node.holder_of(id).name == "b"


def test_a_slow_login_has_its_frames_handled_and_supersedes_nobody(fleet_of, monkeypatch):
    monkeypatch.setattr(claims, "LATE_SECONDS", 0)
    monkeypatch.setattr(claims, "SHORTEST_HOLD_SECONDS", 0)
    slow = Gate()

    def app():
        app = App()

        @app.login
        def login(connection, frame):
            if frame == b"slow":
                slow.wait()
            return Accept("meter", reply=b"OK")

        return app

    fleet, a, b = fleet_of(app)
    late = a.connect()
    late.send_lines(b"slow", b"old")
    slow.expect()
    newer = b.log_in("quick")
    slow.open()
    assert late.read_to_end() == b"OK\nold\n"
    eventually(lambda: b.statistics().claims == 2 and b.server.device("meter").is_held)
    assert newer.ask(b"new") == b"new"
    assert fleet.frames == [("a", b"old"), ("b", b"new")]


@pytest.mark.parametrize("identifies", [False, True])
def test_late_logins_do_not_each_keep_the_device_for_a_while(fleet_of, monkeypatch, identifies):
    monkeypatch.setattr(claims, "LATE_SECONDS", 0)
    monkeypatch.setattr(claims, "SHORTEST_HOLD_SECONDS", 3600)
    slow = Gate()

    def app():
        app = identifying_app() if identifies else App()

        @app.login
        def login(connection, frame):
            if frame.startswith(b"slow"):
                slow.wait()
            return Accept("meter", reply=b"OK")

        return app

    async def age_claims():
        for claim in b.server._engine._ownership._claims_by_id["meter"]._claims:
            claim.held_at -= 3600

    _, a, b = fleet_of(app)
    late = [a.connect() for _ in range(3)]
    for number, peer in enumerate(late):
        peer.send_lines(b"slow %d" % number, b"meter old")
    slow.expect(3)
    b.log_in("quick")
    b.node.run(age_claims)
    slow.open()
    assert [peer.read_to_end() for peer in late] == [b"OK\nmeter old\n"] * 3


@every_paradigm
def test_under_identify_a_handover_closes_no_socket(fleet_of, monkeypatch):
    monkeypatch.setattr(claims, "SHORTEST_HOLD_SECONDS", 0)
    fleet, a, b = fleet_of(identifying_app)
    one, two = a.connect(), b.connect()
    one.send_lines(b"x wait")
    fleet.gate.expect()
    two.send_lines(b"x 1")
    assert two.hears_nothing()
    fleet.gate.open()
    assert (one.read_line(), two.read_line()) == (b"x wait", b"x 1")
    assert [peer.ask(b"x count") for peer in (one, one, two)] == [b"1", b"2", b"1"]
    assert fleet.frames[:2] == [("a", b"x wait"), ("b", b"x 1")]
    one.close()
    a.expect(connections=0)
    two.close()
    b.expect(connections=0)
    assert fleet.disconnects == {"a": [], "b": [("x", "eof")]}


def test_under_identify_an_owner_keeps_an_id_for_a_second(fleet_of):
    _, a, b = fleet_of(identifying_app)
    started = time.monotonic()
    assert a.connect().ask(b"x 1") == b"x 1"
    assert b.connect().ask(b"x 2") == b"x 2"
    assert time.monotonic() - started >= 1


def test_a_login_closes_the_older_socket_under_identify_too(fleet_of, monkeypatch):
    monkeypatch.setattr(claims, "SHORTEST_HOLD_SECONDS", 0)

    def app():
        app = identifying_app()
        app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))
        return app

    _, a, b = fleet_of(app)
    old = a.log_in("hub")
    assert b.log_in("other").ask(b"hub 1") == b"hub 1"
    assert old.hears_nothing()
    b.log_in("hub")
    assert old.read_to_end() == b""


@every_paradigm
def test_a_node_in_doubt_does_nothing_and_then_resumes_what_nobody_took(fleet_of, cluster):
    fleet, a, _ = fleet_of()
    busy, idle = a.log_in("busy"), a.log_in("idle")
    assert idle.ask(b"count") == b"1"
    busy.send_lines(b"wait", b"1")
    fleet.gate.expect()
    cluster.cut_off(a)
    buffered = a.statistics().buffered_bytes
    idle.send_lines(b"count")
    a.expect(paused_connections=1, buffered_bytes=buffered)
    fleet.gate.open()
    assert busy.read_line() == b"wait"
    assert busy.hears_nothing() and idle.hears_nothing()
    assert not a.server.device("idle").is_held
    cluster.mend(a)
    assert (busy.read_line(), idle.read_line()) == (b"1", b"2")
    assert len({epoch for _, frame, epoch in fleet.handled if frame == b"count"}) == 1


@every_paradigm
def test_what_a_lost_device_had_sent_is_superseded(fleet_of, cluster, caplog):
    fleet, a, b = fleet_of()
    old = a.log_in("meter")
    old.send_lines(b"wait", b"read")
    fleet.gate.expect()
    cluster.cut_off(a)
    old.send_lines(b"unread")
    new = b.log_in("meter")
    assert new.ask(b"1") == b"1"
    back_in_touch(cluster, a)
    fleet.gate.open()
    assert old.read_to_end() == b"wait\n"
    eventually(lambda: fleet.superseded("a") == [b"read", b"unread"])
    assert a.statistics().superseded_frames == 2 and a.statistics().errors == 0
    assert "superseded, so not handled: b'unread'" in caplog.text
    assert new.ask(b"2") == b"2"
    epochs = {frame: epoch for _, frame, epoch in fleet.handled}
    assert epochs[b"wait"] < epochs[b"1"] == epochs[b"2"]
    assert a.log_in("meter").ask(b"count") == b"1"


def test_a_handler_that_outlived_its_lease_never_sees_a_later_epoch(fleet_of, cluster):
    fleet, a, b = fleet_of()
    a.log_in("meter").send_lines(b"wait")
    fleet.gate.expect()
    cluster.cut_off(a)
    assert b.log_in("meter").ask(b"1") == b"1"
    back_in_touch(cluster, a)
    again = a.log_in("meter")
    again.send_lines(b"2")
    assert again.hears_nothing()
    fleet.gate.open()
    assert again.read_line() == b"2"
    epochs = {frame: epoch for _, frame, epoch in fleet.handled}
    assert epochs[b"wait"] < epochs[b"1"] < epochs[b"2"]


def test_a_device_that_came_and_went_elsewhere_is_not_resumed(fleet_of, cluster):
    fleet, a, _ = fleet_of()
    c = fleet.add("c", forget_after=0)
    old = a.log_in("meter")
    cluster.cut_off(a)
    old.send_lines(b"stale")
    c.log_in("meter").close()
    eventually(lambda: "meter" not in c.node.devices.rows)
    cluster.mend(a)
    assert old.read_to_end() == b""
    assert fleet.superseded("a") == [b"stale"]


def test_a_login_that_waited_out_an_outage_does_not_take_the_device_back(fleet_of, cluster):
    fleet, a, b = fleet_of()
    cluster.cut_off(a)
    stale, patient = a.connect(), a.connect()
    stale.send_lines(b"meter", b"old")
    patient.send_lines(b"other")
    assert stale.hears_nothing() and patient.hears_nothing()
    new = b.log_in("meter")
    cluster.mend(a)
    assert stale.read_to_end() == b""
    assert patient.read_line() == b"OK"
    assert fleet.superseded("a") == [b"meter"]
    assert new.ask(b"1") == b"1"
    assert fleet.frames == [("b", b"1")]


def test_under_identify_only_what_was_read_for_a_lost_id_is_superseded(fleet_of, cluster):
    fleet, a, b = fleet_of(identifying_app)
    peer = a.connect()
    peer.send_lines(b"x wait", b"x read")
    fleet.gate.expect()
    cluster.cut_off(a)
    assert b.connect().ask(b"x 1") == b"x 1"
    back_in_touch(cluster, a)
    fleet.gate.open()
    assert peer.read_to_end() == b"x wait\n"
    assert fleet.superseded("a") == [b"x read"]
    b.close()
    peer.send_lines(b"x later")
    eventually(lambda: ("a", b"x later") in fleet.frames)


@pytest.mark.parametrize("kind", ["batch", "pipeline"])
def test_batches_and_pipelines_are_superseded_frame_by_frame(cluster, kind):
    gate, finished = Gate(), []

    def wait(device, frames):
        gate.wait()
        return frames

    def finish(device, frame):
        finished.append(frame)
        return frame

    app, other = app_with_login(), app_with_login()
    other.message(lambda device, frame: frame)
    if kind == "batch":
        app.message(batch=2)(wait)
    else:
        app.pipeline(Stage(wait, batch=2), finish)
    errors = note_errors(app)
    a, b = cluster.add(app, lease=2), cluster.add(other)
    old = a.log_in("meter")
    old.send_lines(*numbered(5))
    gate.expect()
    cluster.cut_off(a)
    b.log_in("meter")
    cluster.mend(a)
    gate.open()
    handled = 2 if kind == "batch" else 0
    assert old.read_to_end().split() == numbered(handled)
    eventually(lambda: [frame for frame, _ in errors] == numbered(5)[handled:])
    assert finished == []


def test_connections_that_are_their_own_devices_claim_nothing(fleet_of):
    _, a, b = fleet_of(App)
    assert a.connect().ask(b"1") == b.connect().ask(b"1") == b"1"
    assert a.server.device("connection-1@a").is_held
    assert b.node.holder_of("connection-1@a").name == "a"
    assert not a.node.devices.rows


def test_forgotten_devices_leave_nothing_behind(cluster):
    fleet = Fleet(cluster, app_with_login)
    a, b = (fleet.add(name, forget_after=0) for name in "ab")
    for number in range(20):
        for node in (a, b, a):
            peer = node.log_in(f"meter-{number}")
        peer.close()
    for node in (a, b):
        for peer in node._peers:
            peer.close()
    for node in (a, b):
        ownership = node.server._engine._ownership
        eventually(lambda o=ownership: not (o._claims_by_id or o._gate._gates or o._in_flight))
    eventually(lambda: not a.node.devices.rows)


def test_the_leader_sweeps_up_after_a_node_that_has_gone(fleet_of, monkeypatch):
    monkeypatch.setattr(manager, "SWEEP_SECONDS", 0.01)
    monkeypatch.setattr(manager, "KEEP_SECONDS", 0)
    _, a, b = fleet_of()
    a.log_in("gone")
    b.log_in("here")
    a.close()
    eventually(lambda: list(b.node.devices.rows) == ["here"])


def test_a_lone_server_claims_nothing_and_its_epoch_rises_across_restarts(serve):
    app = app_with_login()
    app.message(lambda device, frame: b"%d" % device.epoch)
    servers = serve(app), serve(app)
    first, second = (int(each.log_in("meter").ask(b"?")) for each in servers)
    assert 0 < first < second
    assert servers[0].statistics().claims == 0 and servers[0].server.wiring.node is None
