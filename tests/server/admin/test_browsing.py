"""What a console asks of the API: pages of devices, readings, templates and its own access."""

import enum
from typing import Annotated, Literal
from urllib.parse import quote, unquote

import msgspec
import pytest

from bucketwheel.clients.admin import AdminClient, HungUp, Partial, Refused
from bucketwheel.server import Accept, App, Listener, Reading
from bucketwheel.server.admin import backend, devices
from bucketwheel.server.errors import RequestError
from bucketwheel.server.readings import pages
from support.admin import fetch
from support.apps import app_with_login
from support.process import run
from support.waiting import eventually


def storing_app():
    app = App()
    app.login(lambda _, frame: Accept(unquote(frame.decode()), reply=b"OK"))

    @app.message
    def store(device, frame):
        app.readings.put(Reading(device.id, frame, data={"size": len(frame)}))
        return b"OK"

    return app


def report(server, id, *frames):
    peer = server.log_in(quote(id))
    assert [peer.ask(frame) for frame in frames] == [b"OK"] * len(frames)
    return peer


def ids(page):
    return [each["id"] for each in page["devices"]], page["total"]


def payloads(readings):
    return [each["payload"] for each in readings]


def csv_payloads(admin, id):
    lines = b"".join(admin.readings_csv(id)).decode().splitlines()
    return [line.split(",")[-2].strip('"') for line in lines[1:]]


def test_devices_are_sorted_filtered_and_paged(serve, admin, monkeypatch):
    monkeypatch.setattr(devices, "DESCRIBED", 2)
    server = serve(storing_app())
    frames = {"d": 1, "a": 2, "f": 4, "c": 0, "e": 2, "b": 3, "g": 0}
    peers = {id: report(server, id, *[b"x"] * count) for id, count in frames.items()}
    peers["c"].close()
    eventually(lambda: not admin.device("c")["online"])
    eventually(lambda: {each["id"]: each["frames"] for each in admin.devices()} == frames)
    assert ids(admin.devices_page(limit=2)) == (["a", "b"], 7)
    assert ids(admin.devices_page(offset=6, limit=2)) == (["g"], 7)
    assert ids(admin.devices_page(sort="-id", limit=1)) == (["g"], 7)
    assert ids(admin.devices_page(sort="-frames", offset=1, limit=3)) == (["b", "a", "e"], 7)
    assert ids(admin.devices_page(sort="group", limit=2)) == (["a", "b"], 7)
    assert ids(admin.devices_page("[b-d]", state="online")) == (["b", "d"], 2)
    assert ids(admin.devices_page(silent_for=3600)) == ([], 0)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/devices/page?sort=size", "sort must be one of"),
        ("/devices/page?offset=10001", "offset must be a whole number from 0 to 10000"),
        ("/devices/page?limit=0", "limit must be"),
        ("/devices/page?colour=red", "colour"),
        ("/readings?id=a&last=many", "last must be"),
        ("/readings.csv", "Name one device"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(serve, path, cause):
    status, text = fetch(serve(storing_app()).server, path)
    assert status == 400
    assert cause in text


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_readings_are_one_devices_and_the_csv_is_the_commands(
    serve, admin, tmp_path, request, monkeypatch, store
):
    monkeypatch.setattr(pages, "PAGE_ROWS", 2)
    settings = {"store": request.getfixturevalue("postgres_url")} if store == "postgres" else {}
    server = serve(storing_app(), **settings)
    assert admin.readings("m?") == []
    report(server, "m1", b"one", b"=2+2", b"\xff\x00", b"four")
    report(server, "m*", b"star")
    assert payloads(admin.readings("m1", last=3)) == ["=2+2", None, "four"]
    assert payloads(admin.readings("m*")) == ["star"]
    assert admin.readings("m?") == admin.readings("lone\udc80") == admin.readings("m\0") == []
    where = ("--store", settings["store"]) if settings else ("--data-dir", tmp_path)
    printed = run("readings", "m1", "--csv", *where, cwd=tmp_path).stdout
    assert b"".join(admin.readings_csv("m1")).decode() == printed
    assert printed.count("\n") == 5


def test_large_payloads_shorten_an_answer_and_not_the_csv(serve, admin, monkeypatch):
    monkeypatch.setattr(pages, "PAYLOAD_BYTES", 8)
    report(serve(storing_app()), "m", b"aaaa", b"bbbb", b"cccc")
    assert payloads(admin.readings("m")) == ["bbbb", "cccc"]
    assert csv_payloads(admin, "m") == ["aaaa", "bbbb", "cccc"]


def test_a_csv_that_fails_part_of_the_way_does_not_pass_for_whole(serve, admin, monkeypatch):
    def read_page(store, folder, query):
        if query.after:
            raise RequestError("The disk has gone.", 503)
        return pages.read_page(store, folder, query)

    monkeypatch.setattr(pages, "PAGE_ROWS", 1)
    monkeypatch.setattr(backend, "read_page", read_page)
    report(serve(storing_app()), "m", b"1", b"2")
    with pytest.raises(HungUp):
        list(admin.readings_csv("m"))


def test_readings_and_devices_come_from_every_node(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_ROWS", 2)
    a, b = (cluster.add(storing_app(), name, data_dir=tmp_path / name) for name in "ab")
    eventually(lambda: len(a.node.members) == len(b.node.members) == 2)
    for node, frames in (a, b"1"), (b, b"234"), (a, b"567"), (b, b"8"):
        report(node, "m", *(bytes([each]) for each in frames)).finish()
    report(b, "n")
    admin = AdminClient(tmp_path / "a")
    assert payloads(admin.readings("m", last=5)) == list("45678")
    assert csv_payloads(admin, "m") == list("12345678")
    assert ids(admin.devices_page(sort="-id")) == (["n", "m"], 2)

    cluster.cut_off(a)
    with pytest.raises(Partial, match="in doubt"):
        admin.readings("m")
    with pytest.raises(Partial, match="in doubt"):
        admin.devices_page()
    with pytest.raises(Refused, match="in doubt"):
        admin.readings_csv("m")
    cluster.mend(a)


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


def outline(template):
    return [tuple(each.values()) for each in template["parameters"]]


def test_templates_describe_their_parameters(serve, admin):
    app = app_with_login()
    app.message(lambda device, frame: None)

    @app.job
    def tune(
        device,
        seconds: Annotated[int, msgspec.Meta(gt=0)],
        mode: Mode,
        note="none",
        gain: float | None = None,
        band: Literal[1, 2] = 1,
        ports: list[int] = (),
        loud: bool = False,
    ):
        """Tune it."""

    def days(count: int):
        return [(day, {"day": day}) for day in range(count)]

    @app.job(partitions=days)
    def total(key, day: int):
        pass

    serve(app)
    first, second = admin.job_templates()
    assert (first["name"], first["description"], first["per_device"]) == ("tune", "Tune it.", True)
    assert outline(first) == [
        ("seconds", "integer", None, True, None),
        ("mode", "string", ["fast", "slow"], True, None),
        ("note", "string", None, False, "'none'"),
        ("gain", "number", None, False, "None"),
        ("band", "integer", [1, 2], False, "1"),
        ("ports", "array", None, False, "()"),
        ("loud", "boolean", None, False, "False"),
    ]
    assert not second["per_device"]
    assert outline(second) == [
        ("count", "integer", None, True, None),
        ("day", "integer", None, False, None),
    ]


def test_a_template_of_two_apps_has_the_parameters_of_both(serve, admin):
    one, two = app_with_login(), app_with_login()
    one.name, two.name = "one", "two"
    for app in one, two:
        app.message(lambda device, frame: None)

    @one.job
    def reset(device, delay: int, hard: bool):
        pass

    @two.job
    def reset(device, delay: int):  # noqa: F811
        pass

    serve([Listener(one, port=0), Listener(two, port=0)])
    [template] = admin.job_templates()
    assert [(name, required) for name, _, _, required, _ in outline(template)] == [
        ("delay", True),
        ("hard", False),
    ]


def test_a_client_learns_what_its_token_allows(serve, admin, tmp_path):
    url = serve(storing_app(), silent_after=90).server.admin_url
    for access in "read", "command", "admin", "read":
        token = (tmp_path / f"{access}.token").read_text().strip()
        assert AdminClient(url=url, token=token).capabilities()["access"] == access
    capabilities = admin.capabilities()
    assert (capabilities["access"], capabilities["silent_after"]) == ("admin", 90)
    assert "thread-pool" in capabilities["paradigms"]
    assert "fair" in capabilities["strategies"]
