"""Jobs in the terminal. Partitions are printed as they arrive, with all their text escaped."""

import json
import sys
import time
from collections.abc import Iterable
from itertools import islice

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bucketwheel.clients.admin import AdminClient, AdminError, Json
from bucketwheel.server.cli.figures import print_table
from bucketwheel.server.logs import printable

POLL_SECONDS = 0.1
ROWS_AFTER_WAIT = 20
KEY_WIDTH = 24  # A longer key is shown whole, and shifts only its own row.
UNSUCCESSFUL = ("failed", "interrupted", "expired")


def headline(job: Json) -> str:
    return printable(f"Job {job['id']} ({job['name']}) {job['state']}: {_counts(job)}.")


def preview(dry_run: Json) -> str:
    name, total = printable(dry_run["name"]), dry_run["total"]
    keys = _first_of(dry_run["first_keys"], total)
    return f"Nothing was started. {name} would run for {total:,}: {keys}."


def print_unknown_ids(submitted: Json) -> None:
    if count := submitted["unknown_ids"]:
        print(
            f"The server does not know {count:,} of the ids: "
            f"{_first_of(submitted['first_unknown_ids'], count)}. "
            "A job waits for them until --expires.",
            file=sys.stderr,
        )


def watch(server: AdminClient, job: Json) -> Json:
    """Show progress on stderr, and return the job once nothing of it runs or is about to."""
    console = Console(stderr=True)
    print(headline(job), file=sys.stderr)
    counts = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), counts
    again = f"`bucketwheel job show {job['id']} --wait` watches it again."
    try:
        with Progress(*columns, console=console, transient=console.is_terminal) as bar:
            task = bar.add_task("", total=job["total"])
            while True:
                running = job["counts"]["running"]
                done = job["total"] - job["counts"]["waiting"] - running
                bar.update(task, completed=done, description=_counts(job))
                if job["state"] != "running" and not running:
                    return job
                time.sleep(POLL_SECONDS)
                job = server.job(job["id"])
    except AdminError as error:
        raise AdminError(f"{error} Job {job['id']} is kept: {again}") from None
    except KeyboardInterrupt:
        print(f"The job goes on: {again}", file=sys.stderr)
        raise


def print_outcome(server: AdminClient, job: Json) -> None:
    """A combined result has stdout to itself."""
    print(headline(job), file=sys.stderr)
    if job["error"]:
        print(printable(job["error"]), file=sys.stderr)
    if job["result"] is not None:
        print(_value(job["result"]))
        return
    states: list[str | None] = [state for state in UNSUCCESSFUL if job["counts"][state]]
    rows = (each for state in states or [None] for each in server.partitions(job["id"], state))
    shown = _print_rows(islice(rows, ROWS_AFTER_WAIT))
    if shown < job["total"]:
        print(f"`bucketwheel job show {job['id']}` lists all {job['total']:,}.", file=sys.stderr)


def print_job(job: Json, partitions: Iterable[Json]) -> None:
    print(headline(job))
    lines = {
        "Submitted": _when(job["submitted_at"]),
        "Ended": job["ended_at"] and _when(job["ended_at"]),
        "Parameters": " ".join(f"{name}={value}" for name, value in job["parameters"].items()),
        "Result": _value(job["result"]),
        "Error": job["error"],
    }
    for label, text in lines.items():
        if text:
            print(f"{label:<12}{printable(text)}")
    print()
    _print_rows(partitions)


def print_json(job: Json, partitions: Iterable[Json]) -> None:
    print(f'{json.dumps(job)[:-1]}, "partitions": [', end="")
    for number, partition in enumerate(partitions):
        print(", " * bool(number) + json.dumps(partition), end="")
    print("]}")


def print_list(jobs: list[Json]) -> None:
    rows = (
        (str(job["id"]), job["name"], job["state"], _when(job["submitted_at"]), _counts(job))
        for job in jobs
    )
    print_table(("ID", "NAME", "STATE", "SUBMITTED", "PARTITIONS"), rows, ())


def _print_rows(partitions: Iterable[Json]) -> int:
    count = 0
    for each in partitions:
        key = _padded(printable(str(each["key"])), KEY_WIDTH)
        detail = printable(each["error"]) if each["error"] else _value(each["result"])
        print(f"{key}  {each['state']:<11}  {detail}".rstrip())
        count += 1
    return count


def _first_of(keys: list[str | int], total: int) -> str:
    more = f" and {total - len(keys):,} more" if total > len(keys) else ""
    return ", ".join(f"{key!r:.80}" for key in keys) + more


def _counts(job: Json) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in job["counts"].items() if count)


def _value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return printable(value)
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
