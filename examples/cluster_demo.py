"""One etcd member and three nodes on loopback, until Ctrl-C. `make cluster-demo` runs this.

Arguments go to each node's `bucketwheel serve`, so name an app to run that and not the collector.
"""

import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

FOLDER = Path("bucketwheel-data")
NAMES = "a", "b", "c"
ADVICE = """
Three nodes are running. Try, in another terminal:
  . .venv/bin/activate
  bucketwheel cluster
  printf 'HELLO meter-1\\nt=21.5\\n' | nc -N 127.0.0.1 {ports[1]}
  bucketwheel simulate --port {ports[2]} --devices 100 --seconds 60 &
  bucketwheel job submit command text=PING --devices 'sim-*' --wait
  kill -9 {pid}    # node a; within its lease of 10 s, another leads
Ctrl-C stops them all."""


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    # In a session of its own, so that Ctrl-C does not end etcd before the nodes have left.
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def etcd_command(url: str, peer_url: str) -> list[str]:
    return [
        "etcd",
        f"--data-dir={FOLDER / 'etcd'}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        "--auto-compaction-retention=10m",
    ]


def port_of(node: subprocess.Popen[bytes], log: Path) -> str:
    while True:
        text = log.read_text(errors="replace")
        for line in text.splitlines(keepends=True):
            if "listening on" in line and line.endswith("\n"):
                return line.rpartition(":")[2].strip()
        if node.poll() is not None:
            sys.exit(f"A node did not start. See also {FOLDER / 'etcd.log'}.\n{text}")
        time.sleep(0.05)


def main(arguments: list[str]) -> None:
    if not shutil.which("etcd"):
        sys.exit("etcd is not on the PATH. On Debian it is in the package etcd-server.")
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    url, peer_url = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    with suppress(KeyboardInterrupt), ExitStack() as started:
        started.enter_context(running(etcd_command(url, peer_url), FOLDER / "etcd.log"))
        print(f"etcd is at {url}", flush=True)
        pids, ports = [], []
        for name in NAMES:
            serve = ["serve", *arguments, "--etcd", url, "--node-name", name]
            log = FOLDER / f"{name}.log"
            node = started.enter_context(
                running([sys.executable, "-m", "bucketwheel", *serve], log)
            )
            pids.append(node.pid)
            ports.append(port_of(node, log))
            print(f"bucketwheel {' '.join(serve)}    # port {ports[-1]}, log in {log}", flush=True)
        print(ADVICE.format(ports=ports, pid=pids[0]), flush=True)
        signal.pause()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    main(sys.argv[1:])
