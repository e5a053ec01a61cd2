"""Run locust in a process of its own, since it patches whichever one imports it."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import bucketwheel.loadtest

LOCUSTFILE = Path(bucketwheel.loadtest.__file__).with_name("locustfile.py")


@contextmanager
def locust(folder, locustfile, port, *flags):
    command = [sys.executable, "-m", "locust", "-f", locustfile, "--web-host", "127.0.0.1"]
    command += ["--host", f"tcp://127.0.0.1:{port}", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()
            if process.returncode is None:
                process.communicate()  # locust can hang if its last words meet a closed pipe.
