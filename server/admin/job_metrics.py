"""Unfinished jobs and partitions, in Prometheus's text format.

The figures are the scheduler's, so they cover every worker and node. They are left out if it is
slow to answer, since the other metrics matter most just then.
"""

import asyncio

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from bucketwheel.server.jobs.model import JobError
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.runtime import Runtime

PATIENCE_SECONDS = 1.0
FAMILIES = {
    "jobs": ("bucketwheel_jobs", "Jobs that are running or stopped."),
    "partitions": ("bucketwheel_job_partitions", "Partitions that are waiting or running."),
}


async def job_metrics(runtime: Runtime) -> bytes:
    if runtime.job_totals is None:
        return b""
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            totals = await on_a_thread(runtime.job_totals, runtime.loop_calls)
    except (JobError, TimeoutError):
        return b""
    registry = CollectorRegistry()
    for kind, counts in totals.items():
        gauge = Gauge(*FAMILIES[kind], ["state"], registry=registry)
        for state, count in counts.items():
            gauge.labels(state).set(count)
    return generate_latest(registry)
