import random
from datetime import UTC, datetime

import pytest

from bucketwheel.server.protocols.fields import degrees, integer, kmh, number, present, timestamp


@pytest.mark.parametrize(
    ("text", "side", "expected"),
    [
        ("5130.0000", "N", 51.5),
        ("00007.5000", "W", -0.125),
        ("07.5000", "E", 0.125),
        (" 8415.3", "S", -84.255),
        ("730", "N", 7.5),
        ("5130.000060", "N", 51.500001),
    ],
)
def test_degrees_have_any_width(text, side, expected):
    assert degrees(text, side) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("text", ["", ".", "-5130.0", "51 30", "1.2.3", "1e3", "9" * 30, "\u0663"])
def test_what_is_no_coordinate_is_refused(text):
    with pytest.raises(ValueError, match="is no coordinate"):
        degrees(text, "N")


@pytest.mark.parametrize("side", ["", "NS", "X"])
def test_a_coordinate_needs_its_hemisphere(side):
    with pytest.raises(ValueError, match="is no coordinate"):
        degrees("5130.0000", side)


def test_numbers_are_those_that_float_gives():
    pick = random.Random(1)
    for _ in range(2000):
        text = f"{pick.uniform(-1e5, 1e5):{pick.choice(['', '+', '12'])}.{pick.randrange(9)}f}"
        assert number(text) == float(text)


@pytest.mark.parametrize("text", ["", " ", "-", "NA", "nan", "inf", "1_0", "5%", "9" * 400, "\0"])
def test_an_odd_number_is_none(text):
    assert number(text) is integer(text) is kmh(text) is None


def test_integers_fit_64_bits():
    assert [integer(" 12"), integer("fF", 16), integer("f"), integer("1.0")] == [
        12,
        255,
        None,
        None,
    ]
    assert integer(str(2**63 - 1)) == 2**63 - 1
    assert integer(str(2**63)) is None


def test_knots_become_kmh():
    assert kmh("019.44") == 36.003


def test_times_are_those_that_datetime_gives():
    pick = random.Random(1)
    for _ in range(5000):
        year = pick.choice([1970, 2000, 2024, 2100, 2400, pick.randrange(1970, 3000)])
        parts = [year, *(pick.randrange(limit) for limit in (14, 33, 25, 61, 61))]
        try:
            expected = datetime(*parts, tzinfo=UTC).timestamp()
        except ValueError:
            expected = None
        digits = "".join(f"{part:02}" for part in parts)
        assert timestamp(digits[:8], digits[8:]) == expected, digits


def test_short_years_days_first_and_fractions():
    assert timestamp("240506", "070809.25") == 1714979289.25
    assert timestamp("060524", "070809.", day_first=True) == 1714979289
    for date, clock in [
        ("", ""),
        ("000000", "000000"),
        ("2x0506", "070809"),
        ("240506", "0708099"),
    ]:
        assert timestamp(date, clock) is None


def test_present_keeps_zero_and_false():
    assert present(a=0, b=None, c=False) == {"a": 0, "c": False}
