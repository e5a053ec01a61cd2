"""Lines and FrameStream give the same frames however the bytes are split."""

import copy
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketwheel.fastcore import Framer, FrameStream, FramingError, Lines, Raw

texts = st.lists(st.sampled_from([b"\r", b"\n", b"\r\n", b"a", b"bc", b"\0", b"\xff"])).map(
    b"".join
)


@st.composite
def chunked(draw, streams=texts):
    data = draw(streams)
    cuts = sorted(draw(st.lists(st.integers(0, len(data)))))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


def frames_of(stream, chunks):
    for chunk in chunks:
        stream.feed(chunk)
        yield from iter(stream.next_frame, None)


class SplitInPython(Lines):
    """Goes through the adapter that every framer written in Python uses."""

    def split(self, data, eof):
        return super().split(data, eof)


@pytest.mark.parametrize("framer", [Lines, SplitInPython])
@given(chunks=chunked())
def test_lines_match_splitlines_however_they_arrive(framer, chunks):
    data = b"".join(chunks)
    expected = data.splitlines()
    tail = b"" if data.endswith((b"\r", b"\n")) or not data else expected.pop()
    stream = FrameStream(framer())
    assert list(frames_of(stream, chunks)) == expected
    assert stream.next_frame(eof=True) is None
    assert stream.unfinished == len(tail)


@given(chunks=chunked())
def test_tail_deliver_adds_the_last_line_at_the_end_only(chunks):
    stream = FrameStream(Lines(tail="deliver"))
    frames = list(frames_of(stream, chunks))
    frames += iter(lambda: stream.next_frame(eof=True), None)
    assert frames == b"".join(chunks).splitlines()
    assert stream.unfinished == 0


@given(chunks=chunked(), limit=st.integers(1, 6))
def test_the_limit_does_not_depend_on_how_lines_arrive(chunks, limit):
    every_line = b"".join(chunks).splitlines()
    allowed = list(itertools.takewhile(lambda line: len(line) <= limit, every_line))
    stream = FrameStream(Lines(max_size=limit, tail="deliver"))
    frames, refused = [], False
    try:
        for frame in frames_of(stream, chunks):
            frames.append(frame)
        frames += iter(lambda: stream.next_frame(eof=True), None)
    except FramingError:
        refused = True
    assert (frames, refused) == (allowed, allowed != every_line)


def test_a_line_is_refused_at_the_first_byte_past_the_limit():
    stream = FrameStream(Lines())
    assert list(frames_of(stream, [bytes(1 << 20)])) == []
    stream.feed(b"x")
    with pytest.raises(FramingError, match="1048576"):
        stream.next_frame()


def test_a_line_is_delivered_at_its_cr():
    assert list(frames_of(FrameStream(Lines()), [b"reading\r"])) == [b"reading"]


def test_streams_that_share_a_framer_do_not_share_a_position():
    framer = Lines()
    first, second = FrameStream(framer), FrameStream(framer)
    assert list(frames_of(first, [b"a\r"])) == [b"a"]
    assert list(frames_of(second, [b"\n"])) == [b""]
    assert list(frames_of(first, [b"\n"])) == []


def test_replies_get_a_line_feed_unless_raw():
    stream = FrameStream(Lines())
    assert [stream.encode(b"OK"), stream.encode(Raw(b"OK"))] == [b"OK\n", b"OK"]


def test_a_copy_keeps_its_options():
    framer = copy.deepcopy(Lines(max_size=4, tail="deliver"))
    assert (framer.max_size, framer.split(b"last", True)) == (4, (b"last", 4))


@pytest.mark.parametrize("options", [{"max_size": 0}, {"max_size": 1.5}, {"tail": "keep"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Lines(**options)


class Counted(Framer):
    """One length byte, then that many bytes. Each frame is numbered, to show the framer's state."""

    max_size = 8

    def __init__(self):
        self.numbers = [0]

    def split(self, data, eof):
        end = 1 + data[0]
        if len(data) < end:
            return None, 0
        self.numbers[0] += 1
        return b"%d" % self.numbers[0] + data[1:end], end


@given(chunks=chunked(st.just(b"\x02ab\x00\x03\r\n\0")))
def test_each_stream_gets_its_own_copy_of_a_python_framer(chunks):
    framer = Counted()
    for _ in range(2):
        assert list(frames_of(FrameStream(framer), chunks)) == [b"1ab", b"2", b"3\r\n\0"]


def test_a_python_framer_is_held_to_its_limit():
    with pytest.raises(FramingError, match="8 bytes"):
        list(frames_of(FrameStream(Counted()), [b"\xff" + bytes(8)]))


@given(chunks=chunked(st.just(b"login\r\n\x02ab")))
def test_a_switch_after_a_crlf_line_leaves_no_stray_line_feed(chunks):
    stream = FrameStream(Lines())
    frames = []
    for frame in frames_of(stream, chunks):
        frames.append(frame)
        if frame == b"login":
            stream.switch(Counted())
    assert frames == [b"login", b"1ab"]


@pytest.mark.parametrize("result", [(b"frame", 0), (b"frame", 99), (None, -1)])
def test_a_python_framer_that_miscounts_is_named(result):
    class Miscounts(Framer):
        def split(self, data, eof):
            return result

    with pytest.raises(ValueError, match=r"Miscounts\.split"):
        list(frames_of(FrameStream(Miscounts()), [b"data"]))
