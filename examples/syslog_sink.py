"""Syslog over TCP: prints each message as a line of JSON.

    bucketwheel serve examples/syslog_sink.py
    logger --tcp --server 127.0.0.1 --port 7450 hello

It never sends a byte. A sender that closes with one unread resets the connection, and loses what
it has not yet sent.
"""

import json
import threading

from bucketwheel.server import App, Device, Syslog

app = App(framing=Syslog())
printing = threading.Lock()


@app.message(batch=100)
def messages(device: Device, frames: list[bytes]) -> None:
    host, _ = device.connection.peer
    texts = (frame.decode(errors="backslashreplace") for frame in frames)
    lines = "\n".join(json.dumps({"host": host, "message": text}) for text in texts)
    with printing:
        print(lines, flush=True)
