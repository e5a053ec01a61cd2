"""Run the bucketwheel command as a user would, in a process of its own."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from support.waiting import PATIENCE

COMMAND = str(Path(sys.executable).with_name("bucketwheel"))
IN_OWN_GROUP = (
    sys.executable,
    "-c",
    "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])",
    COMMAND,
)


def environment(extra=None):
    """The developer's own settings must not reach a test."""
    own = {key: text for key, text in os.environ.items() if not key.startswith("BUCKETWHEEL_")}
    return own | (extra or {})


def run(*args, cwd, env=None):
    """Run a command that ends by itself."""
    return subprocess.run(
        [COMMAND, *map(str, args)],
        cwd=cwd,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class Running:
    """A command in progress. `output` gathers stdout and stderr together."""

    def __init__(self, process):
        self.process = process
        self.output = ""
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def port(self):
        return int(self.expect(r"listening on \S+:(\d+)\n")[1])

    def expect(self, pattern):
        """Wait until the output matches, and return the match."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.output), PATIENCE)
            match = re.search(pattern, self.output)
        assert match, f"{pattern!r} is not in:\n{self.output}"
        return match

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def wait(self):
        """Return the exit status, once all the output is in."""
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def _read(self):
        for line in self.process.stdout:
            with self._changed:
                self.output += line
                self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()


@contextmanager
def running(*args, cwd, env=None, command=(COMMAND,), pass_fds=()):
    """Start a command, and kill it on leaving if it has not ended."""
    with subprocess.Popen(
        [*command, *map(str, args)],
        cwd=cwd,
        env=environment(env),
        pass_fds=pass_fds,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        started = Running(process)
        try:
            yield started
        finally:
            started.stop(signal.SIGKILL)


@contextmanager
def serving(*args, **options):
    """Start `bucketwheel serve` on a free port, and wait until it listens."""
    with running("serve", *args, "--port", 0, **options) as server:
        server.expect("listening on")
        yield server
