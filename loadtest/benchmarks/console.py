"""What the console costs: python -m bucketwheel.loadtest.benchmarks.console

10,000 devices are connected to the collector. First each screen is opened in Chromium with an empty
cache, and timed until it shows the server's data, while each device reports every 10 s. Then the
devices report as fast as they are answered, in rounds that take turns with no console and with each
screen open. With no console, its process is frozen and the browser has no page. On a small machine
those two take CPU from the server, so the server's CPU time for a reply is also compared.

It needs the extras `console` and `browser`, and chromium on the PATH.
"""

import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
from playwright.sync_api import Browser

from bucketwheel.clients import BlockingClient, Login
from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.loadtest.benchmarks.browser import chromium
from bucketwheel.loadtest.benchmarks.rounds import cpu_seconds
from bucketwheel.loadtest.launch import (
    BUCKETWHEEL,
    Launched,
    clean_environment,
    launch_server,
    running,
    wait_for,
)
from bucketwheel.loadtest.load import Load, new_generator
from bucketwheel.server.known.records import DeviceRecord
from bucketwheel.server.known.store import DATABASE_FILE, DeviceStore

PATIENCE_SECONDS = 60
REPORT_SECONDS = 10
STEP_SECONDS = 0.1
SETTLE_SECONDS = 2  # For the browser to finish loading a page.
# Each screen's address, and something that is on it once the server's data is.
SCREENS = {
    "Overview": ("/", ".chart canvas"),
    "Scheduler": ("/scheduler", ".lanes svg"),
    "Devices": ("/devices", "td a"),
    "A device": ("/device?id=meter-1", "td:has-text('t=21')"),
    "Jobs": ("/jobs", "text=Review and submit"),
    "Failed frames": ("/failed", "text=No frame has failed"),
}
TAPPED = "A device, tapped"
COSTLY = ("Overview", "Scheduler", "Devices", "A device", TAPPED)


def fill(folder: Path, count: int) -> None:
    """Devices that are known, and offline."""
    now = time.time()
    records = [
        DeviceRecord(f"old-{n}", "collector", None, "127.0.0.1:1", now - 2 * n, now - n)
        for n in range(count)
    ]
    with closing(
        DeviceStore(folder / DATABASE_FILE, is_shared=False, needs_seeding=False)
    ) as store:
        store.write(records)


@contextmanager
def console_of(folder: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    log = folder / "console.log"
    command = [*BUCKETWHEEL, "console", f"--data-dir={folder}"]
    with running(command, log, clean_environment()) as process:
        wait_for(lambda: "token=" in log.read_text(), process, log, PATIENCE_SECONDS, "the console")
        yield process, re.findall(r"http://\S+", log.read_text())[0]


def report(port: int, devices: int, rate: float | None, has_joined: Event, is_done: Event) -> None:
    login, frames = b"HELLO meter-{device}", [b"t=21.5 v=230"]
    load = Load(devices=devices, login=login, frames=frames, expect=b"OK", rate=rate)
    with closing(new_generator(port, load)) as generator:
        generator.join(PATIENCE_SECONDS)
        has_joined.set()
        generator.start()
        while not is_done.is_set():
            generator.run(STEP_SECONDS)
        generator.finish(PATIENCE_SECONDS)
        if errors := generator.errors():
            sys.exit(f"The load had errors: {errors}")


@contextmanager
def reporting(server: Launched, devices: int, rate: float | None) -> Iterator[None]:
    """In a process of its own, so that the load and the browser's driver share no GIL."""
    context = get_context("spawn")
    has_joined, is_done = context.Event(), context.Event()
    process = context.Process(target=report, args=(server.port, devices, rate, has_joined, is_done))
    process.start()
    try:
        server.wait_for(lambda: has_joined.is_set() or not process.is_alive(), 2 * PATIENCE_SECONDS)
        yield
    finally:
        is_done.set()
        process.join()
    if process.exitcode:
        sys.exit("The load failed, so those figures do not count.")


@contextmanager
def opened(browser: Browser, address: str, name: str) -> Iterator[float]:
    """It gives the seconds that the screen took."""
    path, sign = SCREENS["A device" if name == TAPPED else name]
    origin, _, token = address.partition("/?")
    with closing(browser.new_context()) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        started = time.monotonic()
        page.goto(f"{origin}{path}{'&' if '?' in path else '?'}{token}", wait_until="commit")
        page.locator(sign).first.wait_for()
        seconds = time.monotonic() - started
        if name == TAPPED:
            page.get_by_role("switch", name="Watch its bytes").click()
        yield seconds


def measure(server: Launched, admin: AdminClient, seconds: float) -> tuple[float, float]:
    """Frames a second, and the server's CPU seconds for each."""
    before, cpu = admin.status(), cpu_seconds(server)
    time.sleep(seconds)
    after, cpu = admin.status(), cpu_seconds(server) - cpu
    frames = after["frames"] - before["frames"]
    return frames / (after["uptime_seconds"] - before["uptime_seconds"]), cpu / frames


def main(*, devices: int = 10_000, known: int = 0, rounds: int = 3, seconds: float = 10) -> None:
    """Time each screen, and compare the server's rate with it open and with no console.

    Parameters
    ----------
    devices
        How many are connected.
    known
        How many more are known, and offline.
    rounds
        Of the rates. With 0, the screens are only timed.
    seconds
        How long each screen is measured in a round.
    """
    allow_connections(devices + 1000)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="bucketwheel-")))
        fill(folder, known)
        server = stack.enter_context(launch_server(folder=str(folder)))
        console, address = stack.enter_context(console_of(folder))
        browser, admin = stack.enter_context(chromium()), AdminClient(folder)

        with BlockingClient("127.0.0.1", server.port, login=Login.hello("meter-1")) as client:
            client.pipeline([b"t=21.5 v=230"] * 1000)  # So that its screen has a full chart.

        print(f"Seconds to open, with {devices:,} devices connected and {known:,} more known:")
        with reporting(server, devices, devices / REPORT_SECONDS):
            for name in SCREENS:
                times = []
                for _ in range(3):
                    with opened(browser, address, name) as took:
                        times.append(took)
                print(f"  {name:18}{statistics.median(times):.2f}, at worst {max(times):.2f}")
        if not rounds:
            return

        ratios: dict[str, list[tuple[float, float]]] = {name: [] for name in COSTLY}

        def without_console() -> tuple[float, float]:
            time.sleep(4)  # The console ends a closed page's work after 3 s.
            console.send_signal(signal.SIGSTOP)
            try:
                return measure(server, admin, seconds)
            finally:
                console.send_signal(signal.SIGCONT)

        with reporting(server, devices, None):
            alone = [without_console()]
            for name in COSTLY * rounds:
                with opened(browser, address, name):
                    time.sleep(SETTLE_SECONDS)
                    rate, cpu = measure(server, admin, seconds)
                alone.append(without_console())
                usual_rate, usual_cpu = map(statistics.fmean, zip(*alone[-2:], strict=True))
                ratios[name].append((rate / usual_rate, cpu / usual_cpu))
        rates = [rate for rate, _ in alone]
        print(f"No console: {_spread(rates, ',.0f')} frames a second. Over that, as medians:")
        for name, pairs in ratios.items():
            of_rates, of_cpu = ([each[column] for each in pairs] for column in (0, 1))
            print(f"  {name:18}rate {_spread(of_rates)}, CPU for a reply {_spread(of_cpu)}")


def _spread(values: list[float], form: str = ".3f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


if __name__ == "__main__":
    cyclopts.run(main)
