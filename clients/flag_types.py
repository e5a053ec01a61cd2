"""The types of flags that all the commands share. Each command checks the ranges."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Annotated

from cyclopts import Parameter, Token

from bucketwheel.clients.units import SECONDS_IN, Units, quantity

Converter = Callable[[type, Sequence[Token]], float]


def _quantity(expected: str, units: Units, *, whole: bool = False) -> Converter:
    def convert(_: type, tokens: Sequence[Token]) -> float:
        with suppress(ValueError, OverflowError):
            number = quantity(tokens[0].value, units)
            if not whole:
                return float(number)
            if number.denominator == 1:
                return int(number)
        raise ValueError(f"it must be {expected}")

    return convert


_rate = _quantity("a number of arrivals a second, such as 250 or 0.5", {"/s": 1})
_time = _quantity("a time such as 500ms, 1m or 0.02 (in us, ms, s, m, h or d)", SECONDS_IN)
_share = _quantity("a share such as 0.01 or 1%", {"%": Fraction(1, 100)})
_count = _quantity("a whole number", {}, whole=True)

Rate = Annotated[float, Parameter(converter=_rate, metavar="RATE")]
Time = Annotated[float, Parameter(converter=_time, metavar="TIME")]
Share = Annotated[float, Parameter(converter=_share, metavar="SHARE")]
Count = Annotated[int, Parameter(converter=_count, metavar="N")]
Switch = Annotated[bool, Parameter(negative=False)]
