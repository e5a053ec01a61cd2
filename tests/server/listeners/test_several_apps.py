"""One server, with several apps on several ports."""

import socket

import pytest

from bucketwheel.clients.admin import AdminClient, AdminError
from bucketwheel.server import (
    Accept,
    App,
    Delimited,
    Listener,
    Reading,
    Refused,
    Server,
    SettingError,
    Stage,
    StartupError,
)
from bucketwheel.server.collector import collector
from bucketwheel.server.jobs.model import BadJob
from support.apps import app_with_login, echo, echo_app, note_disconnects
from support.certificates import client_context, write_authority
from support.harness import PARADIGMS
from support.jobs import run
from support.protocols import stored
from support.waiting import eventually


def named(name, app):
    app.name = name
    return app


def open_app(name="open"):
    """It takes a device's word for its id, as a built-in protocol does."""
    app = named(name, app_with_login())
    app.authenticates = False
    return app


def per_frame_app(name, **options):
    app = named(name, App(**options))
    app.identify(lambda connection, frame: frame.split()[0].decode())
    return app


def listeners(*apps):
    return [Listener(app, port=0) for app in apps]


def log_in(server, listener, id):
    peer = server.connect_to(listener)
    assert peer.ask(id) == b"OK"
    return peer


@pytest.mark.parametrize("strategy", ["round-robin", "min-cost", "chain"])
@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_each_frame_of_one_device_goes_to_its_own_ports_app(serve, gate, paradigm, strategy):
    order = []

    def note(device, frame):
        if frame == b"a wait":
            gate.wait()
        order.append(frame)
        return b"%b by %b" % (frame, device.app.encode())

    plain, batched = per_frame_app("plain"), per_frame_app("batched", framing=Delimited(b"\n"))
    staged = per_frame_app("staged")
    plain.message(note)
    batched.message(batch=10)(lambda device, frames: [note(device, each) for each in frames])
    staged.pipeline(Stage(lambda device, items: items, batch=10), note)
    server = serve(listeners(plain, batched, staged), paradigm=paradigm, strategy=strategy)
    peers = [server.connect_to(number) for number in range(3)]
    peers[0].send_lines(b"a wait")
    gate.expect()
    turns = [1, 2, 2, 1, 0, 2, 0, 1, 1]
    for count, number in enumerate(turns):
        peers[number].send_lines(b"a %d" % count)
        eventually(lambda count=count: server.server.device("a").waiting == count + 2)
    gate.open()
    assert peers[0].read_line() == b"a wait by plain"
    for count, number in enumerate(turns):
        name = [b"plain", b"batched", b"staged"][number]
        assert peers[number].read_line() == b"a %d by %b" % (count, name)
    assert order == [b"a wait", *(b"a %d" % count for count in range(len(turns)))]


def test_the_newest_login_wins_on_any_port(serve):
    first, second = open_app("first"), open_app("second")
    echo(first), echo(second)
    left_first, left_second = note_disconnects(first), note_disconnects(second)
    server = serve(listeners(first, second))
    old, new = log_in(server, 0, b"meter"), log_in(server, 1, b"meter")
    assert old.read_to_end() == b"" and new.ask(b"hi") == b"hi"
    device = server.server.device("meter")
    assert (device.app, device.connection.local[1]) == ("second", server.server.ports[1])
    old.close()
    server.expect(connections=1)
    new.finish()
    eventually(lambda: left_second == [("meter", "eof")])
    assert not left_first


def guarded_and_open():
    apps = named("guarded", app_with_login()), open_app(), per_frame_app("per-frame")
    for app in apps:
        echo(app)
    return [*listeners(*apps), Listener(apps[2], 0, transport="udp")]


def test_an_open_port_cannot_pass_for_a_device_that_has_proved_its_id(serve, caplog):
    server = serve(guarded_and_open(), forget_after="1h")
    early = server.connect_to(2)
    assert early.ask(b"meter 1") == b"meter 1" and early.ask(b"other 0") == b"other 0"
    real = log_in(server, 0, b"meter")
    for _ in "online", "offline":
        impostor = server.connect_to(1)
        impostor.send_lines(b"meter", b"forged")
        assert impostor.read_to_end() == b""
        early.send_lines(b"meter forged")
        assert early.ask(b"other 1") == b"other 1"
        datagrams = server.connect_to(3)
        datagrams.send(b"meter forged")
        assert datagrams.ask(b"other 2") == b"other 2"
        if real:
            assert real.ask(b"still here") == b"still here"
            real = real.close()
    assert "'meter' has proved its id on another listener" in caplog.text


@pytest.mark.parametrize("listener", [1, 2, 3])
def test_a_peer_that_came_first_loses_the_id_once_it_is_proved(serve, listener):
    served = guarded_and_open()
    served[0] = Listener(per_frame_app("gateway"), 0)
    served[0].app.login(lambda connection, frame: Accept("gateway", reply=b"OK"))
    echo(served[0].app)
    server = serve(served)
    early = server.connect_to(listener)
    early.ask(b"meter")
    real = log_in(server, 0, b"password")
    assert real.ask(b"meter 1") == b"meter 1"
    server.server.send("meter", b"command")
    assert real.read_line() == b"command"
    server.expect(connections=1)
    real.finish()
    eventually(lambda: not server.server.device("meter").online)


def test_an_earlier_sender_on_another_node_loses_the_id_too(cluster):
    a, b = cluster.add(guarded_and_open()), cluster.add(guarded_and_open())
    early = b.connect_to(3)
    early.ask(b"meter 1")
    assert log_in(a, 0, b"meter").ask(b"hi") == b"hi"
    early.send(b"meter forged")
    assert early.ask(b"other 1") == b"other 1"


@pytest.mark.parametrize("hook, is_proof", [("identify_datagram", True), ("identify", False)])
def test_only_the_hook_for_datagrams_stands_in_for_a_login(serve, hook, is_proof):
    app = app_with_login()
    getattr(app, hook)(lambda connection, frame: frame.split()[0].decode())
    echo(app)
    server = serve([Listener(app, 0), Listener(app, 0, transport="udp")])
    log_in(server, 0, b"meter")
    sender = server.connect_to(1)
    sender.send(b"meter 1")
    if is_proof:
        assert sender.read() == b"meter 1"
    server.expect(discarded_frames=0 if is_proof else 1)


def test_nobody_can_log_in_as_another_apps_connection(serve, caplog):
    app = named("named", app_with_login())
    echo(app)
    server = serve(listeners(echo_app(), app))
    own, impostor = server.connect_to(0), server.connect_to(1)
    own.ask(b"hi")
    impostor.send_lines(b"connection-1")
    assert impostor.read_to_end() == b"" and "an app with no login" in caplog.text


def test_a_long_pipeline_follows_a_short_one(serve, gate):
    short, long = per_frame_app("short"), per_frame_app("long")
    short.pipeline(lambda device, item: gate.wait() or item, lambda device, item: item)
    long.pipeline(*[lambda device, item: item] * 4)
    server = serve(listeners(short, long))
    first, second = server.connect_to(0), server.connect_to(1)
    first.send_lines(b"a 1")
    gate.expect()
    second.send_lines(b"a 2")
    eventually(lambda: server.server.device("a").waiting == 2)
    gate.open()
    assert (first.read_line(), second.read_line()) == (b"a 1", b"a 2")


def test_a_forgotten_id_is_free_again(serve):
    server = serve(guarded_and_open(), forget_after=0)
    log_in(server, 0, b"meter").finish()
    server.expect(devices=0)
    log_in(server, 1, b"meter")


def test_a_certificate_guards_an_id(serve, tls_settings, tmp_path):
    app = open_app()
    echo(app)
    both = [Listener(app, 0, transport="tls"), Listener(app, 0)]
    server = serve(both, **tls_settings, tls_client_ca=write_authority(tmp_path))
    real = server.connect_tls(client_context("meter"))
    assert real.ask(b"meter") == b"OK"
    impostor = server.connect_to(1)
    impostor.send_lines(b"meter")
    assert impostor.read_to_end() == b"" and real.ask(b"hi") == b"hi"
    assert server.server.device("meter").connection.transport == "tls"


def test_an_open_port_cannot_unseat_a_device_of_another_node(cluster):
    a, b = cluster.add(guarded_and_open()), cluster.add(guarded_and_open())
    real = log_in(a, 0, b"meter")
    impostor = b.connect_to(1)
    impostor.send_lines(b"meter")
    assert impostor.read_to_end() == b"" and real.ask(b"hi") == b"hi"
    assert log_in(b, 0, b"meter").ask(b"moved") == b"moved"


def test_a_claim_is_refused_even_if_its_node_learns_of_the_proof_late(cluster):
    a, b = cluster.add(guarded_and_open()), cluster.add(guarded_and_open())
    b.server._engine.registry._is_authenticated_elsewhere = lambda id: False
    real = log_in(a, 0, b"meter")
    impostor = b.connect_to(1)
    impostor.send_lines(b"meter")
    assert impostor.read_to_end() == b"" and real.ask(b"hi") == b"hi"


def test_a_device_that_sends_datagrams_to_two_nodes_is_answered_by_both(cluster):
    a, b = cluster.add(guarded_and_open()), cluster.add(guarded_and_open())
    assert a.connect_to(3).ask(b"meter 1") == b"meter 1"
    assert b.connect_to(3).ask(b"meter 2") == b"meter 2"


def test_a_connection_is_named_once_and_unseats_nobody(serve):
    app, asked = App(), []

    @app.identify_connection
    def name(connection):
        asked.append(connection.peer)
        if len(asked) > 2:
            raise Refused("two are enough")
        return "host"

    app.message(lambda device, frame: device.id.encode())
    server = serve(app)
    first, second, third = server.connect(), server.connect(), server.connect()
    assert {peer.ask(b"line") for peer in (first, second, first, second)} == {b"host"}
    third.send_lines(b"one", b"two")
    assert third.read_to_end() == b"" and len(asked) == 3


def test_a_device_runs_its_own_apps_job_and_polls(serve):
    first, second, jobless = apps = [open_app(name) for name in ("first", "second", "jobless")]
    polled = set()
    for app in apps:
        echo(app)

    @first.job
    def command(device, text: str):
        return f"first {text}"

    @second.job
    def command(device, text: int, times: int = 2):  # noqa: F811
        return text * times

    second.every(0.01)(lambda device: polled.add(device.id))
    server = serve(listeners(first, second, jobless))
    for number, id in enumerate([b"a", b"b", b"c"]):
        log_in(server, number, id)
    jobs = server.server.jobs
    job = run(jobs, "command", {"text": "21"}, devices="*")
    assert [(x["key"], x["result"]) for x in job["partitions"]] == [("a", "first 21"), ("b", 42)]
    [stranger] = run(jobs, "command", {"text": "1"}, ids=["c"])["partitions"]
    assert "jobless, which has no job command" in stranger["error"]
    with pytest.raises(BadJob, match="no parameter 'txet'"):
        jobs.submit("command", {"txet": "1"}, devices="*")
    assert eventually(lambda: polled) == {"b"}


def test_jobs_that_are_for_no_device_cannot_share_a_name():
    apps = echo_app(), echo_app()
    for app in apps:
        app.job(partitions=lambda: [(1, {})])(lambda: None)
    with pytest.raises(StartupError, match="Two apps have a job named"):
        Server(listeners(*apps)).start()


def test_apps_share_the_store_and_the_locks_and_each_lifespan_runs_once(serve, tmp_path):
    app, events = per_frame_app("mine"), []
    app.message(lambda device, frame: app.readings.put(Reading(device.id, frame)) or b"OK")
    app.setup(lambda settings, hosts: events.append(hosts))

    @app.lifespan
    def lifespan():
        events.append("open")
        yield

    lines = collector(tmp_path)
    served = [*listeners(lines, app), Listener(app, 0, host="127.0.0.1", transport="udp")]
    server = serve(served, data_dir=tmp_path)
    peer = server.connect_to(0)
    assert peer.ask(b"HELLO a") == peer.ask(b"21.5") == b"OK"
    assert server.connect_to(1).ask(b"b 1") == server.connect_to(2).ask(b"c 2") == b"OK"
    assert [each.payload for each in stored(tmp_path)] == [b"21.5", b"b 1", b"c 2"]
    assert events == [["127.0.0.1"], "open"]
    assert app.locks._providers == lines.locks._providers

    admin = AdminClient(tmp_path)
    shown = [(x["app"], x["transport"], x["accepted"]) for x in admin.status()["listeners"]]
    assert shown == [("collector", "tcp", 1), ("mine", "tcp", 1), ("mine", "udp", 1)]
    assert [x["app"] for x in admin.devices()] == ["collector", "mine", "mine"]


def test_a_failed_frame_runs_again_in_its_own_app_and_transport(serve, tmp_path):
    seen, is_broken = [], True

    def handle(device, frame):
        if is_broken:
            raise ValueError("not yet")
        seen.append((device.app, device.connection.transport, device.connection.local[1]))

    first, second = per_frame_app("first"), per_frame_app("second")
    first.message(handle), second.message(handle)
    server = serve([Listener(first, 0), Listener(second, 0, transport="udp")], data_dir=tmp_path)
    server.connect_to(1).send(b"a 1")
    admin = AdminClient(tmp_path)
    eventually(lambda: admin.status()["failed_frames"] == 1)
    is_broken = False
    assert admin.retry_failed() == {"handled": 1, "failed": 0}
    assert seen == [("second", "udp", server.server.ports[1])]


def test_a_failed_frame_is_never_given_to_a_built_in_app_in_place_of_its_own(serve, tmp_path):
    admin, first = AdminClient(tmp_path), serve(named("meters", echo_app()), data_dir=tmp_path)
    first.connect().send_lines(b"fail")
    eventually(lambda: admin.status()["failed_frames"] == 1)
    first.close()
    serve(collector(tmp_path), data_dir=tmp_path)
    with pytest.raises(AdminError, match="'meters', is not one of this server's"):
        admin.retry_failed(ids=[1])
    assert len(list(admin.failed_frames())) == 1


def test_client_certificates_do_not_guard_an_apps_plain_port(tls_settings, tmp_path):
    app = collector(tmp_path)
    settings = tls_settings | {"tls_client_ca": write_authority(tmp_path)}
    secured = Listener(app, 0, host="0.0.0.0", transport="tls")
    with Server([secured, Listener(app, 0)], **settings):
        pass
    with pytest.raises(StartupError, match="--allow-anonymous"):
        Server([secured, Listener(app, 0, host="0.0.0.0")], **settings).start()


def test_a_given_socket_serves_the_listener_with_its_port(serve):
    with socket.create_server(("127.0.0.1", 0)) as given:
        port = given.getsockname()[1]
        server = serve([Listener(echo_app(), 0), Listener(echo_app(), port)], sockets=[given])
        assert server.server.ports[1] == port and server.connect_to(1).ask(b"hi") == b"hi"
        with pytest.raises(StartupError, match=f"127.0.0.1:{port} belongs to no listener"):
            Server(listeners(echo_app()), sockets=[given]).start()


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Listener(echo_app(), 70000), "port must be a whole number"),
        (lambda: Listener(echo_app(), 0, transport="sctp"), '"tcp", "udp" or "tls"'),
        (lambda: Listener(echo_app, 0), "needs an App"),
        (lambda: Server([]), "an App or a list of Listeners"),
        (lambda: Server([echo_app()]), "an App or a list of Listeners"),
        (lambda: Server([Listener(echo_app(), 0, transport="tls")]), "needs --tls-cert"),
        (lambda: Server(listeners(echo_app()), tls_cert="cert.pem"), "nothing would be encrypted"),
        (lambda: Server(echo_app(), listen=["gt06=5023"]), r"Listener\(app, port\)"),
    ],
)
def test_what_could_not_work_is_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()


def test_an_allow_list_that_no_app_would_read_stops_the_start(tmp_path):
    with pytest.raises(StartupError, match="ignore --allow-devices"):
        Server(listeners(collector(tmp_path), echo_app()), allow_devices="ids.txt").start()


def test_a_connection_cannot_be_named_in_two_ways():
    app = echo_app()
    app.login(lambda connection, frame: Accept("a"))
    app.identify_connection(lambda connection: "b")
    with pytest.raises(StartupError, match=r"cannot have @app\.login"):
        Server(app, port=0).start()
