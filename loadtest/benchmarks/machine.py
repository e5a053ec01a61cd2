"""Describe the hardware and software that a run used."""

import os
import platform
import re
import ssl
import subprocess
import timeit
from importlib.metadata import version
from pathlib import Path

import psutil

from bucketwheel.loadtest.benchmarks.handlers import compute

LIBRARIES = ("uvloop", "trio", "Twisted", "gevent")
GIL_CHECK = """
import platform, sys, bucketwheel.loadtest.benchmarks.apps
if getattr(sys, "_is_gil_enabled", lambda: True)():
    sys.exit("its GIL is on")
print(platform.python_version())
"""


def describe_machine() -> str:
    cpus = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpus)
    cores = f"{len(os.sched_getaffinity(0))}{' virtual' * ('hypervisor' in cpus)} cores"
    kernel = ".".join(platform.release().split(".")[:2])
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return (
        f"{model[1] if model else platform.machine()}, {cores}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {kernel}. "
        f"CPython {platform.python_version()}, {' '.join(ssl.OPENSSL_VERSION.split()[:2])}, "
        f"{libraries}. The computing handler takes {_compute_microseconds():.0f} µs."
    )


def describe_free_threaded(python: str) -> str:
    """Raise ValueError unless it can run the apps with the GIL off."""
    check = subprocess.run([python, "-c", GIL_CHECK], capture_output=True, text=True, check=False)
    if check.returncode:
        raise ValueError(
            f"{python} must be a free-threaded Python with this Bucketwheel installed, as "
            f"`make test-free-threaded` leaves in .venv-3.14t:\n{check.stderr.strip()}"
        )
    return f'The "no GIL" rows ran on free-threaded CPython {check.stdout.strip()}.'


def _compute_microseconds() -> float:
    return min(timeit.repeat(lambda: compute(b""), number=100, repeat=20)) / 100 * 1e6
