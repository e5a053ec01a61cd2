import pytest

from bucketwheel.fastcore import MLLP, Framer, FrameStream, LengthField, Lines
from bucketwheel.loadtest.compare.frames import after_login, fitted, parse, read
from bucketwheel.loadtest.compare.results import CannotCompare
from bucketwheel.loadtest.load import for_device


@pytest.mark.parametrize(
    "saved",
    [b"a 1\nb\n", b"a 1\nb", b"\xef\xbb\xbfa 1\r\nb\r\n", b"a 1\rb\r", b"\na 1\n \t\nb\n\n"],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "frames").write_bytes(saved)
    assert read(tmp_path / "frames", is_hex=False) == [b"a 1", b"b"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("00".encode("utf-16"), "not UTF-8"),
        ("00".encode("utf-16-le"), "not UTF-8"),
        (b"\n\n", "no frames"),
        (b"00\n\n0g\n", "line 3"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, saved, cause):
    (tmp_path / "frames").write_bytes(saved)
    with pytest.raises(CannotCompare, match=cause):
        read(tmp_path / "frames", is_hex=True)


def test_hex_with_a_padded_number():
    assert for_device(parse("00 04{device:03}Ff", "it", is_hex=True), 7) == b"\0\x04007\xff"


@pytest.mark.parametrize(
    ("framing", "typed", "wire"),
    [
        (Lines(), b"a", b"a\n"),
        (Lines(), b"a\n", b"a\n"),
        (MLLP(), b"a", b"\x0ba\x1c\r"),
        (LengthField(), b"\0\1a", b"\0\1a"),
    ],
)
def test_markers_are_added_only_if_missing(framing, typed, wire):
    assert FrameStream(framing).encode(fitted(typed, {0: framing})) == wire


@pytest.mark.parametrize(
    ("framing", "typed"), [(Lines(), b"a\nb"), (LengthField(), b"\0\1{device}")]
)
def test_what_is_not_one_frame_for_every_device_is_refused(framing, typed):
    with pytest.raises(CannotCompare, match="not exactly one frame"):
        fitted(typed, {0: framing, 10: framing})


class Signed(Framer):
    """Lines that must each start with the first."""

    name = None

    def split(self, data, eof):
        line = bytes(data[: data.index(b"\n")])
        self.name = self.name or line
        if not line.startswith(self.name):
            raise ValueError("another device's line")
        return line, len(line) + 1

    def encode(self, frame):
        return frame + b"\n"


def test_each_devices_frames_are_checked_after_its_own_login():
    framing = Signed()
    framers = {number: after_login(framing, b"d%d" % number) for number in (0, 7)}
    assert framing.name is None
    assert fitted(b"d{device} t=1", framers) == b"d{device} t=1"
    with pytest.raises(CannotCompare, match="not exactly one frame"):
        fitted(b"d0 t=1", framers)
