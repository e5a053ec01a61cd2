"""Start the app as `bucketwheel serve` would, but apart from any real deployment.

Each server has a free loopback port and a scratch data folder, and sees no BUCKETWHEEL_ variable.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from bucketwheel.clients.admin import AdminClient, AdminError
from bucketwheel.loadtest.compare.results import Contender, Trial
from bucketwheel.loadtest.launch import Launched, clean_environment, launch
from bucketwheel.loadtest.load import Result

START_SECONDS = 120.0  # An app may load a model.
FEW_REPLIES = 5  # For each device: one more or less would move the rate by a fifth.
NEAR_LIMIT = 0.9  # Sampling seldom catches short-lived threads at their very peak.


@dataclass(frozen=True)
class BuiltIn:
    protocol: str


Served = str | BuiltIn | None  # The user's app, a built-in protocol's, or the collector.


@contextmanager
def serving(app: Served, contender: Contender) -> Iterator[Launched]:
    # With -P, a file of the user's named like a library does not shadow it.
    command = [sys.executable, "-P", "-m", "bucketwheel", "serve"]
    if isinstance(app, BuiltIn):
        command += ["--listen", f"{app.protocol}={{port}}"]
    else:
        command += [*([app] if app else []), "--port", "{port}"]
    command += ["--data-dir", "{scratch}", *contender.flags.split()]
    with launch(command, env=clean_environment(), timeout=START_SECONDS) as server:
        server.wait_for(lambda: _has_started(server), START_SECONDS)
        yield server


def hook_errors(server: Launched) -> int:
    """How often a hook has raised. A reply need not show it: an error hook can answer anything."""
    return int(AdminClient(server.scratch).status()["errors"])


def observe(server: Launched, devices: int, run: Callable[[], Result]) -> Trial:
    """Run a load that measures the server, and add the server's own view of it."""
    admin = AdminClient(server.scratch)
    try:
        before = admin.status()
        other_threads = server.threads() - before["threads_alive"]
        result = run()
        raised = admin.status()["errors"] - before["errors"]
    except AdminError:
        return Trial(
            replies_per_second=0, errors={"crashed": 1}, first_error=last_words(server, 1) or None
        )
    usage, limit = server.usage, before["most_threads"]
    trial = Trial(
        replies_per_second=result.rate,
        seconds=result.seconds,
        p50=result.latency.p50 if result.latency else None,
        p99=result.latency.p99 if result.latency else None,
        errors=result.errors,
        first_error=result.first_error,
        starved=result.starved,
        is_too_short=result.replies < FEW_REPLIES * devices,
        peak_threads=usage.peak_threads,
        peak_memory=usage.peak_memory,
        cpu_per_reply=usage.cpu_seconds / result.replies if result.replies else None,
        thread_limit=limit,
        at_thread_limit=limit < devices
        and usage.peak_threads - other_threads >= NEAR_LIMIT * limit,
        generator_cpu_share=result.cpu_share,
        # By Little's law, the rate times the mean latency is how many requests are waiting.
        waiting_share=result.rate * result.latency.mean / devices if result.latency else None,
    )
    if raised:
        errors = trial.errors | {"raised": raised}
        return replace(trial, errors=errors, first_error=_exception(server) or trial.first_error)
    return trial


def last_words(server: Launched, lines: int) -> str:
    """The end of its output, after its welcome."""
    said = server.output().rpartition("Try, in another terminal:")[2].splitlines()
    return "\n".join(said[1:][-lines:])


def _has_started(server: Launched) -> bool:
    """It listens before the app's lifespan has opened, and answers its admin socket only after."""
    try:
        return bool(AdminClient(server.scratch).status())
    except AdminError:
        return False


def _exception(server: Launched) -> str | None:
    """The last line of the latest traceback in its log."""
    found = re.findall(r"^\s+([\w.]+(?:Error|Exception)\b.*)$", server.output(), re.MULTILINE)
    return found[-1] if found else None
