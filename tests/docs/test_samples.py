"""Every Python sample in the docs compiles, and every complete one runs.

A sample is complete if it starts with an import. It runs as written, but on a free port, and is
then put to the use that its page describes. The tutorial has a test of its own.
"""

import json
import re
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from bucketwheel.clients import ClientError
from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.protocols.teltonika import Teltonika
from bucketwheel.server import MLLP, App, Server
from bucketwheel.server.collector import collector
from bucketwheel.server.protocols import teltonika
from support import protocols
from support.certificates import write_authority, write_server_files
from support.collector import converse, stored
from support.pages import PAGES, blocks
from support.peer import Peer
from support.postgres import query
from support.process import run
from support.waiting import eventually

SAMPLES = [block for page in PAGES for block in blocks(page) if block.language == "python"]
COMPLETE = [sample for sample in SAMPLES if re.match("(from|import) ", sample.text)]
CHECKS = {}


def name_of(sample):
    return f"{sample.page}: {sample.heading}"


def checks(*names, marks=()):
    """Register how to run the complete samples under these headings, if exec is not enough."""

    def register(check):
        CHECKS.update(dict.fromkeys(names, (check, marks)))
        return check

    return register


def execute(code, **names):
    exec(code, names)
    return names


def echo_app():
    app = App()
    app.message(lambda device, frame: frame)
    return app


def exchange(app, lines, **settings):
    with Server(app, port=0, **settings) as server:
        return converse(server.port, lines)


def collecting():
    return Server(collector("bucketwheel-data"), data_dir="bucketwheel-data", port=0)


@checks("README.md: Your own app")
def answers_a_meter(code, folder):
    assert exchange(execute(code)["app"], b"HELLO meter-1\nt=21.5\n") == [b"OK", b"OK"]


@checks("apps.md: Writing an app")
def echoes(code, folder):
    assert exchange(execute(code)["app"], b"ping\n") == [b"ping"]


@checks("apps.md: In a program or a test")
def serves_the_page_s_app(code, folder):
    execute(code, app=echo_app())


@checks("readings.md: Readings")
def stores_a_position(code, folder):
    assert exchange(execute(code)["app"], b"van-1,51.5,-0.12,48\n", data_dir=folder) == [b"OK"]
    assert stored(folder) == [("van-1", "van-1,51.5,-0.12,48")]


@checks("pipelines.md: Pipelines")
def stores_only_alarms(code, folder):
    alarms = []
    database = SimpleNamespace(insert_all=lambda id, some: alarms.extend(some))
    assert exchange(execute(code, database=database)["app"], b"-18\n-3\n") == [b"OK", b"OK"]
    assert alarms == [-3]


@checks("paradigms.md: Your own paradigm")
def runs_turns(code, folder):
    assert exchange(echo_app(), b"ping\n", paradigm=execute(code)["FixedPool"]) == [b"ping"]


@checks("clients.md: Clients")
def sends_a_reading(code, folder):
    with collecting() as server:
        execute(code.replace("7450", str(server.port)))
    assert stored("bucketwheel-data")[0][1] == "21.5"


@checks("clients.md: Simulated devices")
def reports_a_position(code, folder):
    with Server(teltonika.app(), data_dir=folder, port=0) as server:
        execute(code.replace("5027", str(server.port)))


@checks("protocols.md: In your own code")
def tags_a_customer_s_readings(code, folder):
    tracker = Teltonika(0)
    tracker.id = "123456789012345"
    app = execute(code)["app"]
    with Server(app, data_dir=folder, port=0) as server, closing(Peer(server.port)) as peer:
        peer.send(tracker.login().request + tracker.report().exchanges[0].request)
        peer.finish()
    assert {reading.data["customer"] for reading in protocols.stored(folder)} == {"acme"}


@checks("clients.md: Commands")
def obeys_until_the_server_stops(code, folder):
    def device():
        with pytest.raises(ClientError):
            execute(code.replace("7450", str(server.port)))

    with collecting() as server:
        thread = threading.Thread(target=device, daemon=True)
        thread.start()
        eventually(lambda: stored("bucketwheel-data"))
        admin = AdminClient("bucketwheel-data")
        assert admin.send("meter-1", b"CMD 1 reboot", wait=10, match=b"ACK") == b"ACK 1 done"
    thread.join()


@checks("admin-api.md: The admin API")
def reaches_a_server(code, folder):
    with collecting():
        execute(code)


@checks("framers.md: Your own")
def follows_the_page_s_framer(code, folder):
    framer = next(sample for sample in COMPLETE if "class Summed" in sample.text)
    execute(code, **execute(framer.text))


def load(code, folder, server):
    """Run a locustfile briefly, which must fail no request, and return the rows that had any."""
    (folder / "users.py").write_text(code)
    flags = "--headless", "--users", 1, "--run-time", "1s", "--json"
    done = run(
        "locust", "-f", "users.py", *flags, "-H", f"tcp://127.0.0.1:{server.port}", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    return {row["name"] for row in json.loads(done.stdout) if row["num_requests"]}


@checks("load-testing.md: These patterns, for your app", marks=pytest.mark.slow)
def loads_an_hl7_server(code, folder):
    app = App(MLLP())
    app.message(lambda device, frame: b"MSA|AA|1")
    write_authority(folder)
    with Server(app, port=0, **write_server_files(folder)) as server:
        assert "burst" in load(code, folder, server)


@checks("load-testing.md: Your own devices", marks=pytest.mark.slow)
def loads_a_tracker_server(code, folder):
    app = App()
    app.message(lambda device, frame: b"WELCOME" if frame.startswith(b"ID ") else b"ACK")
    with Server(app, port=0) as server:
        assert "position" in load(code, folder, server)


def cases():
    for sample in COMPLETE:
        check, marks = CHECKS.get(name_of(sample), (lambda code, folder: execute(code), ()))
        yield pytest.param(sample.text, check, id=name_of(sample), marks=marks)


@pytest.mark.parametrize(("code", "check"), list(cases()))
def test_a_complete_sample_runs(code, check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(code, tmp_path)


def test_the_sink_copies_rows_to_postgres_and_refuses_a_bad_one(postgres_url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres_url)
    [sample] = [sample for sample in COMPLETE if name_of(sample) == "storing-data.md: A sink"]
    names = execute(sample.text)
    replies = exchange(names["app"], b"meter-1\n1.5\nlots\n2\n")
    names["database"].close()
    assert replies == [b"OK", b"OK", b"ERR", b"OK"]
    assert query(postgres_url, "SELECT * FROM meters") == [("meter-1", 1.5), ("meter-1", 2)]


def test_every_check_still_has_its_sample():
    assert set(CHECKS) <= set(map(name_of, COMPLETE))


def test_every_sample_compiles():
    for sample in SAMPLES:
        compile(sample.text, name_of(sample), "exec")
