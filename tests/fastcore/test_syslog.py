"""Syslog() tells a sender's framing from its bytes, and one odd message costs no later one."""

import pytest

from bucketwheel.fastcore import FrameStream, FramingError, Syslog
from support.framer_models import bytewise, check, outcome


def before_the_close(framer, chunks):
    stream, frames = FrameStream(framer), []
    for chunk in chunks:
        stream.feed(chunk)
        frames += iter(stream.next_frame, None)
    return frames


WHILE_OPEN = {
    "NUL before LF": ("auto", b"<6>up\0\n<6>a\n<6>b\n", [b"<6>up", b"<6>a", b"<6>b"]),
    "NUL in the text": ("auto", b"<6>k=\0v\n<6>a\n", [b"<6>k=", b"v", b"<6>a"]),
    "NUL for one LF": ("auto", b"<6>a\n<6>b\0<6>c\n<6>d\n", [b"<6>a", b"<6>b", b"<6>c", b"<6>d"]),
    "a NUL sender's LF": ("auto", b"<6>a\0<3>b\n<0>c\n\0", [b"<6>a", b"<3>b\n<0>c\n"]),
    "LF in its first": ("auto", b"<3>a\nb\0<3>c\nd\0", [b"<3>a", b"b", b"<3>c\nd"]),
    "LF ends its first": ("auto", b"<3>a\n\0<3>b\0<3>c\nd\0", [b"<3>a", b"<3>b", b"<3>c\nd"]),
    "a count with no PRI": ("auto", b"4 <6>a3 b\nc\n1 d4 <6>e", [b"<6>a", b"b\nc", b"d", b"<6>e"]),
    "a count of 0": ("auto", b"4 <6>a0 4 <6>b", [b"<6>a", b"<6>b"]),
    "lines after counts": ("auto", b"4 <6>a<6>b\n12 volts\n", [b"<6>a", b"<6>b", b"12 volts"]),
    "less than is no PRI": ("auto", b"9 <2 bar\n<6>a\n", [b"9 <2 bar", b"<6>a"]),
    "nor after a big number": ("auto", b"7000000 <8000000>\n", [b"7000000 <8000000>"]),
    "a count within the PRI": ("auto", b"2 <6>a\n", [b"2 <6>a"]),
    "only LF": ("lf", b"<6>a\0<6>b\r\n4 <6>cd\n", [b"<6>a\0<6>b", b"4 <6>cd"]),
    "only counts": ("count", b"2 up3 a\0\n\n1 7", [b"up", b"a\0\n", b"7"]),
}


@pytest.mark.parametrize(("trailer", "stream", "frames"), WHILE_OPEN.values(), ids=WHILE_OPEN)
def test_messages_come_while_the_connection_is_open(trailer, stream, frames):
    for chunks in [stream], bytewise(stream):
        assert before_the_close(Syslog(trailer=trailer), chunks) == frames
    assert check("Syslog", {"trailer": trailer, "max_size": 1000}, [stream]) == (frames, 0)


def test_a_nul_anywhere_in_a_stream_of_lines_holds_nothing_back():
    stream = b"<6>fan on\n<6>fan at 9\r\n<6>fan off\n"
    for at in range(len(stream)):
        frames = before_the_close(Syslog(), [stream[:at], b"\0", stream[at:], b"<6>last\n"])
        assert b"".join(frames).replace(b"\r", b"") == b"".join(stream.splitlines()) + b"<6>last"
        assert len(frames) in (4, 5)


@pytest.mark.parametrize(
    ("trailer", "stream", "frames", "unfinished"),
    [
        ("auto", b"<6>a", [b"<6>a"], 0),
        ("auto", b"<6>a\n<6>b", [b"<6>a", b"<6>b"], 0),
        ("auto", b"<6>a\n21", [b"<6>a", b"21"], 0),
        ("auto", b"<6>a\0<6>b\n<6>c\n<6>d", [b"<6>a", b"<6>b", b"<6>c", b"<6>d"], 0),
        ("lf", b"<6>a\n<6>b", [b"<6>a", b"<6>b"], 0),
        ("nul", b"<6>a\0<6>b\nc", [b"<6>a", b"<6>b\nc"], 0),
        ("auto", b"9 <6>a", [], 6),
        ("auto", b"4 <6>a21", [b"<6>a"], 2),
        ("count", b"9 a", [], 3),
    ],
)
def test_a_clean_close_ends_a_message_unless_it_is_counted(trailer, stream, frames, unfinished):
    assert outcome(Syslog(trailer=trailer), bytewise(stream)) == (frames, unfinished)


def test_lines_that_wait_for_a_nul_are_released_at_the_limit():
    lines = [b"<6>line %d" % number for number in range(20)]
    stream = b"<6>first\0" + b"\n".join(lines) + b"\n"
    assert before_the_close(Syslog(max_size=50), bytewise(stream)) == [b"<6>first", *lines]


@pytest.mark.parametrize("stream", [b"<", b"12x", b"1" * 65])
def test_a_message_with_no_count_is_refused_where_all_are_counted(stream):
    with pytest.raises(FramingError, match="does not start with its length"):
        before_the_close(Syslog(trailer="count"), [b"1 a", stream])


def test_a_message_that_trickles_in_is_not_searched_again():
    """Searching from its start at each chunk would read 500 GB, and pass the time limit."""
    lines = 250_000
    chunks = [b"<6>a\0<6>", *[b"x" * 15 + b"\n"] * lines]
    frames, unfinished = outcome(Syslog(max_size=16 * lines + 3), chunks)
    assert (len(frames), unfinished) == (1 + lines, 0)
