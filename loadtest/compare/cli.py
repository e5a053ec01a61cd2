"""`bucketwheel compare`: questions, progress and errors go to stderr, and the report to stdout.

Whatever can be checked is checked before the question, and the app is imported only after it.
"""

import math
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import Parameter
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from bucketwheel.clients.cli import BAD_USAGE, FAILED
from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.clients.errors import quote
from bucketwheel.clients.flag_types import Count, Switch, Time
from bucketwheel.clients.protocols import DEVICES, ProtocolName
from bucketwheel.clients.text import counted, printable
from bucketwheel.loadtest.compare.drivers import Driver, Locust, Native, OneWay
from bucketwheel.loadtest.compare.frames import after_login, fitted, parse, read
from bucketwheel.loadtest.compare.recommendation import judge
from bucketwheel.loadtest.compare.report import Report
from bucketwheel.loadtest.compare.results import CannotCompare
from bucketwheel.loadtest.compare.rounds import Announce, hold, preflighted
from bucketwheel.loadtest.compare.stage import BuiltIn
from bucketwheel.loadtest.launch import LaunchError
from bucketwheel.loadtest.load import DEVICE, Load, for_device
from bucketwheel.server.app import App
from bucketwheel.server.errors import StartupError
from bucketwheel.server.extras import MissingExtra, require
from bucketwheel.server.process.loading import load_app

COLLECTOR_LOGIN, COLLECTOR_FRAME = b"HELLO device-{device}", b"temperature=21.5"
WARMUP_SHARE = 0.15

File = Annotated[Path | None, Parameter(metavar="FILE")]
Text = Annotated[str | None, Parameter(metavar="TEXT", allow_leading_hyphen=True)]


def compare(
    app: str | None = None,
    /,
    *,
    protocol: ProtocolName | None = None,
    send: Text = None,
    frames: File = None,
    login: Text = None,
    expect: Text = None,
    hex: Switch = False,
    locustfile: File = None,
    devices: Count = 100,
    seconds: Time = 1.5,
    rounds: Count = 3,
    threads: Count | None = None,
    timeout: Time = 10.0,
    json: File = None,
    html: File = None,
    yes: Switch = False,
) -> None:
    """Run an app under each paradigm with the same load, and recommend the flags to use.

    Parameters
    ----------
    app
        `MODULE:APP` or `FILE.py[:APP]`, whose handlers really run. Without it, the collector.
    protocol
        Simulate this built-in protocol's devices. Without APP, run its built-in app.
    send
        The frame that each device sends, again and again. `{device}` becomes its number.
    frames
        A file of frames, one to a line, that each device goes round.
    login
        Each device's first frame, if the app has a login. Default: `HELLO device-{device}`.
    expect
        The only right reply. Without it, any is right that does not start with ERR.
    hex
        The frames, the login and the expected reply are written in hex.
    locustfile
        Take the load from this file, under locust.
    devices
        How many devices, each with its own connection.
    seconds
        How long to measure each paradigm in each round.
    rounds
        How often each paradigm is measured. Their spread shows the noise.
    threads
        Give every paradigm this limit. Without it, one that reaches its own is tried with more.
    timeout
        How long until a reply counts as missing.
    json
        Write every figure to this file.
    html
        Write a page with charts to this file. Needs matplotlib.
    yes
        Do not ask before running the app's handlers.
    """
    try:
        _check_numbers(
            devices=devices, seconds=seconds, rounds=rounds, threads=threads, timeout=timeout
        )
        allow_connections(devices)
        _check_sources(locustfile, protocol, send=send, frames=frames, login=login, expect=expect)
        _check_outputs(json, html, inputs=[frames, locustfile, Path(app) if app else None])
        templates = read(frames, is_hex=hex) if frames else [COLLECTOR_FRAME]
        sent, first, reply = (
            None if text is None else parse(text, flag, is_hex=hex)
            for flag, text in [("--send", send), ("--login", login), ("--expect", expect)]
        )
        load = Load(
            devices=devices,
            seconds=seconds,
            warmup=WARMUP_SHARE * min(seconds, 10),
            timeout=timeout,
            frames=templates if sent is None else [sent],
            login=first,
            expect=reply,
        )
    except (CannotCompare, MissingExtra, ValueError) as error:
        _fail(str(error), BAD_USAGE)

    with _ending_cleanly():
        if app is not None:
            _confirm(app, yes)
        driver: Driver
        if locustfile:
            driver, described = Locust(locustfile, devices, seconds), f"the users of {locustfile}"
        elif protocol:
            kind = DEVICES[protocol]
            driver = (Native if kind.is_answered else OneWay)(load.speaking(kind))
            described = f"each speaks {protocol}"
        else:
            driver = Native(preflighted(app, _fitted_to(app, load)))
            what = f"the frames of {frames}" if frames else quote(load.frames[0])
            described = f"each sends {what} and waits for each reply"
        name = app or protocol or "the collector"
        _say(f"Comparing {name} with {counted(devices, 'device')}: {described}.")
        with _progress() as announce:
            contenders = hold(
                BuiltIn(protocol) if protocol and not app else app,
                driver,
                rounds=rounds,
                threads=threads,
                curves=bool(json or html),
                announce=announce,
            )
        report = Report(
            app=name,
            load=described,
            devices=devices,
            seconds=seconds,
            rounds=rounds,
            machine=f"Python {platform.python_version()} on {platform.system()} "
            f"{platform.machine()}, {counted(os.cpu_count() or 1, 'core')}",
            contenders=contenders,
            recommendation=judge(contenders),
        )
        report.show()
        if json:
            _write(json, report.to_json() + "\n")
        if html:
            from bucketwheel.loadtest.compare.page import render  # Only this needs matplotlib.

            _write(html, render(report))
    if report.recommendation.flags is None:
        sys.exit(FAILED)


def _check_numbers(**numbers: float | None) -> None:
    for flag, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise CannotCompare(f"--{flag} must be a number above 0, not {value}.")


def _check_sources(locustfile: Path | None, protocol: str | None, **others: object) -> None:
    given = [f"--{flag}" for flag, value in others.items() if value is not None]
    if {"--send", "--frames"} <= set(given):
        raise CannotCompare("Give either --send or --frames.")
    if protocol and given:
        raise CannotCompare(f"--protocol decides what is sent, so leave out {given[0]}.")
    if locustfile is None:
        return
    if given:
        raise CannotCompare(f"A locustfile decides what is sent, so leave out {given[0]}.")
    if not locustfile.is_file():
        raise CannotCompare(f"There is no file {locustfile}. Check --locustfile.")
    require("locust", "--locustfile")


def _check_outputs(json: Path | None, html: Path | None, inputs: list[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, [json, html]):
        if path.resolve() in taken:
            raise CannotCompare(f"{path} is named twice, and would be overwritten.")
        taken.add(path.resolve())
        if not path.parent.is_dir():
            raise CannotCompare(f"Cannot write {path}: there is no folder {path.parent}.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise CannotCompare(f"Cannot write {path}: name a file that you can write to.")
    if html:
        require("matplotlib", "--html")


def _confirm(app: str, yes: bool) -> None:
    _say(
        f"The handlers of {app} will really run, many thousands of times, with whatever they "
        "write to files, databases or other services. Only the data folder is a scratch one."
    )
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        _fail("There is no terminal to ask on, so nothing was run. Add --yes to go on.", BAD_USAGE)
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        _fail("Nothing was run.", FAILED)


def _fitted_to(target: str | None, load: Load) -> Load:
    app = App() if target is None else _import(target)
    login, login_framing = load.login, app.login_framing or app.framing
    numbers = 0, load.devices - 1  # The shortest and the longest.
    framers = dict.fromkeys(numbers, app.framing)
    if target is None or app.hooks.login:
        login = COLLECTOR_LOGIN if login is None else login
        login = fitted(login, dict.fromkeys(numbers, login_framing))
        if app.login_framing is None:  # The framer that cut the login goes on, with its state.
            framers = {each: after_login(app.framing, for_device(login, each)) for each in numbers}
    elif login is not None:
        raise CannotCompare(f"{target} has no @app.login hook, so leave out --login.")
    if login is not None and load.devices > 1 and not DEVICE.search(login):
        _say("Every device has the same login. If they then replace each other, add {device}.")
    frames = [fitted(frame, framers) for frame in load.frames]
    return replace(
        load, frames=frames, framing=framers[0], login=login, login_framing=login_framing
    )


def _import(target: str) -> App:
    sys.path.insert(0, os.getcwd())
    with redirect_stdout(sys.stderr):
        return load_app(target)


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """Signals become exceptions, so that the server and its folder go on the way out."""

    def stop(number: int, _: object) -> NoReturn:
        sys.exit(128 + number)

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, stop)
    try:
        yield
    except (CannotCompare, LaunchError, StartupError) as error:
        _fail(str(error), FAILED)
    except KeyboardInterrupt:
        _fail("Stopped before the end.", 128 + signal.SIGINT)


@contextmanager
def _progress() -> Iterator[Announce]:
    console = Console(stderr=True, markup=False, highlight=False)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    # Seldom redrawn, since it shares a process with the load generator.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("")

        def announce(text: str, done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)
            console.print(text, soft_wrap=True)

        yield announce


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CannotCompare(f"Cannot write {path}: {error.strerror}.") from None
    _say(f"Wrote {path}")


def _say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def _fail(text: str, status: int) -> NoReturn:
    _say(f"bucketwheel: {text}")
    sys.exit(status)
