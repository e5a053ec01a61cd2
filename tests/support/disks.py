"""Run a program beside a file system that is small enough to fill."""

import shutil
import subprocess
import sys

import pytest

from support.waiting import PATIENCE

TAKE_THE_REST = """
import contextlib, os

def take_the_rest():
    with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    assert os.statvfs("disk").f_bavail == 0
"""


def run_with_small_disk(program, *arguments, cwd):
    """The folder `disk` has 16 MiB, and the program's take_the_rest() fills it."""
    (cwd / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=16m none disk && exec "$@"'
    on_own_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.call([*on_own_disk, "true"], cwd=cwd):
        pytest.skip("it needs a mount namespace, for a small file system")
    command = [*on_own_disk, sys.executable, "-c", TAKE_THE_REST + program, *arguments]
    subprocess.run(command, cwd=cwd, check=True, timeout=3 * PATIENCE)
