"""bucketwheel job: submit jobs to a running server, watch them and steer them."""

import json as jsonlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from bucketwheel.clients.admin import AdminClient, AdminError, Json
from bucketwheel.clients.flag_types import Switch
from bucketwheel.server.cli import job_views
from bucketwheel.server.cli.remote import NEARBY, Target, reaching

SUBMISSION = "submit command text=REBOOT --devices 'meter-*' --wait"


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
    dry_run
        Check everything and show what would run, but start nothing.
    """
    with reaching(target) as server:
        submit_job = partial(server.submit_job, name, _parse(parameters))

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
            dry_run=dry_run,
        )
        job_views.print_unknown_ids(submitted)
        if dry_run:
            print(jsonlib.dumps(submitted) if output.json else job_views.preview(submitted))
        else:
            del submitted["unknown_ids"], submitted["first_unknown_ids"]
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
            job_views.print_list(jobs)
        else:
            print("The server has no jobs.", file=sys.stderr)


@job.command(sort_key=3, help_epilogue=_example("show 7"))
def show(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
    """Show a job and each of its partitions."""
    with reaching(target) as server:
        if output.wait or output.json:
            _report(server, server.job(id), output)
        else:
            job_views.print_job(server.job(id), server.partitions(id))


@job.command(sort_key=4, help_epilogue=_example("stop 7"))
def stop(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
    """Start nothing more of a job, until it is resumed."""
    with reaching(target) as server:
        _report(server, server.stop_job(id), output)


@job.command(sort_key=5, help_epilogue=_example("resume 7 --wait"))
def resume(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
    """Let a stopped job go on."""
    with reaching(target) as server:
        _report(server, server.resume_job(id), output)


@job.command(sort_key=6, help_epilogue=_example("cancel 7"))
def cancel(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
    """Start nothing more of a job, ever."""
    with reaching(target) as server:
        _report(server, server.cancel_job(id), output)


@job.command(sort_key=7, help_epilogue=_example("restart 7 --wait"))
def restart(id: int, /, *, output: Output = PLAIN, target: Target = NEARBY) -> None:
    """Run again the partitions that did not succeed."""
    with reaching(target) as server:
        _report(server, server.restart_job(id), output)


def _report(server: AdminClient, job: Json, output: Output) -> None:
    if output.wait:
        job = job_views.watch(server, job)
    if output.json:
        job_views.print_json(job, server.partitions(job["id"]))
    elif output.wait:
        job_views.print_outcome(server, job)
    else:
        print(job_views.headline(job))
    if output.wait and job["state"] != "succeeded":
        sys.exit(1)


def _parse(parameters: tuple[str, ...]) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for parameter in parameters:
        typed, equals, value = parameter.partition("=")
        name = typed.strip().replace("-", "_")
        if not (name and equals):
            raise AdminError(
                f"Cannot read {parameter!r}. Give KEY=VALUE, and quote a glob or a value "
                "that has spaces."
            )
        if name in parsed:
            raise AdminError(f"{name} is given twice. Remove one of them.")
        parsed[name] = value
    return parsed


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
