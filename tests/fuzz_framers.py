"""Fuzz one framer: fuzz_framers.py NAME [libFuzzer's options]. `make fuzz` builds and runs it.

An input picks the framer's options and where the stream is split; the rest of it is the stream.
It fails if AddressSanitizer objects, or the frames differ from the model's or between splits.
"""

import contextlib
import sys
from array import array

import atheris

from bucketwheel import fastcore

with atheris.instrument_imports(include=["support.framer_models"]):
    from support.framer_models import check, draw_options, split_at


def split_without_slack(framer, chunks):
    """Drive split() on blocks of exactly the data's size, so that one byte too far is caught."""
    data, frames = b"", []
    with contextlib.suppress(fastcore.FramingError):
        for chunk, eof in [*((chunk, False) for chunk in chunks), (b"", True)]:
            data += chunk
            used = None
            while data and used != 0:
                frame, used = framer.split(array("B", data)[:], eof)
                data = data[used:]
                if frame is not None:
                    frames.append(frame)
    return frames


def fuzz(name, entropy):
    source = atheris.FuzzedDataProvider(entropy)
    options = draw_options(name, source.PickValueInList)
    cuts = [source.ConsumeIntInRange(0, 255) for _ in range(source.ConsumeIntInRange(0, 15))]
    data = source.ConsumeBytes(source.remaining_bytes())
    chunks = split_at(data, [cut % (len(data) + 1) for cut in cuts])
    frames, _ = check(name, options, chunks)
    assert split_without_slack(getattr(fastcore, name)(**options), chunks) == frames


if __name__ == "__main__":
    program, name, *flags = sys.argv
    print("Fuzzing", name, "in", fastcore.__path__[0], flush=True)
    atheris.Setup([program, *flags], lambda entropy: fuzz(name, entropy))
    atheris.Fuzz()
