"""`serve --listen` and `[[listen]]`, run as a user runs them."""

import os
import re
import signal
import socket
import sys
from contextlib import ExitStack, closing

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import SettingError, Settings, StartupError
from bucketwheel.server.cli.sources import load_settings
from bucketwheel.server.process.loading import served_app
from bucketwheel.server.setting_kinds import ListenSpec
from support.peer import DatagramPeer, Peer
from support.process import COMMAND, run, running
from support.protocols import stored
from support.waiting import eventually

APP = """
import os
from bucketwheel.server import App

app = App()
app.identify(lambda connection, frame: frame.decode())
app.message(lambda device, frame: b"%d" % os.getpid())
"""
ACTIVATE = """
import os, sys
for number, fd in enumerate([os.dup(int(each)) for each in sys.argv[1:3] * 3][-2:], 3):
    os.dup2(fd, number)
os.environ.update(LISTEN_FDS="2", LISTEN_PID=str(os.getpid()))
os.execv(sys.argv[3], sys.argv[3:])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "meters.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("gc.set_threshold", lambda *_: None)
    return tmp_path


def ports(server):
    server.expect("Ctrl-C stops it")
    return [int(each) for each in re.findall(r"listening on \S+:(\d+)", server.output)]


def listeners(folder, config):
    (folder / "fleet.toml").write_text(config)
    return served_app(None, load_settings({}, folder / "fleet.toml"))


@pytest.mark.parametrize(
    "text, spec",
    [
        ("gt06=5023", ("gt06", None, 5023, "tcp")),
        ("syslog=0.0.0.0:514/UDP", ("syslog", "0.0.0.0", 514, "udp")),
        ("my apps/a=b.py:app=[::1]:0/tls", ("my apps/a=b.py:app", "::1", 0, "tls")),
    ],
)
def test_the_forms_of_the_flag(text, spec):
    assert Settings(listen=[text]).listen == (ListenSpec(*spec),)


@pytest.mark.parametrize("text", ["gt06", "5023", "gt06=", "gt06=70000", "gt06=1/sctp", "a=::1:80"])
def test_a_bad_flag_shows_the_form(text):
    with pytest.raises(SettingError, match=r"APP=\[HOST:\]PORT"):
        Settings(listen=[text])


def test_listeners_share_an_app_unless_their_options_differ(folder):
    table = '[[listen]]\napp = "{}"\nport = 0\n{}\n'.format
    tables = [
        table("gt06", ""),
        table("GT06", ""),
        table("gt06", 'Zone = "+03:00"'),
        table("auto", 'gt06 = {zone = "+03:00"}'),
        table("meters.py", ""),
        table("./meters.py:app", 'transport = "udp"'),
    ]
    a, b, zoned, auto, mine, mine_again = (each.app for each in listeners(folder, "".join(tables)))
    assert a is b is not zoned is auto["gt06"] and mine is mine_again


@pytest.mark.parametrize(
    "table, message",
    [
        ('app = "gt06"', "needs an app and a port"),
        ('app = "wialon"\nport = "x"\npassword = "hush"', "'port': 'x'}"),
        ('app = "gt06"\nport = 1\nzon = "+03:00"', "Did you mean zone"),
        ('app = "gt06"\nport = 1\nzone = "Mars"', "zone must be"),
        ('app = "gt06"\nport = 1\nadmit = "x"', "not one of its keys"),
        ('app = "meters.py"\nport = 1\nkeep = "1d"', "has keep, which is not one"),
        ('app = "auto"\nport = 1\ngt06 = 1', "must be a table"),
        ('app = "teltonica"\nport = 1', "Did you mean teltonika"),
    ],
)
def test_a_bad_table_names_its_fault(folder, table, message):
    with pytest.raises(StartupError, match=message) as raised:
        listeners(folder, f"[[listen]]\n{table}\n")
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("meters.py --listen gt06=0", "Give --listen meters.py=PORT"),
        ("gt06", "Did you mean --listen gt06=PORT?"),
        ("--listen gt06=0 --port 0", "nothing listens on --port"),
        ("--listen gt06=5023 --listen h02=5023", "Two listeners ask for 127.0.0.1:5023"),
        ("--listen gt06=0/udp", "gt06 cannot be served over UDP"),
        ("--listen gt06=0.0.0.0:0", "--allow-devices"),
    ],
)
def test_a_start_that_could_not_work_says_what_to_do(folder, arguments, message):
    result = run("serve", *arguments.split(), cwd=folder)
    assert result.returncode == 1 and message in result.stderr


def test_the_banner_status_and_metrics_show_each_listener(folder):
    flags = "--listen", "meters.py=0", "--listen", "syslog=0/udp"
    with running("serve", *flags, cwd=folder) as server:
        tcp, udp = ports(server)
        assert f"127.0.0.1:{udp}/udp for syslog\n" in server.output
        with closing(Peer(tcp)) as meter, closing(DatagramPeer(udp)) as sender:
            assert int(meter.ask(b"meter")) == server.process.pid
            sender.send(b"<14>hello")
            eventually(lambda: stored(folder / "bucketwheel-data"))
            status = run("status", cwd=folder).stdout
        assert f"meters on 127.0.0.1:{tcp}/tcp: 1 open, 1 accepted" in status
        assert f"syslog on 127.0.0.1:{udp}/udp: 1 sender, 1 datagram, 0 dropped" in status
        labels = f'{{address="127.0.0.1:{udp}",app="syslog",transport="udp"}}'
        with closing(socket.socket(socket.AF_UNIX)) as admin:
            admin.connect("bucketwheel-data/admin.sock")
            admin.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            metrics = admin.makefile().read()
        assert f"bucketwheel_listener_datagrams_total{labels} 1.0" in metrics
        assert f"bucketwheel_listener_kernel_drops_total{labels} 0.0" in metrics
        assert server.stop() == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux spreads datagrams over sockets")
def test_each_sender_has_one_worker_through_a_crash_and_a_reload(folder):
    flags = "--listen", "meters.py=0/udp", "--listen", "collector=0", "--processes", 2
    with running("serve", *flags, "--lease", "1h", cwd=folder) as server, ExitStack() as held:
        udp, tcp = ports(server)
        senders = [held.enter_context(closing(DatagramPeer(udp))) for _ in range(40)]

        def answered_by():
            return [int(peer.ask(b"meter-%d" % n)) for n, peer in enumerate(senders)]

        first = answered_by()
        assert len(set(first)) == 2 and answered_by() == first
        assert held.enter_context(closing(Peer(tcp))).ask(b"HELLO a") == b"OK"
        [shown, _] = AdminClient(folder / "bucketwheel-data").status()["listeners"]
        assert (shown["connections"], shown["datagrams"]) == (40, 80)

        os.kill(first[0], signal.SIGKILL)
        server.expect("was ended by signal 9")
        second = answered_by()
        assert [x == y for x, y in zip(first, second, strict=True)] == [
            x != first[0] for x in first
        ]
        server.process.send_signal(signal.SIGHUP)
        server.expect("replaced every worker")
        assert not set(answered_by()) & set(second)

        rival = "--listen", f"meters.py={udp}/udp", "--processes", 2, "--data-dir", "other"
        assert "Address already in use" in run("serve", *rival, cwd=folder).stderr
        assert server.stop() == 0


@pytest.mark.parametrize("more", [(), pytest.param(("--processes", 2), marks=pytest.mark.slow)])
def test_systemds_sockets_keep_what_comes_during_a_restart(folder, more):
    with ExitStack() as held:
        stream = held.enter_context(socket.create_server(("127.0.0.1", 0)))
        datagrams = held.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        datagrams.bind(("127.0.0.1", 0))
        tcp, udp = stream.getsockname()[1], datagrams.getsockname()[1]
        fds = [stream.fileno(), datagrams.fileno()]
        command = sys.executable, "-c", ACTIVATE, *map(str, fds), COMMAND
        flags = "--listen", f"meters.py={udp}/udp", "--listen", f"meters.py={tcp}", *more
        sender = held.enter_context(closing(DatagramPeer(udp)))
        for _ in range(2):
            sender.send(b"meter")
            with running("serve", *flags, cwd=folder, command=command, pass_fds=fds) as server:
                assert ports(server) == [udp, tcp]
                assert {sender.read()} == {sender.ask(b"meter") for _ in range(20)}
                with closing(Peer(tcp)) as peer:
                    assert peer.ask(b"other").isdigit()
                assert server.stop() == 0
