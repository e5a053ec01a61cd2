"""The steady state of an M/M/c/K queue, of which M/M/1/K and M/M/c are cases. No I/O.

Time grows with the threads and not with the capacity, and memory with neither. The states with a
free thread are summed by Erlang's B recursion, which cannot overflow. The others form a geometric
series, summed in closed form in decimal arithmetic: there 50 x 0.02 is exactly 1, and a load just
beside 1 does not cancel to noise.
"""

import math
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from fractions import Fraction

from bucketwheel.loadtest.plan.waiting import Waiting

MOST_THREADS = 10**6
MOST_CAPACITY = 10**12
SMALLEST, LARGEST = 1e-9, 1e9  # Of a rate or a time.
# A load may differ from 1 in its 51st digit, and the mean queue divides by that gap's square.
WIDE = Context(prec=150, Emax=MAX_EMAX, Emin=MIN_EMIN)


class NoAnswer(Exception):
    """The values make sense, but the question has no answer. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Times are in seconds, and are those of accepted arrivals."""

    drop_probability: float
    effective_rate: float
    utilisation: float
    mean_in_system: float
    mean_in_queue: float
    mean_time: float
    mean_wait: float
    p99_wait: float


@dataclass(frozen=True, kw_only=True)
class Queue:
    """Poisson arrivals, served in order by threads that take exponential times.

    `capacity` counts those in service; None is unbounded. `cpu_share` is the part of the service
    time that holds the GIL, so that together the threads do at most the work of 1 / cpu_share.
    """

    arrival_rate: float
    service_time: float
    threads: int = 1
    capacity: int | None = None
    cpu_share: float = 0.0

    def __post_init__(self) -> None:
        if not SMALLEST <= self.arrival_rate <= LARGEST:
            raise ValueError(
                f"the arrival rate must be from 1e-9 to 1e9 a second, not {self.arrival_rate:g}"
            )
        if not SMALLEST <= self.service_time <= LARGEST:
            raise ValueError(
                f"the service time must be from 1e-9 to 1e9 seconds, not {self.service_time:g}"
            )
        if not 1 <= self.threads <= MOST_THREADS:
            raise ValueError(f"the threads must be from 1 to {MOST_THREADS:,}, not {self.threads}")
        if self.capacity is not None and not self.threads <= self.capacity <= MOST_CAPACITY:
            raise ValueError(
                f"the capacity counts those in service, so it must be from the number of threads "
                f"({self.threads:,}) to {MOST_CAPACITY:,}, not {self.capacity}"
            )
        if not 0 <= self.cpu_share <= 1:
            raise ValueError(f"the CPU share must be from 0 to 1, not {self.cpu_share:g}")

    @property
    def name(self) -> str:
        return f"M/M/{self.threads}" + ("" if self.capacity is None else f"/{self.capacity}")

    @property
    def demand(self) -> Fraction:
        """How many threads the arrivals would keep busy."""
        return _as_written(self.arrival_rate) * _as_written(self.service_time)

    @property
    def gil_limit(self) -> Fraction | None:
        """How many threads' work the GIL lets through."""
        return 1 / _as_written(self.cpu_share) if self.cpu_share else None

    @property
    def speed(self) -> Fraction:
        """How many threads' work gets done when all are busy."""
        return min(Fraction(self.threads), self.gil_limit or Fraction(self.threads))

    @property
    def load(self) -> Fraction:
        return self.demand / self.speed

    @property
    def is_stable(self) -> bool:
        return self.capacity is not None or self.load < 1

    def gil_advice(self) -> str:
        """Only for a queue with a CPU share."""
        assert self.gil_limit
        return (
            f"A handler holds the GIL for {self.cpu_share * 100:.3g}% of its time, so one process "
            f"handles at most {float(self.gil_limit) / self.service_time:,.6g} a second, and more "
            f"threads than {math.ceil(self.gil_limit):,} cannot help. To go faster, compute less, "
            "run more processes, or use free-threaded Python."
        )


class SteadyState:
    """A solved queue. Raises NoAnswer for one that grows for ever."""

    def __init__(self, queue: Queue) -> None:
        if not queue.is_stable:
            raise NoAnswer(_explain_overload(queue))
        self._queue = queue
        working = math.ceil(queue.speed)  # Any further threads only queue for the GIL.
        places = None if queue.capacity is None else queue.capacity - working
        last_free = _erlang_b(working - 1, float(queue.demand))
        with localcontext(WIDE):
            load = Decimal(queue.load.numerator) / queue.load.denominator
            # Weights of states, where those with a free thread weigh 1 together.
            all_busy = Decimal(last_free) * load
            delayed, full, queued = (all_busy * each for each in _series(load, places))
            total = 1 + delayed + full
            busy = Decimal(float(queue.demand) * (1 - last_free)) + working * (delayed + full)

            self.drop_probability = float(full / total)
            self._accepted = float((1 + delayed) / total)
            self._in_service = float(busy / total)
            self._in_queue = float(queued / total)
            self.waiting = Waiting(
                chance=float(delayed / (1 + delayed)),
                log_load=float(load.ln()),
                places=places,
                departure_rate=float(queue.speed) / queue.service_time,
            )

    def prediction(self) -> Prediction:
        rate = self._queue.arrival_rate * self._accepted
        in_system = self._in_service + self._in_queue
        return Prediction(
            drop_probability=self.drop_probability,
            effective_rate=rate,
            utilisation=min(float(self._queue.load) * self._accepted, 1.0),
            mean_in_system=in_system,
            mean_in_queue=self._in_queue,
            mean_time=in_system / rate,  # Little's law.
            mean_wait=self._in_queue / rate,
            p99_wait=self.waiting.exceeded_by(0.01),
        )


def predict(queue: Queue) -> Prediction:
    return SteadyState(queue).prediction()


def _as_written(number: float) -> Fraction:
    """0.02 as 1/50, and not as the binary fraction nearest to it."""
    return Fraction(str(number))


def _erlang_b(threads: int, demand: float) -> float:
    """The weight of the state `threads`, as a share of all the states up to it."""
    share = 1.0
    for count in range(1, threads + 1):
        share = demand * share / (count + demand * share)
    return share


def _series(load: Decimal, places: int | None) -> tuple[Decimal, Decimal, Decimal]:
    """With j waiting, a state weighs load**j.

    Return the weight of the states with a place left, that of the full one, and the sum of j times
    the weight over all of them.
    """
    if places is None:
        return 1 / (1 - load), Decimal(0), load / (1 - load) ** 2
    if load == 1:
        return Decimal(places), Decimal(1), Decimal(places * (places + 1) // 2)
    full = load**places
    with_room = (1 - full) / (1 - load)
    return with_room, full, load * (with_room - places * full) / (1 - load)


def _explain_overload(queue: Queue) -> str:
    problem = (
        f"The queue is overloaded, and would grow without end: {queue.arrival_rate:,.6g} arrive a "
        f"second, and at most {float(queue.speed) / queue.service_time:,.6g} can be handled."
    )
    if queue.gil_limit and queue.demand >= queue.gil_limit:
        return f"{problem} {queue.gil_advice()}"
    return (
        f"{problem} It takes at least {math.floor(queue.demand) + 1:,} threads to keep up, or a "
        "capacity beyond which arrivals are dropped."
    )
