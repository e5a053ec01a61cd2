"""Soak a server on loopback, print what was seen, and exit with 1 if a check failed."""

import argparse
import asyncio
import multiprocessing
import sys
import time
from collections import Counter
from contextlib import closing

import uvloop

from bucketwheel.clients.descriptors import raise_descriptor_limit
from soak import fleet, target
from support.harness import PARADIGMS
from support.peer import Peer

FLEET_SECONDS = 120
SETTLE_SECONDS = 30
# Tables keep the size they grew to, and the server keeps its spare sleepers and its last 256 Thread
# objects. A leak of one Python block, or 450 bytes, for each connection would still show.
SLACK = {"descriptors": 0, "threads": 0, "malloc KiB": 8192, "Python blocks": 10_000}
MOST_RATIO = 15


def check(passed, text):
    print("ok    " if passed else "FAILED", text, flush=True)
    return passed


def check_fleet(ask, count):
    before, peak, began = ask("usage"), {}, time.monotonic()
    running = fleet.run(ask("port"), count, lambda: peak.update(ask("usage")))
    devices, habits = uvloop.run(asyncio.wait_for(running, FLEET_SECONDS))
    print(f"{count} devices for {time.monotonic() - began:.1f} s: {dict(Counter(habits))}")
    ledger = ask("ledger")
    missing = sum(max(each.acknowledged - ledger[each.number], 0) for each in devices)
    total = sum(each.acknowledged for each in devices)
    yield check(not missing, f"{total} replies, each on its own socket; {missing} frames missing")

    deadline = time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.5)
        left, after = ask("statistics"), ask("usage")
        if not left.devices and all(after[name] <= before[name] + SLACK[name] for name in SLACK):
            break
    for name in before:
        text = f"{name}: {before[name]} before, {peak[name]} with all in, {after[name]} after"
        if name in SLACK:
            yield check(after[name] <= before[name] + SLACK[name], text)
        else:
            print("      ", text)
    yield check(
        not (left.connections or left.devices or left.buffered_bytes or left.paused_connections),
        f"{left.connections} connections, {left.devices} devices, {left.buffered_bytes} bytes left",
    )
    timed_out = left.closes.get("write-timeout", 0)
    yield check(timed_out == habits.count("never_read"), f"closes: {left.closes}")


def check_scaling(port):
    with closing(Peer(port)) as peer:
        assert peer.ask(b"timer") == b"OK"

        def seconds(frames, size):
            data = (bytes(size) + b"\n") * frames
            began = time.perf_counter()
            peer.send_in_background(data)
            peer.read(frames)
            return time.perf_counter() - began

        frames = 1000
        while frames < 200_000 and seconds(frames, 16) < 0.05:  # Long enough to measure.
            frames *= 2
        for small, large in [
            ((frames, 16), (10 * frames, 16)),
            ((20, 1_000_000), (20, 10_000_000)),
        ]:
            rounds = [(seconds(*small), seconds(*large)) for _ in range(5)]
            short, long = map(min, zip(*rounds, strict=True))
            yield check(
                long / short <= MOST_RATIO,
                f"(frames, bytes) {small} in {short:.3f} s, {large} in {long:.3f} s: "
                f"{long / short:.1f} times",
            )


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--paradigm", choices=PARADIGMS, default=PARADIGMS[0])
    parser.add_argument("--devices", type=int, default=10_000)
    options = parser.parse_args()
    settings = {"paradigm": options.paradigm, "write_timeout": 3, "forget_after": 1}
    if options.paradigm == "thread-per-connection":
        settings["threads"] = 2 * options.devices  # A device that reconnects has two for a moment.

    raise_descriptor_limit()
    processes = multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    server = processes.Process(target=target.serve, args=(far_end, options.devices, settings))
    server.start()
    far_end.close()

    def ask(name):
        pipe.send(name)
        return pipe.recv()

    try:
        results = [*check_fleet(ask, options.devices), *check_scaling(ask("port"))]
        pipe.send(None)
        server.join(SETTLE_SECONDS)
        results.append(check(server.exitcode == 0, "the server stopped"))
    finally:
        server.kill()
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
