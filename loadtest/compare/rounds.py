"""The order of a comparison. Every trial has a fresh server, and one runs at a time.

The contenders take turns, each round starting one further on, so that a change in the machine's
other work falls on all of them and shows as spread.
"""

from collections.abc import Callable

from bucketwheel.clients.text import counted, rate
from bucketwheel.loadtest.compare.drivers import Driver
from bucketwheel.loadtest.compare.preflight import AppFailed, preflight
from bucketwheel.loadtest.compare.recommendation import DEFAULT
from bucketwheel.loadtest.compare.results import Contender
from bucketwheel.loadtest.compare.stage import Served, serving
from bucketwheel.loadtest.load import Load
from bucketwheel.paradigms.names import PARADIGMS

IN_ORDER = sorted(PARADIGMS, key=lambda name: name != DEFAULT)

Announce = Callable[[str, int, int], None]  # What has just ended, steps done, and steps in all.


def preflighted(app: str | None, load: Load) -> Load:
    """An app may work under only some paradigms, so any one will do."""
    failures = []
    for paradigm in IN_ORDER:
        with serving(app, Contender(paradigm)) as server:
            try:
                return preflight(server, load)
            except AppFailed as failure:
                failures.append(failure)
    raise failures[0]


def hold(
    app: Served,
    driver: Driver,
    *,
    rounds: int,
    threads: int | None,
    curves: bool,
    announce: Announce,
) -> list[Contender]:
    contenders = [Contender(paradigm, threads) for paradigm in IN_ORDER]
    done = 0

    def step(text: str) -> None:
        nonlocal done
        done += 1
        sound = [each for each in contenders if not each.errors]
        left = sum(rounds - len(each.rounds) + (curves and not each.curve) for each in sound)
        announce(text, done, done + left)

    for number in range(rounds):
        first = number % len(contenders)
        turns = [each for each in contenders[first:] + contenders[:first] if not each.errors]
        while turns:
            contender = turns.pop(0)
            with serving(app, contender) as server:
                trial = driver.round(server)
            contender.rounds.append(trial)
            if not number and trial.at_thread_limit and not (contender.threads or trial.errors):
                # The limit, and not the paradigm, may be what was measured.
                roomier = Contender(contender.paradigm, driver.devices)
                contenders.insert(contenders.index(contender) + 1, roomier)
                turns.insert(0, roomier)
            outcome = f"{rate(trial.replies_per_second)} replies a second"
            if trial.errors:
                outcome += f", {counted(sum(trial.errors.values()), 'error')}"
            step(f"Round {number + 1} of {rounds}, {contender.name}: {outcome}")

    for contender in contenders:
        if curves and not contender.failure:
            with serving(app, contender) as server:
                for trial in driver.curve(server, contender.rate):
                    contender.curve.append(trial)
                    if trial.errors:
                        break
            step(f"Latency against load, {contender.name}: {len(contender.curve)} points")
    return contenders
