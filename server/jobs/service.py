"""A server's jobs, as `server.jobs` and the admin API offer them.

Any thread but an event loop's may call. Each call blocks until its change is stored, or raises a
JobError having changed nothing. If a cluster's leader gave no answer, the error says that the
change may have been made.

    Jobs --requests--> RequestHandler, Scheduler, Store --messages--> each server's JobRunner

A SchedulerClient carries the requests. With local.py all these parts are in one process, and with
cluster/jobs/ the middle ones are on the leader.
"""

import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any

from bucketwheel.paradigms.names import did_you_mean
from bucketwheel.server.devices.device import checked_id
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.messages import Action, Open, Recall, batches
from bucketwheel.server.jobs.model import (
    BadJob,
    DraftLost,
    Groups,
    Job,
    JobOptions,
    Key,
    State,
    Unavailable,
    no_such_job,
)
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from bucketwheel.server.jobs.templates import MAX_PARAMETER_BYTES, TemplateCatalogue
from bucketwheel.server.known.records import DeviceQuery
from bucketwheel.server.setting_kinds import COUNT, DURATION, NUMBER, Kind, whole_number

MAX_PARTITIONS = 1_000_000
PARTITIONS_A_COMMIT = 1000
BYTES_A_COMMIT = 2**20
SUBMISSION_TRIES = 3
KEYS_NAMED = 5  # In the answer to a submission.
MAX_IDEMPOTENCY_KEY_LENGTH = 255
LARGEST_ID = 2**63 - 1
DEFAULT_EXPIRES_SECONDS = 600.0

Json = dict[str, Any]


class Jobs:
    """`server.jobs`: submit jobs, look at them and steer them."""

    def __init__(self, catalogue: TemplateCatalogue, scheduler: SchedulerClient) -> None:
        self._catalogue = catalogue
        self._scheduler = scheduler

    def submit(
        self,
        name: str,
        parameters: Mapping[str, object] | None = None,
        *,
        devices: str | None = None,
        group: str | None = None,
        ids: Iterable[str | int] | None = None,
        concurrency: int | str | None = None,
        rate: float | str | None = None,
        retries: int | str | None = None,
        abort_after: int | str | None = None,
        expires: float | str | None = None,
        now: bool = False,
        idempotency_key: str | None = None,
        dry_run: bool = False,
    ) -> Json:
        """Parameters are text or JSON values. The keywords are the command's flags."""
        template = self._catalogue.named(name)
        given = _storable(parameters or {})
        template.arguments(given)
        options = replace(parse_options(concurrency, rate, retries, expires), now=bool(now))
        failures_to_abort(abort_after, 1)  # Refused now, rather than after the split.
        if now and not template.is_per_device:
            raise BadJob(f"{name} makes its own partitions, so it has no queue for --now to skip.")
        key = fingerprint = None
        if idempotency_key is not None:
            key = _digest(_checked_key(idempotency_key))
            ids = None if ids is None else _listed(ids)
            choice = devices, group, ids and sorted(map(str, ids))
            fingerprint = _digest([name, given, choice, vars(options), str(abort_after)])
            # Before the devices are chosen, since those known may have changed since the first try.
            if not dry_run and (first_try := self._scheduler.request(Recall(key, fingerprint))):
                return dict(first_try) | {"unknown_ids": 0, "first_unknown_ids": []}
        lives = {} if self._catalogue.has_lasting_ids(name) else self._scheduler.lives()
        chosen: list[str] = []
        if template.is_per_device:
            apps = self._catalogue.apps_with(name)
            chosen = choose_devices(
                partial(self._scheduler.list_devices, apps), devices, group, ids
            )
        elif (devices, group, ids) != (None, None, None):
            raise BadJob(f"{name} makes its own partitions, so it takes no choice of devices.")
        missing = [] if ids is None else self._scheduler.unknown_among(chosen)
        unknown = {"unknown_ids": len(missing), "first_unknown_ids": missing[:KEYS_NAMED]}

        def partitions() -> Iterator[tuple[Key, bytes]]:
            return _counted(name, ((id, b"") for id in chosen) if chosen else template.split(given))

        if dry_run:
            keys = (key for key, _ in partitions())
            first = list(islice(keys, KEYS_NAMED))
            total = len(first) + sum(1 for _ in keys)
            return {"name": name, "total": total, "first_keys": first} | unknown
        for _ in range(SUBMISSION_TRIES):
            job = Job(name, given, options, template.is_per_device, time.time(), lives=lives)
            job.idempotency_key, job.fingerprint = key, fingerprint
            with suppress(DraftLost):
                return self._submit(job, partitions(), abort_after) | unknown
        raise Unavailable("Nothing was submitted, since the leader kept changing. Try again.")

    def templates(self) -> list[Json]:
        """What can be submitted: each template's name, docstring and parameters."""
        return [each.describe() for each in self._catalogue.templates.values()]

    def all(self) -> list[Json]:
        """Oldest first."""
        jobs: list[Json] = []
        while some := self._after(jobs[-1]["id"] if jobs else 0):
            jobs += some
        return jobs

    def _after(self, id: int, last: int | None = None) -> list[Json]:
        """For the admin API: the next page of all(), which is empty after the last."""
        return list(self._scheduler.request(messages.Listing(id, last)) or ())

    def get(self, id: int) -> Json:
        return dict(self._scheduler.request(messages.Get(_checked(id))))

    def page(self, id: int, first: int = 0, state: State | None = None) -> Json:
        """Some partitions, and the `next` value for `first`, or None after the last page."""
        rows = self._scheduler.request(messages.Rows(_checked(id), first, state))
        partitions = [_partition(*row[1:]) for row in rows]
        return {"partitions": partitions, "next": rows[-1][0] + 1 if rows else None}

    def partitions(self, id: int) -> Iterator[Json]:
        first = 0
        while first is not None:
            page = self.page(id, first)
            yield from page["partitions"]
            first = page["next"]

    def _totals(self) -> dict[str, dict[str, int]]:
        """For the metrics: how many `jobs` and `partitions` are unfinished, by state."""
        return dict(self._scheduler.request(messages.Totals()) or {})

    def stop(self, id: int) -> Json:
        """Start nothing more, until resume()."""
        return self._steer(id, "stop")

    def resume(self, id: int) -> Json:
        return self._steer(id, "resume")

    def cancel(self, id: int) -> Json:
        """Start nothing more, ever. What is running ends by itself."""
        return self._steer(id, "cancel")

    def restart(self, id: int) -> Json:
        """Run again what did not succeed."""
        if origin := self._scheduler.request(messages.Origin(_checked(id))):
            self._catalogue.fit(Open(**origin), self._scheduler.lives())
        return self._steer(id, "restart")

    def _steer(self, id: int, action: Action) -> Json:
        return dict(self._scheduler.request(messages.Steer(_new_request(), _checked(id), action)))

    def _submit(
        self, job: Job, partitions: Iterator[tuple[Key, bytes]], abort_after: object
    ) -> Json:
        """On the caller's thread, so that a slow partitions= holds up no other job."""
        request, total = _new_request(), 0
        self._scheduler.request(messages.Draft(request, job, self._scheduler.site()))
        try:
            for some in batches(partitions, _weight, BYTES_A_COMMIT):
                self._scheduler.request(messages.Fill(request, total, some))
                total += len(some)
            return dict(
                self._scheduler.request(
                    messages.Launch(request, failures_to_abort(abort_after, total))
                )
            )
        except BaseException:
            with suppress(Unavailable):  # The next scheduler removes it.
                self._scheduler.request(messages.Discard(request))
            raise


def _partition(
    key: Key, state: str, result: str | None, error: str | None, behind: int | None = None
) -> Json:
    partition = {"key": key, "state": state, "result": json.loads(result or "null"), "error": error}
    return partition if behind is None else partition | {"behind": behind}


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_IDEMPOTENCY_KEY_LENGTH):
        raise BadJob(
            f"An idempotency key must be text of 1 to {MAX_IDEMPOTENCY_KEY_LENGTH} characters, "
            f"not {key!r:.80}."
        )
    return key


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _counted(name: str, partitions: Iterable[tuple[Key, bytes]]) -> Iterator[tuple[Key, bytes]]:
    """Pass them on, and raise BadJob if there are too many or none."""
    total = 0
    for total, partition in enumerate(partitions, 1):
        if total > MAX_PARTITIONS:
            raise BadJob(f"A job may have {MAX_PARTITIONS:,} partitions, and this has more.")
        yield partition
    if not total:
        raise BadJob(f"{name} made no partitions from these parameters.")


def _new_request() -> str:
    return os.urandom(12).hex()


def _weight(partition: tuple[Key, bytes]) -> int:
    key, packed = partition
    return max(len(str(key)) + len(packed), BYTES_A_COMMIT // PARTITIONS_A_COMMIT)


def _checked(id: int) -> int:
    if not 0 < id <= LARGEST_ID:
        raise no_such_job(id)
    return id


def _storable(parameters: Mapping[str, object]) -> Json:
    """Pass the parameters through JSON, so that they are the same now as after a restart."""
    try:
        text = json.dumps(dict(parameters), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BadJob(f"Parameters must be text or JSON values: {error}.") from None
    if len(text) > MAX_PARAMETER_BYTES:
        raise BadJob(f"Parameters may take {MAX_PARAMETER_BYTES:,} bytes, not {len(text):,}.")
    return dict(json.loads(text))


def parse_options(
    concurrency: object, rate: object, retries: object, expires: object
) -> JobOptions:
    options = JobOptions(
        concurrency=_parsed("--concurrency", concurrency, COUNT, None),
        rate=_parsed("--rate", rate, NUMBER, None),
        retries=_parsed("--retries", retries, whole_number(0, 100), 0),
        expires=_parsed("--expires", expires, DURATION, DEFAULT_EXPIRES_SECONDS),
    )
    if options.rate == 0:
        raise BadJob("--rate must be above 0. Leave it out for no limit.")
    return options


def failures_to_abort(abort_after: object, total: int) -> int | None:
    """From a count, or a percentage of all the partitions."""
    if abort_after is None:
        return None
    text = str(abort_after).strip()
    if re.fullmatch(r"\d{1,9}", text):
        return max(int(text), 1)
    if (share := re.fullmatch(r"(\d{0,3}\.?\d{1,9}) *%", text)) and Fraction(share[1]) <= 100:
        return max(math.ceil(Fraction(share[1]) * total / 100), 1)
    raise BadJob(f"--abort-after must be a count, or a share such as 5%, not {abort_after!r}.")


def choose_devices(
    list_devices: Callable[[str | None], Groups],
    pattern: str | None,
    group: str | None,
    ids: Iterable[object] | None,
) -> list[str]:
    """Listed ids need not be known, since a device may be yet to connect for the first time."""
    if ids is not None:
        if pattern is not None or group is not None:
            raise BadJob("Give --ids alone, without --devices or --group.")
        return _listed(ids)
    if pattern is None and group is None:
        raise BadJob("Choose devices with --devices GLOB ('*' is all), --group or --ids FILE.")
    if not isinstance(pattern, str | None):
        raise BadJob("devices takes one id or glob, as text. Give a list as ids.")
    known = list_devices(pattern)
    chosen, wanted = list(known), []
    if pattern is not None:
        chosen = list(filter(DeviceQuery(pattern).matches_id, chosen))
        wanted.append(f"matches {pattern!r}")
    hint = ""
    if group is not None:
        groups = {each: name for each in chosen if (name := known[each]) is not None}
        chosen = [each for each, name in groups.items() if name == group]
        wanted.append(f"is in the group {group!r}")
        hint = did_you_mean(group, set(groups.values()))
    if not chosen:
        # With a pattern, the others were not read, and counting them would read them all.
        among = f", of the {len(known):,} that are known" if pattern is None else ""
        raise BadJob(
            f"No device {' and '.join(wanted)}{among}.{hint} `bucketwheel devices` lists them."
        )
    return sorted(chosen)


def _listed(ids: Iterable[object]) -> list[str]:
    if isinstance(ids, str):
        raise BadJob("ids must be a list of ids, not one text.")
    try:
        listed = list(dict.fromkeys(map(checked_id, ids)))
    except (TypeError, ValueError) as error:
        raise BadJob(f"In the list of ids, {error}.") from None
    if not listed:
        raise BadJob("The list of ids is empty, so it matches no device.")
    return listed


def _parsed(flag: str, value: object, kind: Kind, default: object) -> Any:
    try:
        return default if value is None else kind.parse(value)
    except (ValueError, OverflowError):
        raise BadJob(f"{flag} must be {kind.expected}, not {value!r:.80}.") from None
