"""Each simulated device against the built-in app of its protocol. They share no field layout."""

import importlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from typing import get_args

import pytest

from bucketwheel.clients import BlockingClient
from bucketwheel.clients.cli import simulate
from bucketwheel.clients.protocols import DEVICES, ProtocolName
from bucketwheel.clients.protocols.route import CITIES, Fix, Route
from bucketwheel.clients.protocols.specimens import Specimen
from bucketwheel.clients.protocols.tracker import Tracker
from bucketwheel.fastcore import Raw
from bucketwheel.server.protocols import NAMES
from support.protocols import Gateway

WAYS = [(name, "tcp") for name in DEVICES]
WAYS += [(name, "udp") for name, kind in DEVICES.items() if kind.has_udp]
FORMS = 4  # No protocol has more, and a device's number chooses one.

# What a tracker's position holds beside its speed and course: for an even number, and an odd.
EVERYTHING = "altitude satellites ignition odometer supply battery"
CARRIED = {
    "teltonika": (EVERYTHING, EVERYTHING),
    "gt06": ("satellites", "satellites ignition odometer"),
    "jt808": ("altitude satellites ignition odometer",) * 2,
    "queclink": ("altitude", "altitude"),
    "h02": ("ignition", "ignition"),
    "gps103": ("altitude ignition",) * 2,
    "tk103": ("", "ignition odometer"),
    "wialon": ("altitude satellites",) * 2,
    "ruptela": (EVERYTHING, EVERYTHING),
}
# Half of the step on the wire, where that is coarse: a knot, and 100 m.
TOLERANCES = {("h02", "speed"): 0.93, ("jt808", "odometer"): 50}
# A command, and a pattern for the job's result.
COMMANDS = {
    "teltonika": ("getinfo", "Done: getinfo"),
    "gt06": ("STATUS#", "Done: STATUS#"),
    "jt808": ("RESET#", "success"),
    "queclink": ("AT+GTRTO=gl200,1,,,,,,00A7$", r"\+ACK:GTRTO,.*,00A7,"),
    "h02": ("S20,1,1", ",V4,S20,DONE,"),
    "gps103": ("J", ",jt,"),
    "tk103": ("AP00", "Done: AP00"),
    "ruptela": ("version", "Done: version"),
}


@pytest.fixture
def server(name, transport, tmp_path):
    app = importlib.import_module(f"bucketwheel.server.protocols.{name}").app()
    with closing(Gateway(app, tmp_path, transport)) as running:
        yield running


def client_of(device, server):
    return BlockingClient("127.0.0.1", server.server.port, **device.client_options())


def deliver(device, client):
    exchanges, readings = device.confirmed_report()
    for request, reply in exchanges:
        if reply is None:
            client.send(Raw(request), silent=True)
        else:
            assert client.request(Raw(request)) == reply
    return readings


def check(name, device, sent, stored):
    assert stored.protocol == name
    assert stored.time == sent.utc.timestamp()
    if isinstance(sent, Fix):
        assert (stored.device, stored.kind) == (device.id, "position")
        place = pytest.approx((sent.latitude, sent.longitude), abs=1e-6, rel=0)
        assert (stored.latitude, stored.longitude) == place
        for key in "speed", "course", *CARRIED[name][device.number % 2].split():
            wanted = pytest.approx(getattr(sent, key), abs=TOLERANCES.get((name, key), 0.01), rel=0)
            assert stored.data[key] == wanted, key
        assert "alarm" not in stored.data
    elif isinstance(sent, Specimen):
        assert (stored.kind, stored.data["patient"]) == ("result", sent.patient)
        for measurement, result in zip(sent.measurements, stored.data["results"], strict=True):
            assert result.items() >= {**measurement._asdict(), "specimen": sent.id}.items()
    else:
        wanted = {"host": sent.host, "app": sent.app, "severity": sent.severity, "facility": 16}
        assert stored.kind == "log"
        assert stored.data.items() >= {**wanted, "message": sent.text}.items()


def test_every_built_in_protocol_has_a_device():
    assert tuple(DEVICES) == get_args(ProtocolName) == NAMES


@pytest.mark.parametrize(("name", "transport"), WAYS)
def test_what_is_stored_is_what_was_sent(name, transport, server):
    kind, sent = DEVICES[name], []
    # Each form of a tracker's frames is sent from each hemisphere.
    for number in range(FORMS * (len(CITIES) if issubclass(kind, Tracker) else 1)):
        device = kind(number, seed=number, udp=transport == "udp")
        device.route = Route(number // FORMS, Random(number))
        with client_of(device, server) as client:
            sent += [(device, each) for _ in range(2) for each in deliver(device, client)]
        assert client.unasked_frames == 0
    stored = [each for each in server.readings(len(sent)) if each.kind != "status"]
    for (device, reading), row in zip(sent, stored, strict=True):
        check(name, device, reading, row)
    if issubclass(kind, Tracker):
        assert {fix.ignition for _, fix in sent} == {True, False}


@pytest.mark.parametrize(
    ("name", "transport"),
    # Teltonika's commands have only the envelope of TCP.
    [way for way in WAYS if way[0] in COMMANDS and way != ("teltonika", "udp")],
)
def test_a_tracker_answers_the_command_job(name, transport, server):
    text, result = COMMANDS[name]
    for number in range(2):
        device = DEVICES[name](number, udp=transport == "udp")
        with ThreadPoolExecutor() as threads, client_of(device, server) as client:
            deliver(device, client)
            job = threads.submit(server.command, device.id, text)
            while not job.done():
                client.listen(0.01)
            assert job.result()["state"] == "succeeded", job.result()
            assert re.search(result, job.result()["result"])
            deliver(device, client)
            assert client.unasked_frames == 0


@pytest.mark.parametrize(("name", "transport"), WAYS)
def test_simulate_counts_what_the_server_stores(name, transport, server, capsys):
    fleet = {"devices": FORMS, "rate": 50, "seconds": 0.1, "seed": 1}
    simulate(protocol=name, udp=transport == "udp", port=server.server.port, **fleet)
    count = int(re.search(r"(\d+) (OK|sent), 0 wrong, 0 missing", capsys.readouterr().out)[1])
    assert count > 0
    assert sum(each.kind != "status" for each in server.readings(count)) == count
