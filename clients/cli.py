"""`bucketwheel simulate`: progress and errors go to stderr, and the summary to stdout."""

import gc
import math
import signal
import ssl
import sys
from pathlib import Path
from typing import NoReturn

import trio
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.clients.errors import ClientError
from bucketwheel.clients.flag_types import Count, Switch, Time
from bucketwheel.clients.fleet import Fleet
from bucketwheel.clients.options import Options
from bucketwheel.clients.protocols import ProtocolName, device_class
from bucketwheel.clients.tally import Tally
from bucketwheel.clients.tokens import read_secret

YOUNG_OBJECTS = 100_000  # Every waiting device holds some, which the default would scan and rescan.
REDRAW_SECONDS = 0.2
FAILED, BAD_USAGE = 1, 2


def simulate(
    *,
    protocol: ProtocolName | None = None,
    udp: Switch = False,
    host: str = "127.0.0.1",
    port: Count = 7450,
    devices: Count = 100,
    rate: float = 1.0,
    seconds: Time = 10.0,
    timeout: Time = 10.0,
    prefix: str = "sim",
    seed: Count | None = None,
    tls: Switch = False,
    tls_ca: Path | None = None,
    device_secret_file: Path | None = None,
) -> None:
    """Run a fleet of simulated devices against a server, and check every reply.

    Each device also answers commands. Exits with 1 if a reply is wrong or missing.

    Parameters
    ----------
    protocol
        Speak this built-in protocol. Without it, the collector's.
    udp
        Use UDP, if the protocol has it.
    host
        The server's name or address.
    port
        The server's port.
    devices
        How many devices, each with its own connection.
    rate
        Readings a second from each device, on average, at random (Poisson) times.
    seconds
        How long to send, once every device has logged in.
    timeout
        How long until a reply counts as missing.
    prefix
        Devices are named PREFIX-1, PREFIX-2 and so on, and a tracker's digits follow from it.
        Fleets that run at once need their own.
    seed
        Repeats the same readings at the same times.
    tls
        Use TLS, and trust the system's certificate authorities.
    tls_ca
        Use TLS, and trust the authorities in this PEM file.
    device_secret_file
        The collector's secret, from which each device makes its token.
    """
    for flag, value in ("devices", devices), ("rate", rate), ("seconds", seconds):
        if not 0 < value < math.inf:
            _fail(f"--{flag} must be a number above 0, not {value}", BAD_USAGE)
    if not prefix or not prefix.isprintable() or " " in prefix:
        _fail(f"--prefix must be one word, not {prefix!r}", BAD_USAGE)
    if udp and not protocol:
        _fail("--udp needs a --protocol: the collector has only TCP", BAD_USAGE)
    if udp and (tls or tls_ca):
        _fail("--udp cannot be used with TLS", BAD_USAGE)
    if protocol and device_secret_file:
        _fail(f"--device-secret-file is for the collector: {protocol} has no tokens", BAD_USAGE)
    try:
        Options(host, port, timeout=timeout)
    except ValueError as error:
        _fail(f"--{error}", BAD_USAGE)
    try:
        if protocol:
            device_class(protocol, udp=udp)
        secret = read_secret(device_secret_file) if device_secret_file else None
        context = ssl.create_default_context(cafile=tls_ca) if tls or tls_ca else None
    except OSError as error:
        _fail(f"--tls-ca must be a readable PEM file of certificates: {error.strerror}", BAD_USAGE)
    except ValueError as error:
        _fail(str(error), BAD_USAGE)
    _allow_descriptors(devices)

    fleet = Fleet(
        host=host,
        port=port,
        devices=devices,
        rate=rate,
        seconds=seconds,
        timeout=timeout,
        prefix=prefix,
        seed=seed,
        tls=context,
        secret=secret,
        protocol=protocol,
        udp=udp,
    )
    tally = Tally()
    thresholds = gc.get_threshold()
    gc.set_threshold(YOUNG_OBJECTS)
    try:
        stopped_by = trio.run(_run, fleet, tally)
    except ClientError as error:
        if tally.logged_in:
            _fail(f"only {tally.logged_in:,} of {devices:,} devices logged in: {error}", FAILED)
        served = protocol or "the collector"
        _fail(f"{error}. Is `bucketwheel serve` running {served} there?", FAILED)
    finally:
        gc.set_threshold(*thresholds)
    print(_summary(fleet, tally, stopped_early=stopped_by is not None))
    if tally.first_problem:
        counts = f"{tally.wrong:,} wrong and {tally.missing:,} missing"
        _fail(f"{counts}; the first was {tally.first_problem}", FAILED)
    if stopped_by:
        raise SystemExit(128 + stopped_by)


def _allow_descriptors(devices: int) -> None:
    try:
        allow_connections(devices)
    except ValueError as error:
        _fail(f"--devices is too high: {error}", BAD_USAGE)


async def _run(fleet: Fleet, tally: Tally) -> int | None:
    """Run the fleet beside its progress display. Return the signal that stopped it, if one did."""
    stopped_by: int | None = None

    async def stop_on_signal() -> None:
        nonlocal stopped_by
        stopped_by = await anext(signals)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_on_signal)
                nursery.start_soon(_show_progress, fleet, tally)
                await fleet.run(tally)
                nursery.cancel_scope.cancel()
        except* ClientError as errors:
            raise errors.exceptions[0] from None
    return stopped_by


async def _show_progress(fleet: Fleet, tally: Tally) -> None:
    console = Console(stderr=True)
    if not console.is_terminal:
        return
    columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[counts]}")
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        bar = progress.add_task("Logging in", total=fleet.devices, counts="")
        while tally.started is None:
            counts = f"{tally.logged_in:,} of {fleet.devices:,}"
            progress.update(bar, completed=tally.logged_in, counts=counts, refresh=True)
            await trio.sleep(REDRAW_SECONDS)
        progress.update(bar, total=fleet.seconds)
        while True:
            elapsed = trio.current_time() - tally.started
            progress.update(
                bar,
                description="Sending" if elapsed < fleet.seconds else "Awaiting replies",
                completed=elapsed,
                counts=f"{elapsed:.0f}/{fleet.seconds:g} s  {_counts(fleet, tally)}",
                refresh=True,
            )
            await trio.sleep(REDRAW_SECONDS)


def _summary(fleet: Fleet, tally: Tally, *, stopped_early: bool) -> str:
    lines = [
        f"Devices  {tally.logged_in:,} for {tally.seconds:.1f} s"
        + (" (stopped early)" if stopped_early else ""),
    ]
    first = fleet.device(1)
    if fleet.protocol and not first.is_named_by_address:
        lines.append(f"Ids      {first.id} to {fleet.device(fleet.devices).id}")
    lines.append(f"{'Replies ' if first.is_answered else 'Messages'} {_counts(fleet, tally)}")
    if tally.ok:
        rate, asked = tally.ok / tally.seconds, fleet.devices * fleet.rate
        lines.append(f"Rate     {rate:,.1f} {_success(fleet)} a second, of {asked:,.1f} asked for")
    if tally.ok and first.is_answered:
        p50, p99, longest = (tally.latency(quantile) * 1000 for quantile in (0.5, 0.99, 1))
        lines.append(f"Latency  p50 {p50:,.1f} ms, p99 {p99:,.1f} ms, max {longest:,.1f} ms")
    if tally.commands:
        lines.append(f"Commands {tally.commands:,} answered")
    if tally.fell_behind:
        lines.append("Some readings were never sent: the server or this simulator fell behind.")
    return "\n".join(lines)


def _counts(fleet: Fleet, tally: Tally) -> str:
    return f"{tally.ok:,} {_success(fleet)}, {tally.wrong:,} wrong, {tally.missing:,} missing"


def _success(fleet: Fleet) -> str:
    return "OK" if fleet.device(1).is_answered else "sent"


def _fail(message: str, status: int) -> NoReturn:
    print(f"bucketwheel simulate: {message}", file=sys.stderr)
    raise SystemExit(status)
