"""Every protocol on changed frames. `make fuzz` searches for longer, and is steered by coverage."""

import contextlib
import random

import pytest

from bucketwheel.server.protocols import NAMES
from support.protocol_fuzzing import check, check_readings, mended, protocol, samples
from support.protocols import mutations


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_frame_is_damaged_or_can_be_stored(name):
    pick, decoded = random.Random(name), 0
    for data in mutations(samples(name), 600, pick):
        cuts = [pick.randrange(1000) for _ in range(pick.randrange(4))]
        try:
            readings = check(name, data, cuts)
        except Exception as error:
            error.add_note(f"check({name!r}, {data!r}, {cuts})")
            raise
        decoded += any(each.kind != "unknown" for each in readings)
    assert decoded > 60, "too few inputs get past the checksum to test the decoder"


@pytest.mark.parametrize("name", NAMES)
def test_no_hook_raises_on_a_changed_frame(gateway, caplog, name):
    server, pick = gateway(protocol(name).app()), random.Random(name)
    for _ in range(8):
        frames = [mended(name, each) for each in mutations(samples(name), 15, pick)]
        with contextlib.suppress(OSError):  # A stream that cannot be framed may be closed early.
            server.converse(samples(name)[0] + b"".join(frames))
    server.close()
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == []
    check_readings(name, server.readings(at_least=1))


@pytest.mark.parametrize("name", ["queclink", "h02", "gps103", "tk103", "wialon", "syslog"])
def test_no_hook_raises_on_a_changed_datagram(gateway, caplog, name):
    server = gateway(protocol(name).app(), transport="udp")
    peer, changed = server.connect_udp(), mutations(samples(name), 120, random.Random(name))
    for first, second in zip(changed, changed, strict=True):
        peer.send(mended(name, first + second))
    server.readings(at_least=1)
    server.close()
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == []
    check_readings(name, server.readings())
