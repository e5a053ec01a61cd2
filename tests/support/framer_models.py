"""What each built-in framer should make of a whole stream, said slowly and plainly.

A model takes all the bytes up to a clean close, and yields the frames before the first fault. The
property tests and the fuzzer hold the real framers to them.
"""

import contextlib
import itertools
import re
from array import array

from bucketwheel import fastcore
from bucketwheel.fastcore import FrameStream, FramingError


def within(max_size, frames):
    return itertools.takewhile(lambda frame: len(frame) <= max_size, frames)


def ended(pieces, max_size, tail):
    *frames, last = pieces
    return within(max_size, [*frames, last] if last and tail == "deliver" else frames)


def lines(data, max_size, tail):
    return ended(re.split(rb"\r\n|\r|\n", data), max_size, tail)


def delimited(data, delimiter, max_size, tail):
    return ended(data.split(delimiter), max_size, tail)


def fixed_size(data, size):
    return (data[end - size : end] for end in range(size, len(data) + 1, size))


def length_field(data, offset, size, byteorder, trailer, magic, keepalive, max_size):
    magic_at, marker = magic or (0, b"")
    while data:
        if keepalive and data.startswith(keepalive):
            data = data.removeprefix(keepalive)
            continue
        end = offset + size + int.from_bytes(data[offset : offset + size], byteorder) + trailer
        if not offset + size <= end <= min(max_size, len(data)):
            return
        frame, data = data[:end], data[end:]
        if not frame.startswith(marker, magic_at):
            return
        yield frame


def mllp(data, max_size):
    for block in data.split(b"\x0b")[1:]:
        content, end, _ = block.partition(b"\x1c\r")
        if len(content) > max_size:
            return
        if end:
            yield content


def syslog(data, trailer, max_size):
    pri = rb"<\d{1,3}>"
    between, was_counted, is_lf_sender = b"", False, False
    while message := data.lstrip(b"\r\n\0"):
        if between:  # The last message's trailer, to which any padding is added.
            between += data[: -len(message)]
        header = re.match(rb"(\d{1,64}) (?=(%b)?)" % pri, message)
        expects_count = was_counted or trailer == "count"
        counts_its_pri = header and header[2] and len(header[2]) <= int(header[1])
        if header and trailer != "lf" and (expects_count or counts_its_pri):
            end = header.end() + int(header[1])
            if end > len(message):
                return
            frame, data = message[header.end() : end], message[end:]
            between, was_counted = b"", True
        elif trailer == "count" or (was_counted and re.fullmatch(rb"\d{1,64}", message)):
            return
        else:
            endings = {"auto": rb"\0|\r?\n|\r?\Z", "lf": rb"\r?\n|\r?\Z", "nul": rb"\0|\Z"}[trailer]
            if trailer == "auto" and between and re.match(pri, message):
                only_nul = not between.strip(b"\0")
                if b"\0" not in between or (only_nul and b"\0" not in message[: max_size + 1]):
                    is_lf_sender = True
                if only_nul and not is_lf_sender:
                    endings = rb"\0"
            ending = re.search(endings, message)
            frame, data = message[: ending.start()], message[ending.end() :]
            between, was_counted = ending[0], False
        if len(frame) > max_size:
            return
        if frame:
            yield frame


MODELS = {
    "Lines": lines,
    "Delimited": delimited,
    "FixedSize": fixed_size,
    "LengthField": length_field,
    "MLLP": mllp,
    "Syslog": syslog,
}


def draw_options(name, pick):
    """Valid options for a framer, where pick(choices) returns one of the choices."""
    if name == "FixedSize":
        return {"size": pick([1, 2, 3, 7, 300])}
    if name == "LengthField":
        return {
            "offset": pick([0, 1, 3]),
            "size": pick([1, 2, 3, 4, 8]),
            "byteorder": pick(["big", "little"]),
            "trailer": pick([0, 2, -1, -4]),
            "magic": pick([None, (0, b"\0"), (2, b"\0\0")]),
            "keepalive": pick([b"", b"\xff", b"\x01\x02\x03"]),
            "max_size": pick([1000, 13, 20]),
        }
    options = {"max_size": pick([1000, 1, 2, 5, 8])}
    if name == "Delimited":
        options["delimiter"] = pick([b"#", b"##", b"#a#", b"\0\r\n"])
    if name in ("Lines", "Delimited"):
        options["tail"] = pick(["error", "deliver"])
    if name == "Syslog":
        options["trailer"] = pick(["auto", "lf", "nul", "count"])
    return options


def outcome(framer, chunks):
    """The frames up to a clean close, and how many bytes were left, or "refused"."""
    stream, frames = FrameStream(framer), []
    try:
        for chunk in chunks:
            stream.feed(chunk)
            while (frame := stream.next_frame()) is not None:
                frames.append(frame)
        while (frame := stream.next_frame(eof=True)) is not None:
            frames.append(frame)
    except FramingError:
        return frames, "refused"
    return frames, stream.unfinished


def split_without_slack(framer, chunks):
    """Drive split() on blocks of exactly the data's size, so that one byte too far is caught."""
    data, frames = b"", []
    with contextlib.suppress(FramingError):
        for chunk, eof in [*((chunk, False) for chunk in chunks), (b"", True)]:
            data += chunk
            used = None
            while data and used != 0:
                frame, used = framer.split(array("B", data)[:], eof)
                data = data[used:]
                if frame is not None:
                    frames.append(frame)
    return frames


def check(name, options, chunks):
    """The framer agrees with its model, and with itself however the bytes arrive."""
    data = b"".join(chunks)
    framer = getattr(fastcore, name)(**options)
    whole = outcome(framer, [data])
    assert whole[0] == list(MODELS[name](data, **options)), (options, data, whole)
    assert outcome(framer, chunks) == whole, (options, chunks, whole)
    return whole


def split_at(data, cuts):
    return [data[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(data)])]


def bytewise(data):
    return split_at(data, range(1, len(data)))
