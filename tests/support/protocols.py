"""Serve a built-in protocol, talk to it as a device would, and look at what it stored."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from bucketwheel.server import Listener, Reading
from bucketwheel.server.readings.rows import copy_data, sqlite_values
from support.framer_models import bytewise, outcome, split_at
from support.harness import Harness
from support.jobs import run
from support.peer import DatagramPeer
from support.waiting import eventually

COLUMNS = "device, CAST(payload AS BLOB), protocol, kind, time, latitude, longitude, data"


def stored(data_dir):
    """Every reading, oldest first. A payload is always bytes."""
    with closing(sqlite3.connect(Path(data_dir, "readings.db"))) as database:
        rows = database.execute(f"SELECT {COLUMNS}, received_at, id FROM readings ORDER BY id")
        return [Reading(*row[:7], row[7] and json.loads(row[7]), *row[8:]) for row in rows]


def assert_storable(readings):
    """Both stores would take them: PostgreSQL refuses a NUL in text and in JSON."""
    copy_data(readings)
    for value in sqlite_values(readings)[0]:
        assert not (isinstance(value, str) and "\0" in value)
    for reading in readings:
        assert "\\u0000" not in json.dumps(reading.data).replace("\\\\", "")


class Gateway(Harness):
    """A real server for one protocol's app. The fixture `gateway` makes one, and closes it."""

    def __init__(self, app, data_dir, transport="tcp", **settings):
        self.data_dir = data_dir
        if transport != "tcp":
            app = [Listener(app, port=0, transport=transport)]
        super().__init__(app, data_dir=data_dir, **settings)

    def converse(self, *chunks):
        """Send on a new connection, and half-close. Return every reply, once all is stored."""
        peer = self.connect()
        for chunk in chunks:
            peer.send(chunk)
        return peer.finish()

    def connect_udp(self):
        peer = DatagramPeer(self._port)
        self._peers.append(peer)
        return peer

    def readings(self, at_least=0):
        """What is stored. Give at_least where no reply or close says that it is."""
        eventually(lambda: len(stored(self.data_dir)) >= at_least)
        return stored(self.data_dir)

    def command(self, device, text):
        """Run the job `command` for one device, and return its partition. It blocks."""
        job = run(self.server.jobs, "command", {"text": text}, devices=device)
        return job["partitions"][0]


@contextmanager
def commanding(gateway, device, text):
    """Run the job `command` while the block plays the device. Yields its partition's future."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(gateway.command, device, text)


def frames_however_split(framer, data):
    """The frames up to a clean close. Asserts that no split of the bytes changes them."""
    whole = outcome(framer, [data])
    assert outcome(framer, bytewise(data)) == whole
    for position in range(1, len(data)):
        assert outcome(framer, split_at(data, [position])) == whole, position
    return whole[0]


def mutations(samples, count, random):
    """Copies of the samples, each with a few bytes changed, added, removed or spliced in."""
    for _ in range(count):
        data = bytearray(random.choice(samples))
        for _ in range(random.randint(1, 4)):
            start, other = random.randint(0, len(data)), random.choice(samples)
            spliced = other[random.randrange(len(other)) :][: random.randint(1, 16)]
            patch = random.choice([random.randbytes(1), b"\0", b"\xff", b"", spliced])
            data[start : start + random.choice([0, 1, 1, 1, len(patch), len(data)])] = patch
        yield bytes(data)


def crc16(data, polynomial, start=0):
    """A reflected CRC, bit by bit, to check the library's against."""
    crc = start
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (polynomial if crc & 1 else 0)
    return crc ^ start
