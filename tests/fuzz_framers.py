"""Fuzz one framer: fuzz_framers.py NAME [libFuzzer's options]. `make fuzz` builds and runs it.

An input picks the framer's options and where the stream is split; the rest of it is the stream.
It fails if AddressSanitizer objects, or the frames differ from the model's or between splits.
"""

import sys

import atheris

from bucketwheel import fastcore

with atheris.instrument_imports(include=["support.framer_models"]):
    from support.framer_models import check, draw_options, split_at, split_without_slack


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
