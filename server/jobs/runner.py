"""Run on this server's job threads what a scheduler offers. messages.py shows the exchange.

Any thread may call, and nothing blocks. A function is called only after Go, from the scheduler that
the claim was made to. So once another is attached, it knows from Hello all that has begun here.
"""

import json
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import msgspec

from bucketwheel.server.devices.commands import Busy
from bucketwheel.server.devices.connection import sent_commands
from bucketwheel.server.devices.device import Device
from bucketwheel.server.errors import NotSent, summary
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.catch_up import CatchUp
from bucketwheel.server.jobs.messages import COMBINE, Obstacle, Offer, Open, Order, Report, Traits
from bucketwheel.server.jobs.model import JobError, Lives, Outcome, Partition
from bucketwheel.server.jobs.placement import KeyAffinity
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.templates import Template, TemplateCatalogue, Values
from bucketwheel.server.logs import log

MAX_RESULT_BYTES = 256 * 1024  # As JSON.
MAX_COMBINED_BYTES = 4 * 2**20


@dataclass(frozen=True)
class RunnerContext:
    life: Lives  # Of this server alone.
    may_start: Callable[[], bool]
    find: Callable[[str], Device | None]
    rows: Callable[[int, int], list[list[Any]]]  # A page of a job's results. It blocks.
    max_wait: float | None = None  # Seconds that a thread waits for Go.
    # In a cluster the scheduler cannot see who is online, and a new leader must be told which
    # thread each key is bound to.
    is_cluster: bool = False
    on_job_end: Callable[[], None] = lambda: None


class TaskStage(Enum):
    OFFERED = auto()
    CLAIMED = auto()
    RUNNING = auto()
    ENDED = auto()
    FORGOTTEN = auto()


@dataclass(frozen=True)
class Opened:
    template: Template
    shared: Values
    total: int
    submitted_at: float


@dataclass(eq=False, slots=True)
class Task:
    offer: Offer
    token: int
    stage: TaskStage = TaskStage.OFFERED
    thread: int | None = None  # Once claimed.
    how: Outcome | Obstacle | None = None  # Once ended.
    granted: SimpleQueue[bool] = field(default_factory=SimpleQueue)  # The claim's answer.


class JobRunner:
    def __init__(self, catalogue: TemplateCatalogue, pool: Pool, context: RunnerContext) -> None:
        self._catalogue = catalogue
        self._pool = pool
        self._context = context
        self._catch_up = CatchUp()
        # Guards the rest. The registry calls with its own lock held, so never find() under this.
        self._lock = threading.Lock()
        self._send: Callable[[Report], object] = _to_nobody
        self._jobs: dict[int, Opened] = {}
        self._tasks: dict[int, Task] = {}
        self._awaited: set[str] = set()  # Devices that were offline for an offer.
        self._homes: KeyAffinity[int] = KeyAffinity()
        self._is_closing = False

    @property
    def awaits_confirmation(self) -> bool:
        """Whether it has claimed anything whose end is not known to be stored."""
        with self._lock:
            return any(task.thread is not None for task in self._tasks.values())

    def attach(self, send: Callable[[Report], object]) -> None:
        """Serve a new scheduler, whose orders alone may be passed on from now."""
        with self._lock:
            self._detach()
            self._send = send
            held = list(self._tasks.values())
            for index, task in enumerate(held):
                task.token = -1 - index  # Negative, since the scheduler's own tokens are positive.
            self._tasks = {task.token: task for task in held}
            names = [(x.token, x.offer.job, x.offer.number, x.thread) for x in held]
            send(messages.Hello(names, list(self._homes.items())))
            for task in held:
                if task.how is not None:
                    send(messages.Ended(task.token, task.how))
            if self._is_closing:
                send(messages.Closing())

    def detach(self) -> None:
        """What runs goes on, and its outcome is kept for the next scheduler."""
        with self._lock:
            self._detach()

    def close(self) -> None:
        with self._lock:
            self._is_closing = True
            self._send(messages.Closing())

    def device_arrived(self, id: str) -> None:
        self._catch_up.note_arrival(id)
        if id in self._awaited:
            with self._lock:
                self._awaited.discard(id)
                self._send(messages.Arrived(id))

    def device_forgotten(self, id: str) -> None:
        self._catch_up.forget(id)

    def carry_out_order(self, order: Order) -> None:
        if isinstance(order, Offer):
            self._queue(order)
            return
        with self._lock:
            match order:
                case messages.Go(tokens):
                    for task in map(self._tasks.get, tokens):
                        if task and task.stage is TaskStage.CLAIMED:
                            self._start_task(task)
                case messages.Forget(tokens):
                    for token in tokens:
                        if task := self._tasks.pop(token, None):
                            self._advance(task, TaskStage.FORGOTTEN)
                case Open():
                    self._send(messages.Fit(order.job, self._open(order)))
                case messages.Close(job, has_ended, was_last):
                    self._jobs.pop(job, None)
                    if was_last:
                        self._awaited.clear()
                    if has_ended:
                        self._context.on_job_end()

    def _queue(self, offer: Offer) -> None:
        task = Task(offer, offer.token)
        with self._lock:
            self._tasks[task.token] = task
            job = self._jobs.get(offer.job)
        if job is None:
            self._end(task, Obstacle.UNFIT)
        elif self._context.is_cluster and isinstance(found := self._look(job, offer), Obstacle):
            self._end(task, found)  # Now, so that it can be offered where the device is.
        elif not self._pool.submit(
            offer.job, partial(self._work, job, task), offer.thread, spread=offer.home is not None
        ):
            self._end(task, Obstacle.NOT_NOW)

    def _look(self, job: Opened, offer: Offer) -> Device | Obstacle | None:
        """Return the Obstacle to starting the partition now, or else its device, if it has one."""
        if not self._context.may_start():
            return Obstacle.NOT_NOW
        if not job.template.is_per_device or offer.number == COMBINE:
            return None
        device = self._context.find(offer.key)
        if not (device and device.online):
            with self._lock:
                self._awaited.add(offer.key)
            device = self._context.find(offer.key)  # It may have come before it was awaited.
            if not (device and device.online):
                return Obstacle.OFFLINE
        is_ready = device.is_held and self._catch_up.is_done(device, job.submitted_at)
        return device if is_ready else Obstacle.NOT_HELD

    def _end(self, task: Task, how: Outcome | Obstacle) -> None:
        with self._lock:
            self._report(task, how)

    # On a job thread

    def _work(self, job: Opened, task: Task) -> None:
        offer = task.offer
        found = self._look(job, offer)
        if not isinstance(found, Obstacle):
            if not self._claim(task):
                return
            found = self._look(job, offer)  # The wait for Go may have been long.
        if isinstance(found, Obstacle):
            self._end(task, found)
        elif offer.number == COMBINE:
            self._end(task, self._combine(job, offer.job))
        else:
            partition = Partition(offer.number, offer.key, offer.parameters)
            self._end(task, run_partition(job.template, job.shared, partition, found))

    def _claim(self, task: Task) -> bool:
        with self._lock:
            if task.stage is not TaskStage.OFFERED:
                return False
            task.stage, task.thread = TaskStage.CLAIMED, self._pool.here
            self._send(messages.Claim(task.token, task.thread))
        with suppress(Empty):
            return task.granted.get(timeout=self._context.max_wait)
        with self._lock:
            if task.stage is TaskStage.CLAIMED:
                self._report(task, Obstacle.NOT_NOW)
        return task.granted.get()

    def _combine(self, job: Opened, id: int) -> Outcome | Obstacle:
        if job.template.combine is None:
            return Obstacle.NOT_NOW  # Another node's version of the app has one.
        was_cut_off = False

        def rows(first: int) -> list[list[Any]]:
            nonlocal was_cut_off
            try:
                return self._context.rows(id, first)
            except JobError:
                was_cut_off = True
                raise

        outcome = run_combine(job.template, Results(job.total, rows))
        return Obstacle.NOT_NOW if was_cut_off else outcome

    # With the lock held

    def _open(self, job: Open) -> Traits | str:
        try:
            template, shared = self._catalogue.fit(job, self._context.life)
        except JobError as error:
            return str(error)
        self._jobs[job.job] = Opened(template, shared, job.total, job.submitted_at)
        return Traits(template.idempotent, template.combine is not None)

    def _start_task(self, task: Task) -> None:
        if self._context.is_cluster and task.offer.home is not None and task.thread is not None:
            self._homes.settle(task.offer.home, task.thread)
        self._advance(task, TaskStage.RUNNING)

    def _detach(self) -> None:
        self._send = _to_nobody
        self._jobs.clear()
        self._awaited.clear()
        for task in list(self._tasks.values()):
            if task.thread is None:
                self._advance(self._tasks.pop(task.token), TaskStage.FORGOTTEN)
            elif task.stage is TaskStage.CLAIMED:
                self._report(task, Obstacle.NOT_NOW)

    def _report(self, task: Task, how: Outcome | Obstacle) -> None:
        if task.stage is not TaskStage.FORGOTTEN:
            task.how = how
            self._advance(task, TaskStage.ENDED)
            self._send(messages.Ended(task.token, how))

    def _advance(self, task: Task, stage: TaskStage) -> None:
        if task.stage is TaskStage.CLAIMED:
            task.granted.put(stage is TaskStage.RUNNING)
        task.stage = stage


def _to_nobody(report: Report) -> None:
    pass


def run_partition(
    template: Template, shared: Values, partition: Partition, device: Device | None
) -> Outcome:
    sent = sent_commands.count
    try:
        if device is not None:
            value = template.function(device, **shared)
        else:
            arguments = template.arguments_of(partition.key, partition.parameters, shared)
            value = template.function(**arguments)
    except BaseException as error:
        # Time-outs and disconnects are routine, so they get no traceback.
        if not isinstance(error, TimeoutError | ConnectionError):
            log.exception("job %s: partition %r failed", template.name, partition.key)
        has_sent = sent_commands.count != sent
        return Outcome(
            False,
            error=summary(error),
            may_retry=template.idempotent or not has_sent,
            is_unsent=not has_sent and device is not None and _was_not_sent(device, error),
        )
    try:
        return Outcome(True, _as_json(value, MAX_RESULT_BYTES))
    except BaseException as error:
        # The function has done its work, so --retries must not run it again.
        return Outcome(False, error=f"result not kept: {summary(error)}")


def _was_not_sent(device: Device, error: BaseException) -> bool:
    return isinstance(error, Busy) or (isinstance(error, NotSent) and error.device_id == device.id)


def run_combine(template: Template, results: Sequence[Any]) -> Outcome:
    assert template.combine is not None
    try:
        return Outcome(True, _as_json(template.combine(results), MAX_COMBINED_BYTES))
    except BaseException as error:
        log.exception("job %s: combine failed", template.name)
        return Outcome(False, error=f"combine failed: {summary(error)}")


class Results(Sequence[Any]):
    """What combine is given: every partition's result in order, fetched a page at a time."""

    def __init__(self, total: int, page_from: Callable[[int], list[list[Any]]]) -> None:
        self._numbers = range(total)
        self._page_from = page_from
        self._page: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in self._numbers[index]]
        if (number := self._numbers[index]) not in self._page:
            self._page = {each: result for each, _, _, result, _ in self._page_from(number)}
        return json.loads(self._page[number])


def _as_json(value: object, most_bytes: int) -> str:
    text = _encoder.encode(value)
    if len(text) > most_bytes:
        raise ValueError(f"it takes {len(text):,} bytes as JSON, and the limit is {most_bytes:,}")
    return text


def _plainer(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set):
        return list(value)
    return msgspec.to_builtins(value, builtin_types=[bytes])


_encoder = json.JSONEncoder(allow_nan=False, default=_plainer)
