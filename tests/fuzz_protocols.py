"""Fuzz one protocol: fuzz_protocols.py NAME [libFuzzer's options] CORPUS. `make fuzz` runs it.

An input is a stream, and then two bytes that say where it is split. It fails if AddressSanitizer
objects, or if support.protocol_fuzzing.check does.
"""

import sys
from pathlib import Path

import atheris

from support.protocol_fuzzing import check, protocol, samples

if __name__ == "__main__":
    program, name, *flags, corpus = sys.argv
    with atheris.instrument_imports(include=["bucketwheel"]):  # Only the protocol is still to load.
        print("Fuzzing", protocol(name).__file__, flush=True)
    for number, sample in enumerate(samples(name)):
        Path(corpus, f"sample-{number}").write_bytes(sample + b"\x03\x11")
    atheris.Setup([program, *flags, corpus], lambda data: check(name, data[:-2], data[-2:]))
    atheris.Fuzz()
