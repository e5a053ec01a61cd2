"""The simulated devices alone: their routes, their ids, and how strictly they read replies."""

import math
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from bucketwheel.clients.protocols import DEVICES
from bucketwheel.clients.protocols.route import CITIES, Route
from bucketwheel.clients.protocols.tracker import in_minutes
from bucketwheel.fastcore import FrameStream, FramingError


@pytest.mark.parametrize("city", range(len(CITIES)))
def test_a_route_stays_in_its_city_and_moves_at_the_speed_that_it_reports(city):
    route = Route(city, Random(city))
    fixes = [route.next_fix() for _ in range(5000)]
    for before, after in pairwise(fixes):
        north = (after.latitude - before.latitude) * 111_195
        east = (
            (after.longitude - before.longitude) * 111_195 * math.cos(math.radians(after.latitude))
        )
        assert after.time == before.time + 1
        assert abs(math.hypot(north, east) * 3.6 - after.speed) < 0.01
        assert abs(after.speed - before.speed) <= 7
        assert math.dist((after.latitude, after.longitude), CITIES[city][:2]) < 0.3
    assert {fix.ignition for fix in fixes} == {True, False}


def test_minutes_that_round_to_sixty_carry_into_the_degrees():
    fix = replace(Route(0, Random()).next_fix(), latitude=-51.9999999, longitude=0.125)
    assert in_minutes(fix) == ("5200.0000", "S", "00007.5000", "E")


@pytest.mark.parametrize("kind", DEVICES.values())
def test_no_two_reports_or_ids_are_alike(kind):
    devices = [kind(number, prefix=prefix, seed=1) for number in range(4) for prefix in "ab"]
    assert len({device.id for device in devices}) == len(devices)
    for device in devices:
        assert len({tuple(device.report().exchanges) for _ in range(100)}) == 100


def test_a_jt808_reply_must_pass_its_check_byte():
    stream = FrameStream(DEVICES["jt808"].framing)
    reply = bytes.fromhex("7e800100050123456789010000007d02020000707e")
    stream.feed(reply + reply.replace(b"\x70", b"\x71"))
    assert stream.next_frame().hex() == "8001" + "012345678901" + "007e020000"
    with pytest.raises(FramingError):
        stream.next_frame()


@pytest.mark.parametrize(("code", "is_right"), [("AA|1", True), ("AR|1", False), ("AA|12", False)])
def test_an_hl7_reply_must_accept_this_very_message(code, is_right):
    device = DEVICES["hl7"](7)
    stream = FrameStream(device.framing)
    stream.feed(f"\vMSH|^~\\&|LIS|LAB|sim-7|LAB|2026||ACK|9|P|2.5.1\rMSA|{code}\r\x1c\r".encode())
    assert (stream.next_frame() == device.report().exchanges[0].reply) == is_right
