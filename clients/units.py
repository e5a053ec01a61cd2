"""The units of times and sizes, which settings and the flags of every command share."""

from collections.abc import Mapping
from fractions import Fraction

Units = Mapping[str, int | Fraction]

BYTES_IN = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SECONDS_IN: Units = {
    "us": Fraction(1, 10**6),
    "ms": Fraction(1, 1000),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
