"""`protocols`: the server's CPU for each reading under each built-in protocol, into SQLite.

Each device streams its frames without waiting for replies. Reads and writes then hold many frames,
so that system calls, which are the same for every protocol, do not hide the cost of decoding.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from bucketwheel.clients.protocols import DEVICES, ProtocolName
from bucketwheel.clients.protocols.device import SimulatedDevice
from bucketwheel.fastcore import FrameStream
from bucketwheel.loadtest.benchmarks.ingest import built_in_server, count_rows
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace, cpu_seconds, started
from bucketwheel.loadtest.uploads import upload

TITLE, BASELINE = "Readings", "teltonika"
CONNECTIONS = 60  # Each of a protocol's two, three or four forms gets the same share.
REPORTS = 1000  # From each device.
PATIENCE_SECONDS = 30
DECODED = "SELECT count(*) FROM readings WHERE kind != 'unknown'"


@dataclass(frozen=True)
class Stream:
    device: SimulatedDevice
    data: bytes
    replies: list[bytes]

    @classmethod
    def of(cls, device: SimulatedDevice, reports: int) -> "Stream":
        login = device.login()
        exchanges = [each for _ in range(reports) for each in device.report().exchanges]
        data = b"".join(each.request for each in filter(None, [login, *exchanges]))
        return cls(device, data, [each.reply for each in exchanges if each.reply is not None])

    def is_answered_by(self, data: bytes) -> bool:
        device = self.device
        frames = FrameStream(device.login_framing or device.framing)
        frames.feed(data)
        if device.login() and not device.accept_login(frames.next_frame() or b""):
            return False
        frames.switch(device.framing)
        return list(iter(frames.next_frame, None)) == self.replies and not frames.unfinished


def measure_protocols(pace: Pace, names: Iterable[ProtocolName] = DEVICES) -> Column:
    reports = round(REPORTS * pace.scale)
    loads = {
        name: [Stream.of(DEVICES[name](each, seed=each), reports) for each in range(CONNECTIONS)]
        for name in names
    }
    column: Column = {name: Cell() for name in loads}
    for _ in pace.each_round():
        for name, streams in loads.items():
            column[name].rounds.append(_take_turn(name, streams, reports * CONNECTIONS))
    return column


def _take_turn(name: str, streams: list[Stream], reports: int) -> Round:
    with started(built_in_server(name), ready="listening on") as server:
        before = cpu_seconds(server)
        uploads = upload(server.port, [each.data for each in streams], PATIENCE_SECONDS)
        cpu = cpu_seconds(server) - before
        server.process.kill()
        server.process.wait()
        stored = count_rows(server.scratch, DECODED)
    pairs = zip(streams, uploads, strict=True)
    errors = {
        "wrong": sum(not stream.is_answered_by(bytes(done.replies)) for stream, done in pairs),
        "not stored": reports - stored,
    }
    return Round(
        rate=round(stored / max(each.seconds for each in uploads)),
        cpu_per_reply=round(cpu / max(stored, 1), 9),
        errors={kind: count for kind, count in errors.items() if count > 0},
    )
