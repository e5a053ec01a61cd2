"""A server's jobs, as `server.jobs` and the admin API offer them.

Any thread but an event loop's may call. Each call blocks until its change is stored, or raises a
JobError having changed nothing. If a cluster's leader gave no answer, the error says that the
change may have been made.

    Jobs --requests--> RequestHandler, Scheduler, Store --messages--> each server's JobRunner

A SchedulerClient carries the requests. With local.py all these parts are in one process, and with
cluster/jobs/ the middle ones are on the leader.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from bucketwheel.server.jobs import requests
from bucketwheel.server.jobs.batches import batches
from bucketwheel.server.jobs.catalogue import TemplateCatalogue
from bucketwheel.server.jobs.errors import BadJob, DraftLost, Unavailable, no_such_job
from bucketwheel.server.jobs.messages import Open
from bucketwheel.server.jobs.model import Job, State
from bucketwheel.server.jobs.requests import Action
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from bucketwheel.server.jobs.submission import (
    choose_devices,
    failures_to_abort,
    parse_options,
)
from bucketwheel.server.jobs.templates import MAX_PARAMETER_BYTES, Key

MAX_PARTITIONS = 1_000_000
PARTITIONS_A_COMMIT = 1000
BYTES_A_COMMIT = 2**20
SUBMISSION_TRIES = 3
KEYS_NAMED = 5  # In the answer to a submission.
LARGEST_ID = 2**63 - 1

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
        dry_run: bool = False,
    ) -> Json:
        """Parameters are text or JSON values. The keywords are the command's flags."""
        template = self._catalogue.named(name)
        given = _storable(parameters or {})
        template.arguments(given)
        options = parse_options(concurrency, rate, retries, expires)
        failures_to_abort(abort_after, 1)  # Refused now, rather than after the split.
        lives = {} if self._catalogue.has_lasting_ids else self._scheduler.lives()
        chosen: list[str] = []
        if template.is_per_device:
            chosen = choose_devices(self._scheduler.list_devices, devices, group, ids)
        elif (devices, group, ids) != (None, None, None):
            raise BadJob(f"{name} makes its own partitions, so it takes no choice of devices.")
        missing = [] if ids is None else [id for id in chosen if not self._scheduler.is_known(id)]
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
            with suppress(DraftLost):
                return self._submit(job, partitions(), abort_after) | unknown
        raise Unavailable("Nothing was submitted, since the leader kept changing. Try again.")

    def all(self) -> list[Json]:
        """Oldest first."""
        jobs: list[Json] = []
        while some := self._scheduler.request(
            requests.Listing(after=jobs[-1]["id"] if jobs else 0)
        ):
            jobs += some
        return jobs

    def get(self, id: int) -> Json:
        return dict(self._scheduler.request(requests.Get(_checked(id))))

    def page(self, id: int, first: int = 0, state: State | None = None) -> Json:
        """Some partitions, and the `next` value for `first`, or None after the last page."""
        rows = self._scheduler.request(requests.Rows(_checked(id), first, state))
        partitions = [
            {"key": key, "state": state, "result": json.loads(result or "null"), "error": error}
            for _, key, state, result, error in rows
        ]
        return {"partitions": partitions, "next": rows[-1][0] + 1 if rows else None}

    def partitions(self, id: int) -> Iterator[Json]:
        first = 0
        while first is not None:
            page = self.page(id, first)
            yield from page["partitions"]
            first = page["next"]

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
        if origin := self._scheduler.request(requests.Origin(_checked(id))):
            self._catalogue.fit(Open(**origin), self._scheduler.lives())
        return self._steer(id, "restart")

    def _steer(self, id: int, action: Action) -> Json:
        return dict(self._scheduler.request(requests.Steer(_new_request(), _checked(id), action)))

    def _submit(
        self, job: Job, partitions: Iterator[tuple[Key, bytes]], abort_after: object
    ) -> Json:
        """On the caller's thread, so that a slow partitions= holds up no other job."""
        request, total = _new_request(), 0
        self._scheduler.request(requests.Draft(request, job, self._scheduler.site()))
        try:
            for some in batches(partitions, _weight, BYTES_A_COMMIT):
                self._scheduler.request(requests.Fill(request, total, some))
                total += len(some)
            return dict(
                self._scheduler.request(
                    requests.Launch(request, failures_to_abort(abort_after, total))
                )
            )
        except BaseException:
            with suppress(Unavailable):  # The next scheduler removes it.
                self._scheduler.request(requests.Discard(request))
            raise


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
