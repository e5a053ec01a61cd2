"""Look for input on which a protocol takes more than linear time: fuzz_scaling.py SECONDS [NAME...]

Each trial puts a long run of one short piece into a sample, and compares the CPU time at three
lengths of the run: of the framer, fed at once and in a trickle, and of the decoder.
"""

import random
import sys
import time
from functools import partial
from itertools import pairwise
from timeit import repeat

from bucketwheel.server.protocols import NAMES
from support.framer_models import outcome, split_at
from support.protocol_fuzzing import decoded, mended, protocol, samples

# In bytes. One stays within a text tracker's longest frame, and one goes far past it.
SHORT_RUNS = (1000, 15_000)
GROWTH = 4
MOST_GROWTH = 8  # Of the time. Linear time gives 4, and quadratic time 16.
MEASURABLE_SECONDS = 0.001
TRICKLE_BYTES = 32

MARKS = b'\0\2\3\4\5\n\r\x0b\x0f\x17\x1c !"#$&()*,-.019:;<=>A[\\]^xy|}~\xff'
PIECES = [
    *(bytes([mark]) for mark in MARKS),
    *(b"}\1", b"}\2", b"xx\xff", b"yy\7\xf0\r\n", b"\r\n", b"1.", b"1 ", b"\\]", b'\\"', b"\\X0"),
    *(b"[a]", b' a="b"', b"\x1b$B", b"\rMSH|", b"\rOBX|", b"\rR|", b"\rH|\\^&", b"\rL|"),
]


def steps(name, data):
    """The work to time, by its name. What prepares it is not timed."""
    framer, sound = protocol(name).FRAMING, mended(name, data)
    trickle = split_at(data, range(TRICKLE_BYTES, len(data), TRICKLE_BYTES))
    frames = outcome(framer, [sound])[0]
    return {
        "framing": partial(outcome, framer, [data]),
        "framing a trickle": partial(outcome, framer, trickle),
        "decoding it whole": partial(decoded, name, data),
        "decoding its longest frame": partial(decoded, name, max(frames, key=len, default=b"")),
    }


def cpu_seconds(work, tries):
    return min(repeat(work, timer=time.process_time, number=1, repeat=tries))


def trial(name, pick):
    """Yields the growth of each step that takes long enough to tell, and what it was."""
    sample = pick.choice(samples(name))
    at = pick.randint(0, len(sample))
    own = sample[at : at + pick.choice([1, 2, 4, 8, 16, 64, len(sample)])]
    piece = pick.choice([own or sample, pick.choice(PIECES)])
    head, tail = sample[:at], pick.choice([b"", sample[at:], sample[at:]])
    count = pick.choice(SHORT_RUNS) // len(piece) + 1
    runs = [steps(name, head + piece * count * GROWTH**power + tail) for power in range(3)]
    for step in runs[0]:
        if cpu_seconds(runs[-1][step], 1) < MEASURABLE_SECONDS:
            continue
        works = [run[step] for run in runs]
        if (growth := least_growth(works, 1)) > MOST_GROWTH:
            growth = least_growth(works, 7)  # The machine may have been busy.
        yield growth, f"{step}: {head!r} + {piece!r} * {count * GROWTH**2} + {tail!r}"


def least_growth(works, tries):
    """Quadratic time grows too fast at both steps. Passing a limit shows at only one."""
    times = [cpu_seconds(work, tries) for work in works]
    return min(longer / shorter for shorter, longer in pairwise(times))


def main(seconds, *names):
    names, failed = names or NAMES, False
    for name in names:
        pick, trials, worst = random.Random(), 0, (0, "")
        deadline = time.monotonic() + float(seconds) / len(names)
        while time.monotonic() < deadline and worst[0] <= MOST_GROWTH:
            worst = max([worst, *trial(name, pick)])
            trials += 1
        growth, what = worst
        print(f"{name}: {trials} trials; {GROWTH} x the input took at most {growth:.1f} x the time")
        if growth > MOST_GROWTH:
            print(" ", what)
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
