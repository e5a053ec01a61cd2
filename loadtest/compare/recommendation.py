"""Turn measurements into advice. No I/O.

A contender with an error is never recommended. One beats another only if it did so in every
round, and by a margin: first in replies a second and then, among equals, in p99. A nearly idle
server's rate is set by its devices' pauses, so it cannot lose on that.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bucketwheel.clients.text import counted, duration
from bucketwheel.loadtest.compare.results import Contender
from bucketwheel.loadtest.load import BUSY_SHARE

DEFAULT = "thread-pool"
RATE_MARGIN = 1.05
ONE_ROUND_RATE_MARGIN = 1.25  # With no spread to go by.
CHANCE_DEVIATIONS = 3
P99_MARGIN = 2.0  # A tail is far noisier than a rate.
P99_FLOOR_SECONDS = 0.005  # The system's scheduler alone makes smaller differences.
IDLE_WAITING_SHARE = 0.1  # Instant replies would raise the rate by no more than about this.
IDLE_CPU_SHARE = 0.5  # Of a core. A few devices may keep a server busy while the rest pause.


@dataclass(frozen=True)
class Recommendation:
    flags: str | None  # None if every contender failed.
    within_noise: bool
    reason: str
    notes: list[str]

    @property
    def headline(self) -> str:
        return f"Recommended: {self.flags}" if self.flags else "No recommendation"


def judge(contenders: Sequence[Contender]) -> Recommendation:
    sound = sorted((each for each in contenders if not each.failure), key=lambda each: -each.rate)
    failures = [
        f"{each.name} is ruled out ({each.failure})." for each in contenders if each.failure
    ]
    if any("unanswered" in each.errors for each in contenders):
        failures.append("If the app is only slow, raise --timeout or use fewer --devices.")
    if not sound:
        return Recommendation(None, False, "The app failed under every paradigm.", failures)
    fastest = [each for each in sound if not any(_is_faster(other, each) for other in sound)]
    best = [each for each in fastest if not any(_is_prompter(other, each) for other in fastest)]
    # Among equals the default is the safest: its idle devices cost no thread.
    pools = [each for each in best if each.paradigm == DEFAULT]
    if pools:
        choice = min(pools, key=lambda each: each.threads or 0)
    elif all(map(is_nearly_idle, best)):
        choice = min(best, key=lambda each: each.summary().p99 or 0)
    else:
        choice = best[0]
    notes = [*failures, *_caveats(choice, sound)]
    return Recommendation(choice.flags, len(best) > 1, _reason(choice, best, fastest, sound), notes)


def _is_faster(one: Contender, other: Contender) -> bool:
    if is_nearly_idle(other):
        return False
    margin = RATE_MARGIN if len(one.rounds) > 1 else ONE_ROUND_RATE_MARGIN
    chance = CHANCE_DEVIATIONS * math.sqrt(_variance(one) + _variance(other))
    needed = max(margin * other.rate, other.rate + chance)
    return min(one.rates) > max(other.rates) and one.rate > needed


def _variance(contender: Contender) -> float:
    """Of a rate of random (Poisson) events. It matters when users pause, and replies are few."""
    return contender.rate / sum(trial.seconds for trial in contender.rounds)


def _is_prompter(one: Contender, other: Contender) -> bool:
    ours, theirs = (each.figures(lambda trial: trial.p99) for each in (one, other))
    if min(len(ours), len(theirs)) < 2:
        return False
    return min(theirs) > max(P99_MARGIN * max(ours), max(ours) + P99_FLOOR_SECONDS)


def _reason(
    choice: Contender, best: list[Contender], fastest: list[Contender], sound: list[Contender]
) -> str:
    if len(sound) == 1:
        return "It is the only one that did not fail."
    sentences = []
    if equals := [each.name for each in best if each is not choice]:
        keep = ", so keep the default paradigm" if choice.paradigm == DEFAULT else ""
        sentences.append(f"The difference from {_listed(equals)} is within the noise{keep}.")
    if late := [each for each in fastest if each not in best]:
        ours, theirs = (duration(each.summary().p99) for each in (choice, late[0]))
        sentences.append(f"{late[0].name} keeps up, but its p99 is {theirs} against {ours}.")
    if slower := [each for each in sound if _is_faster(choice, each)]:
        ratio = choice.rate / slower[0].rate
        sentences.insert(0, f"It gives {ratio:.2f} times the replies a second of {slower[0].name}.")
    return " ".join(sentences)


def _caveats(choice: Contender, sound: list[Contender]) -> Iterator[str]:
    if bound := [each.name for each in sound if is_generator_bound(each)]:
        yield (
            f"The load generator was the bottleneck for {_listed(bound)}: it used nearly a whole "
            "core, so the server may be faster than shown."
        )
    if idle := [each.name for each in sound if is_nearly_idle(each)]:
        yield (
            f"The server was nearly idle under {_listed(idle)}, so a lower rate there is chance "
            "and did not count. To find its limit, use more --devices or shorter pauses."
        )
    if any(trial.at_thread_limit for trial in choice.rounds):
        limit = counted(choice.rounds[0].thread_limit, "thread")
        if any(each.paradigm == choice.paradigm and each is not choice for each in sound):
            yield f"{choice.name} reached its limit of {limit}, but more did not clearly help."
        else:
            yield f"{choice.name} reached its limit of {limit}. A higher --threads may help."
    for each in sound:
        if starved := max(trial.starved for trial in each.rounds):
            yield f"Under {each.name}, {counted(starved, 'device')} got no reply for a whole round."
    if choice.rounds[0].is_too_short:
        yield "Each device got only a few replies in a round. Raise --seconds for steadier figures."
    if len(choice.rounds) == 1:
        yield "One round cannot show the noise, so only a large difference counted."


def is_generator_bound(contender: Contender) -> bool:
    return (contender.typical(lambda trial: trial.generator_cpu_share) or 0) >= BUSY_SHARE


def is_nearly_idle(contender: Contender) -> bool:
    """Low CPU use alone does not show it: a handler that blocks uses none, and sets the rate."""
    waiting_share = contender.typical(lambda trial: trial.waiting_share)
    cpu_share = contender.rate * (contender.typical(lambda trial: trial.cpu_per_reply) or 0)
    return (
        waiting_share is not None
        and waiting_share < IDLE_WAITING_SHARE
        and cpu_share < IDLE_CPU_SHARE
        and not any(trial.at_thread_limit for trial in contender.rounds)
    )


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
