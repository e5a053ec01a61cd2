"""The units of times and sizes, which settings and the flags of every command share."""

import re
from collections.abc import Mapping
from decimal import Decimal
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
# For the age of a reading. There is no month, since its m would pass for minutes.
SECONDS_IN_AGE: Units = {**SECONDS_IN, "w": 7 * 86400, "y": 365 * 86400}
MINUTES_OR_MONTHS = "30min for minutes, or 180d for six months"

QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) *(\D*)")


def quantity(text: str, units: Units) -> Fraction:
    """Read a number, scaled by its unit if it has one, in any letter case. Raises ValueError."""
    scales = {"": 1} | {unit.lower(): scale for unit, scale in units.items()}
    match = QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in scales:
        raise ValueError(text)
    return Fraction(Decimal(match[1])) * scales[match[2]]
