"""The values of `plan`'s flags, as people type them. The model checks their ranges."""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Annotated

from cyclopts import Parameter, Token

QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) *(\D*)")
SECONDS_IN = {"us": "1e-6", "ms": "1e-3", "s": "1", "m": "60", "min": "60", "h": "3600"}

Converter = Callable[[type, Sequence[Token]], float]


def _quantity(expected: str, units: Mapping[str, str], *, whole: bool = False) -> Converter:
    scales = {"": "1", **units}

    def convert(_: type, tokens: Sequence[Token]) -> float:
        match = QUANTITY.fullmatch(tokens[0].value.strip().lower())
        if match and match[2] in scales:
            number = Decimal(match[1]) * Decimal(scales[match[2]])
            if not whole:
                return float(number)
            if number == int(number):
                return int(number)
        raise ValueError(f"it must be {expected}")

    return convert


_rate = _quantity("a number of arrivals a second, such as 250 or 0.5", {"/s": "1"})
_time = _quantity("a time such as 20ms or 0.02 (in us, ms, s, m or h)", SECONDS_IN)
_share = _quantity("a share such as 0.01 or 1%", {"%": "0.01"})
_count = _quantity("a whole number", {}, whole=True)

Rate = Annotated[float | None, Parameter(converter=_rate, metavar="RATE")]
Time = Annotated[float | None, Parameter(converter=_time, metavar="TIME")]
Share = Annotated[float | None, Parameter(converter=_share, metavar="SHARE")]
Count = Annotated[int | None, Parameter(converter=_count, metavar="N")]
Switch = Annotated[bool, Parameter(negative=False)]
