"""bucketwheel job: submit jobs to a running server, watch them and steer them.

Partitions are printed as they arrive, with all their text escaped.
"""

import json as jsonlib
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from bucketwheel.clients.admin import AdminClient, AdminError, Json
from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.text import local_time, printable
from bucketwheel.server.cli.figures import print_table
from bucketwheel.server.cli.remote import NEARBY, Target, assignments, reaching

SUBMISSION = "submit command text=REBOOT --devices 'meter-*' --wait"
FORM = "Give KEY=VALUE, and quote a glob or a value that has spaces."
POLL_SECONDS = 0.1
ROWS_AFTER_WAIT = 20
KEY_WIDTH = 24  # A longer key is shown whole, and shifts only its own row.


def _example(arguments: str) -> str:
    return f"Example: `bucketwheel job {arguments}`"


job = App(
    name="job",
    help="Submit jobs to a running server, watch them and steer them.",
    help_epilogue=_example(SUBMISSION),
)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Output:
    wait: Switch = False
    """Show progress until the job ends. The exit status is 0 only if all of it succeeded."""

    json: Switch = False
    """Print the job as JSON, and nothing else on stdout."""


PLAIN = Output()


@job.command(sort_key=1)
def submit(
    name: str,
    /,
    *parameters: Annotated[str, Parameter(metavar="KEY=VALUE")],
    devices: Annotated[str | None, Parameter(metavar="GLOB")] = None,
    group: Annotated[str | None, Parameter(metavar="NAME")] = None,
    ids: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    concurrency: Annotated[str | None, Parameter(metavar="N")] = None,
    rate: Annotated[str | None, Parameter(metavar="N")] = None,
    retries: Annotated[str | None, Parameter(metavar="N")] = None,
    abort_after: Annotated[str | None, Parameter(metavar="N|N%")] = None,
    expires: Annotated[str | None, Parameter(metavar="TIME")] = None,
    now: Switch = False,
    idempotency_key: Annotated[str | None, Parameter(metavar="KEY")] = None,
    dry_run: Switch = False,
    output: Output = PLAIN,
    target: Target = NEARBY,
) -> None:
    """Start a job.

    Parameters
    ----------
    name
        One of the app's `@app.job` functions.
    parameters
        `KEY=VALUE` for each of its parameters.
    devices
        The known devices whose ids match, as in `'meter-*'`.
    group
        The known devices in this group.
    ids
        The devices in this file, one id to a line and no header, known or not.
    concurrency
        Most partitions that run at once; by default the server's job threads, or 64 for a template
        with its own partitions.
    rate
        Most partitions that start in a second.
    retries
        Further tries after a failure. A command is sent again only by an idempotent template.
    abort_after
        Cancel the rest once this many have failed, or this share of all, as in `5%`.
    expires
        How long to wait for an offline device or a server that is down; by default `10m`.
    now
        Skip each device's queue: go ahead of the jobs that wait, and beside one that runs.
    idempotency_key
        If a job was submitted with this key before, show that one and start no other.
    dry_run
        Check everything and show what would run, but start nothing.
    """
    with reaching(target) as server:
        submit_job = partial(server.submit_job, name, assignments(parameters, FORM))

        def first_unknown(some: list[str]) -> str | None:
            return next(iter(submit_job(ids=some, dry_run=True)["first_unknown_ids"]), None)

        submitted = submit_job(
            devices=devices,
            group=group,
            ids=None if ids is None else read_ids(ids, first_unknown),
            concurrency=concurrency,
            rate=rate,
            retries=retries,
            abort_after=abort_after,
            expires=expires,
            now=now,
            idempotency_key=idempotency_key,
            dry_run=dry_run,
        )
        print_unknown_ids(submitted)
        if dry_run:
            print(jsonlib.dumps(submitted) if output.json else preview(submitted))
        else:
            del submitted["unknown_ids"], submitted["first_unknown_ids"]
            if submitted["awaited"] and submitted["expires_at"]:
                when = local_time(submitted["expires_at"])
                print(f"Devices that are still offline at {when} will expire.", file=sys.stderr)
            _report(server, submitted, output)


@job.command(name="list", sort_key=2, help_epilogue=_example("list --json"))
def list_jobs(*, json: Switch = False, target: Target = NEARBY) -> None:
    """List the jobs, oldest first.

    Parameters
    ----------
    json
        Print a JSON array.
    """
    with reaching(target) as server:
        jobs = server.jobs()
        if json:
            print(jsonlib.dumps(jobs))
        elif jobs:
            print_list(jobs)
        else:
            print("The server has no jobs.", file=sys.stderr)


@job.command(sort_key=3, help_epilogue=_example("show 7"))
def show(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
    """Show a job and each of its partitions."""
    with reaching(target) as server:
        if output.wait or output.json:
            _report(server, server.job(id), output)
        else:
            print_job(server.job(id), server.partitions(id))


def _add_steering(action: str, place: int, help: str, example: str = "7") -> None:
    def steer(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
        with reaching(target) as server:
            _report(server, getattr(server, f"{action}_job")(id), output)

    epilogue = _example(f"{action} {example}")
    job.command(steer, name=action, sort_key=place, help=help, help_epilogue=epilogue)


_add_steering("stop", 4, "Start nothing more of a job, until it is resumed.")
_add_steering("resume", 5, "Let a stopped job go on.", "7 --wait")
_add_steering("cancel", 6, "Start nothing more of a job, ever.")
_add_steering("restart", 7, "Run again the partitions that did not succeed.", "7 --wait")


def _report(server: AdminClient, job: Json, output: Output) -> None:
    if output.wait:
        job = watch(server, job)
    if output.json:
        print_json(job, server.partitions(job["id"]))
    elif output.wait:
        print_outcome(server, job)
    else:
        print(headline(job))
    if output.wait and job["state"] != "succeeded":
        sys.exit(1)


QUOTED = re.compile(r'"((?:[^"]|"")*)"')  # A row of one cell, as CSV writes it.
SEPARATOR = re.compile(r"[,;|\t]")
HEADER = re.compile(
    r"(?:(?:device|meter)[ _-]?)?(?:id|name|imei|serial(?:[ _-]?number)?)s?|devices?", re.IGNORECASE
)


def read_ids(path: Path, first_unknown: Callable[[list[str]], str | None]) -> list[str]:
    """Read the file that --ids names. One that is no list of ids raises AdminError.

    The server accepts ids that it does not know, so a spreadsheet's rows would pass for devices.
    A line that looks like a CSV's row or header is therefore refused, unless it is a known id.
    """
    ids: list[str] = []
    doubts: dict[str, str] = {}  # By id: what is wrong if the server does not know it.
    for number, line in enumerate(_lines(path), 1):
        quoted = QUOTED.fullmatch(line)
        if not (id := quoted[1].replace('""', '"').strip() if quoted else line):
            continue
        where = f"Line {number} of {path}"
        if not id.replace("\t", "").isprintable():
            raise AdminError(
                f"{where} is not one id: {id!r:.80}. Save it as UTF-8 text, with one id to a line."
            )
        if not quoted and (separator := SEPARATOR.search(id)):
            doubts.setdefault(
                id,
                f"{where} looks like CSV, with columns split by {separator[0]!r}: {id!r:.80}. "
                "Keep only the column of ids, with no header. If that is one id, put it in "
                "double quotes.",
            )
        elif not ids and HEADER.fullmatch(id):
            doubts[id] = (
                f"{where} looks like a CSV's header: {id!r}. Remove it. If it is an id, move it "
                "below another."
            )
        ids.append(id)
    if doubts and (unknown := first_unknown(list(doubts))):
        raise AdminError(doubts[unknown])
    return ids


def _lines(path: Path) -> list[str]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise AdminError(f"Cannot read the ids in {path}: {error.strerror}.") from None
    except UnicodeError:
        raise AdminError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [line.strip() for line in text.split("\n")]


UNSUCCESSFUL = ("failed", "interrupted", "expired")


def headline(job: Json) -> str:
    text = printable(f"Job {job['id']} ({job['name']}) {job['state']}: {_counts(job)}.")
    if count := job["awaited"]:
        text += f" {count:,} {'device is' if count == 1 else 'devices are'} still awaited."
    return text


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
        "Submitted": local_time(job["submitted_at"]),
        "Ended": job["ended_at"] and local_time(job["ended_at"]),
        "Expires": job["awaited"] and job["expires_at"] and local_time(job["expires_at"]),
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
    print(f'{jsonlib.dumps(job)[:-1]}, "partitions": [', end="")
    for number, partition in enumerate(partitions):
        print(", " * bool(number) + jsonlib.dumps(partition), end="")
    print("]}")


def print_list(jobs: list[Json]) -> None:
    rows = (
        (str(job["id"]), job["name"], job["state"], local_time(job["submitted_at"]), _counts(job))
        for job in jobs
    )
    print_table(("ID", "NAME", "STATE", "SUBMITTED", "PARTITIONS"), rows, ())


def _print_rows(partitions: Iterable[Json]) -> int:
    count = 0
    for each in partitions:
        key = _padded(printable(str(each["key"])), KEY_WIDTH)
        detail = printable(each["error"]) if each["error"] else _value(each["result"])
        if "behind" in each:
            detail = f"behind job {each['behind']}"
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
    text = jsonlib.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else jsonlib.dumps(value)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
