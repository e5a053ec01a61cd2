"""Traces that begin and end when a test says so, and not by the clock."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

from bucketwheel.server.admin import trace_parts
from support.waiting import PATIENCE, eventually


def wait_until_idle(*harnesses):
    """A reply can reach its peer before the turn has ended."""
    for each in harnesses:
        eventually(lambda each=each: not each.server.wiring._runtime.engine.unfinished_turns())


@contextmanager
def tracing(admin, *harnesses, count=1):
    """Record during the block. Yields `count` dicts, which hold the traces after it."""
    recording, is_over = [], False

    async def sleep_until(_):
        recording.append(None)
        while not is_over:
            await asyncio.sleep(0.001)

    traces = [{} for _ in range(count)]
    wait_until_idle(*harnesses)
    with patch.object(trace_parts, "_sleep_until", sleep_until), ThreadPoolExecutor(count) as pool:
        answers = [pool.submit(admin.trace, seconds=60) for _ in traces]
        try:
            eventually(lambda: len(recording) == count * len(harnesses))
            yield traces
            wait_until_idle(*harnesses)
        finally:
            is_over = True
        for trace, answer in zip(traces, answers, strict=True):
            trace.update(answer.result(PATIENCE))
    for turn in (turn for trace in traces for turn in trace["turns"]):
        assert turn["inserted_at"] <= turn["started_at"] <= turn["ended_at"]


def with_frames(trace):
    return [turn for turn in trace["turns"] if turn["frames"]]
