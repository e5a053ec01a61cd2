"""What a simulated laboratory analyser measures. No patient is real."""

from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random
from typing import NamedTuple

# The code, the unit, and the reference range.
TESTS = (
    ("GLU", "mmol/L", 3.9, 5.8),
    ("NA", "mmol/L", 135.0, 145.0),
    ("CREA", "umol/L", 60.0, 110.0),
)


class Measurement(NamedTuple):
    test: str
    value: str
    unit: str
    range: str
    flag: str


@dataclass(frozen=True)
class Specimen:
    id: str
    patient: str
    utc: datetime
    measurements: tuple[Measurement, ...]


def analyse(serial: int, random: Random) -> Specimen:
    def measure(test: str, unit: str, low: float, high: float) -> Measurement:
        value = round(random.gauss((low + high) / 2, (high - low) / 3), 1)
        flag = "L" if value < low else "H" if value > high else "N"
        return Measurement(test, str(value), unit, f"{low:g}-{high:g}", flag)

    patient, now = f"P{random.randrange(10**6):06}", datetime.now(UTC).replace(microsecond=0)
    return Specimen(f"S{serial:06}", patient, now, tuple(measure(*test) for test in TESTS))
