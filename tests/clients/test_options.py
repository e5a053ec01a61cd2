import math

import pytest

from bucketwheel.clients import Backoff, BlockingClient, Login
from bucketwheel.fastcore import Lines


@pytest.mark.parametrize(("failures", "ceiling"), [(1, 1), (2, 2), (3, 4), (4, 5), (10**6, 5)])
def test_delays_spread_below_a_ceiling_that_doubles(failures, ceiling):
    delays = [Backoff(first=1, longest=5).delay(failures) for _ in range(1000)]
    assert 0 <= min(delays) < 0.1 * ceiling
    assert 0.9 * ceiling < max(delays) <= ceiling


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("host", ""),
        ("host", "127.0.0.1:7450"),
        ("host", "a..b"),
        ("port", 0),
        ("port", "7450"),
        ("timeout", 0),
        ("timeout", math.nan),
        ("login", b"HELLO d"),
        ("framing", Lines),
        ("tls", True),
        ("server_hostname", "name.test"),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        BlockingClient(**{"host": "127.0.0.1", "port": 1, name: value})


def test_a_device_id_cannot_carry_a_second_line():
    with pytest.raises(ValueError, match="line ending"):
        BlockingClient("127.0.0.1", 1, login=Login.hello("d\nreading"))
