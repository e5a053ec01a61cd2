"""The README's commands work against the collector and against the README's own app.

They run as written, but on a free port, and with fewer devices for a shorter time.
"""

import json
import re
import shlex
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from support.collector import converse
from support.process import run, running, serving

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
either_app = pytest.mark.parametrize("app", ["collector", "meters.py"])


def found(pattern):
    return re.search(pattern, README, re.MULTILINE)[1]


def command(name, **smaller):
    """The README's first use of a subcommand, with other values for some of its flags."""
    words = shlex.split(found(rf"^bucketwheel ({name} .*)"), comments=True)
    for flag, value in smaller.items():
        words[words.index("--" + flag.replace("_", "-")) + 1] = value
    return words


@contextmanager
def started(app, folder):
    if app == "collector":
        flags = shlex.split(found(r'^make run ARGS="(.*?)"'))
    else:
        (folder / app).write_text(found(r"```python\n([^`]*)```"))
        flags = command("serve meters.py")[1:]
    with serving(*flags, cwd=folder) as server:
        yield server


@either_app
def test_the_device_lines_and_simulate(app, tmp_path):
    lines = found(r"^printf '(.*)' \| nc").replace(r"\n", "\n").encode()
    with started(app, tmp_path) as server:
        assert converse(server.port, lines) == [b"OK", b"OK"]
        if app == "collector":
            assert run("readings", cwd=tmp_path).stdout.endswith(" meter-1  t=21.5\n")
        else:
            with closing(sqlite3.connect(tmp_path / "meters.db")) as database:
                assert database.execute("SELECT * FROM lines").fetchall() == [("meter-1", "t=21.5")]
        assert converse(server.port, b"t=21.5\n")[0].startswith(b"ERR")
        simulate = command("simulate", devices=3, rate=50, seconds=0.2)
        fleet = run(*simulate, "--port", server.port, cwd=tmp_path)
    assert fleet.returncode == 0, fleet.stderr
    assert re.search(r"Replies  [1-9]\d* OK, 0 wrong, 0 missing", fleet.stdout)


def test_real_devices(tmp_path):
    serve = [re.sub(r"=\d+", "=0", word) for word in command("serve --listen")]
    with running(*serve, cwd=tmp_path) as server:
        port = server.expect(r":(\d+) for teltonika")[1]
        simulate = command("simulate --protocol", port=port, devices=3, rate=50, seconds=0.2)
        assert run(*simulate, cwd=tmp_path).returncode == 0
        shown = run(*command("readings --last"), cwd=tmp_path).stdout.splitlines()
    assert [json.loads(line)["protocol"] for line in shown] == ["teltonika"] * 3


@pytest.mark.slow
@either_app
def test_locust(app, tmp_path):
    with started(app, tmp_path) as server:
        flags = "--host", f"tcp://127.0.0.1:{server.port}", "--json"
        load = run(*command("locust", users=10, run_time="2s"), *flags, cwd=tmp_path)
    assert load.returncode == 0, load.stderr
    failures = {row["name"]: row["num_failures"] for row in json.loads(load.stdout)}
    assert failures == {"login": 0, "reading": 0, "burst": 0, "after reconnect": 0}


def rows(page, heading):
    """The cells of the first table with this heading, by the name of their row."""
    table = page[page.index(heading) :].partition("\n\n")[0].splitlines()[2:]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return {name: figures for name, *figures in cells}


def test_the_speed_table_repeats_the_measurements_with_their_marks_and_the_nearest_rivals():
    page = (ROOT / "docs/performance.md").read_text()
    echoing = rows(page, "| Replies a second | 1 connection | 100 connections | 1,000 connections")
    blocking = rows(page, "| Replies a second | Pipelined echo | Blocking")
    measured = {name: [echoing[name][2], blocking[name][1]] for name in echoing}
    shown = rows(README, "| Server | Handler echoes")
    shown["thread-pool"] = shown.pop("**Bucketwheel**, `thread-pool`")
    assert shown == {name: measured[name] for name in shown}

    rivals = [name for name in measured if not name.startswith(("thread-", "native"))]
    for column in 0, 1:
        rates = {name: measured[name][column].partition(" ")[0] or "0" for name in rivals}
        assert max(rivals, key=lambda name: int(rates[name].replace(",", ""))) in shown


def test_the_ingest_table_repeats_the_measurements():
    page, heading = (ROOT / "docs/performance.md").read_text(), "| Records a second | PostgreSQL"
    assert rows(README, heading) == rows(page, heading) != {}
