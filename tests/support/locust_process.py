"""Run `bucketwheel locust`, in a process of its own since locust patches whichever imports it."""

import subprocess
from contextlib import contextmanager

from support.process import COMMAND

LOCUSTFILE = None  # The shipped one, which needs no flag.


@contextmanager
def locust(folder, locustfile, port, *flags):
    command = [COMMAND, "locust", *(["-f", locustfile] if locustfile else [])]
    command += ["--host", f"tcp://127.0.0.1:{port}", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()
            if process.returncode is None:
                process.communicate()  # locust can hang if its last words meet a closed pipe.
