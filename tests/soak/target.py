"""The server under the soak, in a process of its own so that its resources can be counted.

A frame is `SEQUENCE TOKEN`, and its reply is the device's id and that frame. The ledger holds how
far each device's sequence has been handled without a gap.
"""

import ctypes
import gc
import logging
import os
import sys
from array import array

from bucketwheel.server import Accept, App, Lines, Server

DUMP_BYTES = 256 << 10


class MallocInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def usage():
    """Resident size alone would hide a leak among the pages that the allocators keep."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo2().fields
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "malloc KiB": (mapped + in_use) >> 10,
        "Python blocks": sys.getallocatedblocks(),
        "resident KiB": resident >> 10,
    }


def serve(pipe, devices, settings):
    """Answer each name that comes down the pipe, until None does."""
    ledger = array("q", [0] * devices)
    app = App(framing=Lines(max_size=16 << 20))
    app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))

    @app.message
    def message(device, frame):
        if device.id == "timer":
            return b""
        if frame == b"dump":
            return bytes(DUMP_BYTES)
        number, sequence = int(device.id), int(frame.split()[0])
        if sequence == ledger[number] + 1:
            ledger[number] = sequence
        return b"%d %s" % (number, frame)

    logging.basicConfig(level=logging.ERROR)
    with Server(app, port=0, **settings) as server:
        answers = {
            "port": lambda: server.port,
            "usage": usage,
            "ledger": lambda: ledger,
            "statistics": server.statistics,
        }
        for name in iter(pipe.recv, None):
            pipe.send(answers[name]())
