"""Each built-in framer matches its model however the bytes are split, and keeps its limits."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketwheel import fastcore
from bucketwheel.fastcore import (
    MLLP,
    Delimited,
    FixedSize,
    FrameStream,
    FramingError,
    LengthField,
    Syslog,
)
from support.framer_models import MODELS, bytewise, check, draw_options, outcome, split_at

PIECES = {
    "Lines": [b"a", b"\r", b"\n"],
    "Delimited": [b"a", b"#", b"##", b"\0", b"\r\n"],
    "FixedSize": [b"a", b"\0", b"bcd"],
    "LengthField": [b"\0", bytes(3), b"\x01", b"\x02", b"\x03", b"\x07", b"\xff"],
    "MLLP": [b"a", b"\x0b", b"\x1c", b"\r", b"\x1c\r"],
    "Syslog": [b"a", b"0", b"2", b" ", b"<", b"<1>", b"<1>", b"4 <1>", b">", b"\r", b"\n", b"\0"],
}


@pytest.mark.parametrize("name", MODELS)
@given(random=st.randoms(use_true_random=True))
def test_frames_match_the_model_however_they_arrive(name, random):
    for _ in range(10):
        options = draw_options(name, random.choice)
        data = b"".join(random.choices(PIECES[name], k=random.randrange(40)))
        cuts = random.choices(range(len(data) + 1), k=3)
        whole = check(name, options, split_at(data, cuts))
        assert outcome(copy.deepcopy(getattr(fastcore, name)(**options)), bytewise(data)) == whole


@given(
    bodies=st.lists(st.binary(max_size=200), max_size=4),
    size=st.integers(1, 8),
    byteorder=st.sampled_from(["big", "little"]),
)
def test_length_fields_of_every_size_and_order(bodies, size, byteorder):
    frames = [b"~." + len(body).to_bytes(size, byteorder) + body + b"crc" for body in bodies]
    framer = LengthField(
        offset=2, size=size, byteorder=byteorder, trailer=3, magic=(0, b"~"), keepalive=b"PING"
    )
    assert outcome(framer, bytewise(b"PING".join(frames))) == (frames, 0)


@pytest.mark.parametrize(
    ("framer", "stream", "frames"),
    [
        (Delimited(b"##"), b"a##b#c####", [b"a", b"b#c", b""]),
        (Delimited(b"##", tail="deliver"), b"a##b#", [b"a", b"b#"]),
        (Delimited(b"##", max_size=2), b"ab##", [b"ab"]),
        (FixedSize(3), b"abcdef", [b"abc", b"def"]),
        (LengthField(size=1, trailer=-1), b"\x03ab\x01", [b"\x03ab", b"\x01"]),
        (LengthField(max_size=4), b"\0\x02ab\0\0", [b"\0\x02ab", b"\0\0"]),
        (MLLP(max_size=3), b"x\x0ba\x0bb\x1cc\x1c\r", [b"b\x1cc"]),
        (Syslog(max_size=3), b"<1>\r\n3 <2>", [b"<1>", b"<2>"]),
        (Syslog(trailer="nul"), b"<1>a\nb\0" + b"5 <2>\0c", [b"<1>a\nb", b"<2>\0c"]),
        (Syslog(), b"\0<1>a\n\0<2>b\n", [b"<1>a", b"<2>b"]),
        (Syslog(), b"<1>a\0<2>b\r\n", [b"<1>a", b"<2>b"]),
    ],
)
def test_known_streams(framer, stream, frames):
    assert outcome(framer, [stream]) == outcome(framer, bytewise(stream)) == (frames, 0)


@pytest.mark.parametrize(
    ("framer", "stream", "cause"),
    [
        (Delimited(b"##", max_size=2), b"abc", "limit of 2 bytes"),
        (LengthField(max_size=4), b"\0\x03", "length of 3 is longer"),
        (LengthField(size=8, trailer=4), b"\xff" * 8, f"length of {2**64 - 1} is longer"),
        (LengthField(trailer=-2), b"\0\x01", "shorter than its own header"),
        (LengthField(offset=4, magic=(1, b"AB")), b".G", "magic bytes at offset 1"),
        (MLLP(max_size=2), b"\x0babc", "limit of 2 bytes"),
        (Syslog(max_size=9), b"10 <1>", "limit of 9 bytes"),
        (Syslog(trailer="count", max_size=9), b"10 ", "limit of 9 bytes"),
        (Syslog(), b"%d <1>" % (2**64 + 1), "limit"),
        (Syslog(max_size=2), b"<1>", "limit of 2 bytes"),
    ],
)
def test_a_bad_frame_is_refused_at_the_first_byte_that_shows_it(framer, stream, cause):
    frames = FrameStream(framer)
    frames.feed(stream[:-1])
    assert frames.next_frame() is None
    frames.feed(stream[-1:])
    with pytest.raises(FramingError, match=cause):
        frames.next_frame()


@pytest.mark.parametrize(
    ("framer", "wire"),
    [
        (Delimited(b"##"), b"ok##"),
        (FixedSize(5), b"ok"),
        (LengthField(), b"ok"),
        (MLLP(), b"\x0bok\x1c\r"),
        (Syslog(), b"ok\n"),
        (Syslog(trailer="nul"), b"ok\0"),
        (Syslog(trailer="lf"), b"ok\n"),
        (Syslog(trailer="count"), b"2 ok"),
    ],
)
def test_encode(framer, wire):
    assert framer.encode(b"ok") == wire


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Delimited, {"delimiter": b""}),
        (Delimited, {"delimiter": ";"}),
        (Delimited, {"delimiter": bytes(65)}),
        (Delimited, {"tail": "keep", "delimiter": b";"}),
        (FixedSize, {"size": 0}),
        (FixedSize, {"max_size": 4, "size": 5}),
        (LengthField, {"offset": -1}),
        (LengthField, {"size": 9}),
        (LengthField, {"byteorder": "network"}),
        (LengthField, {"trailer": b"\r\n"}),
        (LengthField, {"magic": b"~~"}),
        (LengthField, {"magic": (0, b"")}),
        (LengthField, {"keepalive": 0xFF}),
        (LengthField, {"keepalive": b"\0", "magic": (0, b"\0\0")}),
        (LengthField, {"max_size": 5, "offset": 4}),
        (MLLP, {"max_size": 0}),
        (Syslog, {"trailer": b"\0"}),
    ],
)
def test_a_bad_option_is_named(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(**options)
