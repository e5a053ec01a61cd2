"""`bucketwheel plan`: the answer goes to stdout, and the reason why there is none to stderr."""

import json as jsonlib
import os
import signal
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from bucketwheel.clients.admin import AdminClient, AdminError, NoServer
from bucketwheel.clients.admin_files import TOKEN_FILE, read_token
from bucketwheel.clients.flag_types import Count, Rate, Share, Switch, Time
from bucketwheel.loadtest.plan.model import NoAnswer, Prediction, Queue, predict
from bucketwheel.loadtest.plan.observing import Observation, observe
from bucketwheel.loadtest.plan.search import fewest_threads

WATCH_SECONDS, LONGEST_WATCH_SECONDS = 3.0, 86400
NO_ANSWER, BAD_USAGE = 1, 2


def plan(
    *,
    arrival_rate: Rate | None = None,
    service_time: Time | None = None,
    threads: Count | None = None,
    capacity: Count | None = None,
    cpu_share: Share | None = None,
    target_p99: Time | None = None,
    target_drop: Share | None = None,
    from_server: Switch = False,
    watch: Time | None = None,
    data_dir: Path | None = None,
    admin: str | None = None,
    token_file: Path | None = None,
    json: Switch = False,
) -> None:
    """Predict waits and drops with an M/M/c/K queue, or find the fewest threads for a target.

    Parameters
    ----------
    arrival_rate
        Frames or connections a second, from all devices together.
    service_time
        The mean time that one keeps a thread, as in 20ms or 0.02.
    threads
        How many are served at once; by default 1, or the server's limit with --from-server.
    capacity
        The most in the system, counting those in service; unbounded if left out.
    cpu_share
        The part of the service time that holds the GIL, as in 0.1 or 10%; by default none.
    target_p99
        Find the fewest threads with which 99% wait no longer than this for a thread.
    target_drop
        Find the fewest threads that drop at most this share, as in 0.001 or 0.1%.
    from_server
        Measure a running server, for whatever the other flags leave out.
    watch
        How long to measure it; by default 3s.
    data_dir
        Its data folder; by default `BUCKETWHEEL_DATA_DIR`, or ./bucketwheel-data.
    admin
        Its admin port, as in `http://127.0.0.1:7451`.
    token_file
        The token for --admin; by default `BUCKETWHEEL_ADMIN_TOKEN`, or the data folder's.
    json
        Print one JSON object, with times in seconds.
    """
    searching = target_p99 is not None or target_drop is not None
    if searching and threads is not None:
        _fail("A target finds the threads, so give either it or --threads.", BAD_USAGE)
    if not from_server and (arrival_rate is None or service_time is None):
        _fail("Give both --arrival-rate and --service-time, or --from-server.", BAD_USAGE)
    if not from_server and any(flag is not None for flag in (watch, data_dir, admin, token_file)):
        _fail("--watch, --data-dir, --admin and --token-file need --from-server.", BAD_USAGE)

    given = {
        "arrival_rate": arrival_rate,
        "service_time": service_time,
        "threads": 1 if searching else threads,
        "capacity": capacity,
        "cpu_share": cpu_share,
    }
    try:
        values: dict[str, Any] = {}
        if from_server:
            values = asdict(_measure(_client(data_dir, admin, token_file), watch))
        notes = values.pop("notes", [])
        values |= {name: value for name, value in given.items() if value is not None}
        queue = Queue(**values)
        if searching:
            queue = fewest_threads(queue, p99_wait=target_p99, drop=target_drop)
        prediction = predict(queue)
    except ValueError as error:
        _fail(str(error), BAD_USAGE)
    except NoServer as error:
        _fail(f"{error} Start one, or give its --data-dir or --admin URL.", NO_ANSWER)
    except (NoAnswer, AdminError) as error:
        _fail(str(error), NO_ANSWER)

    if target_drop is not None and capacity is None:
        notes.append("Without --capacity nothing is dropped, so --target-drop is always met.")
    if queue.gil_limit and queue.threads >= queue.gil_limit:
        notes.append(queue.gil_advice())
    if json:
        answer = {"model": queue.name, **asdict(queue), **asdict(prediction), "notes": notes}
        print(jsonlib.dumps(answer, indent=2))
        return
    for label, text in _rows(queue, prediction, searched=searching):
        print(f"{label:<18}{text}")
    for note in notes:
        print(f"\n{textwrap.fill(note, 80, break_on_hyphens=False)}")


def _client(data_dir: Path | None, admin: str | None, token_file: Path | None) -> AdminClient:
    folder = data_dir or Path(os.environ.get("BUCKETWHEEL_DATA_DIR") or "bucketwheel-data")
    if admin is None:
        return AdminClient(folder.expanduser())
    token = os.environ.get("BUCKETWHEEL_ADMIN_TOKEN", "").strip()
    if token_file or not token:
        path = (token_file or folder / TOKEN_FILE).expanduser()
        try:
            token = read_token(path)
        except OSError as error:
            raise AdminError(
                f"Cannot read the admin token from {path}: {error.strerror}. "
                "Give the server's --data-dir, a --token-file or BUCKETWHEEL_ADMIN_TOKEN."
            ) from None
    return AdminClient(url=admin, token=token)


def _measure(server: AdminClient, seconds: float | None) -> Observation:
    if seconds is not None and not 0 < seconds <= LONGEST_WATCH_SECONDS:
        raise ValueError(f"--watch must be above 0 and at most a day, not {seconds:g} s")
    try:
        return observe(server, seconds or WATCH_SECONDS)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None


def _rows(queue: Queue, prediction: Prediction, *, searched: bool) -> list[tuple[str, str]]:
    cpu = f", {_percent(queue.cpu_share)} of it with the GIL" if queue.cpu_share else ""
    return [
        ("Model", queue.name),
        ("Arrival rate", f"{queue.arrival_rate:,.6g} a second"),
        ("Service time", _time(queue.service_time) + cpu),
        ("Threads", f"{queue.threads:,}" + (", the fewest that meet the target" * searched)),
        ("Drop probability", _percent(prediction.drop_probability)),
        ("Effective rate", f"{prediction.effective_rate:,.6g} a second"),
        ("Utilisation", _percent(prediction.utilisation)),
        ("Mean in system", f"{prediction.mean_in_system:,.6g}"),
        ("Mean in queue", f"{prediction.mean_in_queue:,.6g}"),
        ("Mean time", _time(prediction.mean_time)),
        ("Mean wait", _time(prediction.mean_wait)),
        ("p99 wait", _time(prediction.p99_wait)),
    ]


def _percent(share: float) -> str:
    return f"{share * 100:.4g}%"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.4g} ms" if seconds < 1 else f"{seconds:,.6g} s"


def _fail(message: str, status: int) -> NoReturn:
    print(f"bucketwheel plan: {message}", file=sys.stderr)
    raise SystemExit(status)
