"""The app that each node runs. It writes what it does to one file, a whole line at a time."""

import json
import os
import time

from bucketwheel.server import Accept, App, LockLost

PERMITS = 3

app = App()
history = os.open("history", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(kind, **facts):
    event = {"kind": kind, "at": time.monotonic(), "pid": os.getpid(), **facts}
    os.write(history, f"{json.dumps(event)}\n".encode())


@app.login
def login(connection, frame):
    return Accept(frame.decode(), reply=b"OK")


@app.message
def reading(device, frame):
    facts = {"device": device.id, "number": int(frame), "epoch": device.epoch}
    note("handler", **facts)
    if device.id.startswith("pooled"):
        use_the_pool(facts)
    else:
        time.sleep(0.03)
    note("handler-end", **facts)
    return frame


def use_the_pool(facts):
    try:
        with app.semaphore("pool", PERMITS):
            note("permit", **facts)
            time.sleep(0.03)
            note("permit-end", **facts)
    except LockLost:
        note("permit-lost", **facts)


@app.error
def error(connection, frame, error):
    note("error", name=type(error).__name__)
    return b"ignored"


def keys(count: int):
    return ((number, {}) for number in range(count))


@app.job(partitions=keys)
def once(key):
    note("partition", key=key)
    time.sleep(0.05)
    note("partition-end", key=key)
