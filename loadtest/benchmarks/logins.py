"""A storm of logins on a cluster: python -m bucketwheel.loadtest.benchmarks.logins --etcd URL,...

Every device logs in at once on one node, sends a frame and waits for its reply. Then they all hang
up and do the same on a second node, which has to get each from the first. The nodes run on
loopback, under a new prefix.
"""

import asyncio
import secrets
import sys
import time

import psutil
import uvloop

from bucketwheel.clients.descriptors import raise_descriptor_limit
from bucketwheel.loadtest.launch import launch_server
from bucketwheel.server import Accept, App

DEVICES = 10_000
PATIENCE_SECONDS = 120
CONNECTING_AT_ONCE = 2000  # More would overflow the OS queue, and time its retries instead.

app = App()
app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))
app.message(lambda device, frame: frame)


async def visit(number: int, port: int, connecting: asyncio.Semaphore) -> asyncio.StreamWriter:
    async with connecting:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"meter-%d\nreading\n" % number)
    if (replies := await reader.readuntil(b"reading\n")) != b"OK\nreading\n":
        sys.exit(f"A wrong reply: {replies!r}")
    return writer


async def storm(what: str, port: int) -> None:
    connecting, started = asyncio.Semaphore(CONNECTING_AT_ONCE), time.monotonic()
    async with asyncio.timeout(PATIENCE_SECONDS):
        sockets = await asyncio.gather(*(visit(n, port, connecting) for n in range(DEVICES)))
    print(f"{DEVICES:,} {what}: {time.monotonic() - started:.1f} s")
    for each in sockets:
        each.close()


def used(pid: int) -> tuple[int, float]:
    process = psutil.Process(pid)
    return process.memory_info().rss, sum(process.cpu_times()[:2])


def main(flags: list[str]) -> None:
    raise_descriptor_limit()
    node = f"{__spec__.name}:app", *flags, f"--etcd-prefix=benchmark-{secrets.token_hex(4)}"
    with (
        launch_server(*node, "--node-name=a") as first,
        launch_server(*node, "--node-name=b") as second,
    ):
        before = {
            "its node": (first.process.pid, *used(first.process.pid)),
            "another": (second.process.pid, *used(second.process.pid)),
        }
        uvloop.run(storm("first logins", first.port))
        for who, (pid, had_bytes, had_seconds) in before.items():
            size, seconds = used(pid)
            print(
                f"  each costs {who} {(size - had_bytes) / DEVICES:,.0f} bytes "
                f"and {(seconds - had_seconds) / DEVICES * 1e6:.0f} µs of CPU"
            )
        uvloop.run(storm("logins that take over from another node", second.port))


if __name__ == "__main__":
    if not any(flag.startswith("--etcd") for flag in sys.argv[1:]):
        sys.exit("Give --etcd URL,...: an etcd that it may write to.")
    main(sys.argv[1:])
