"""The types of flags that all the commands share. Each command checks the ranges."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

from cyclopts import Parameter, Token

from bucketwheel.clients.units import SECONDS_IN, Units

QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) *(\D*)")

Converter = Callable[[type, Sequence[Token]], float]


def _quantity(expected: str, units: Units, *, whole: bool = False) -> Converter:
    scales = {"": 1, **units}

    def convert(_: type, tokens: Sequence[Token]) -> float:
        match = QUANTITY.fullmatch(tokens[0].value.strip().lower())
        if match and match[2] in scales:
            number = Decimal(match[1]) * scales[match[2]].numerator / scales[match[2]].denominator
            if not whole:
                return float(number)
            if number == int(number):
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
