"""Talk to a collector as nc would, and look at what it stored."""

import socket
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

from support.waiting import PATIENCE


def converse(port, data):
    """Send data and half-close. Return the reply lines that come before the server closes."""
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        with peer.makefile("rb") as replies:
            return replies.read().splitlines()


@contextmanager
def logged_in(port, name):
    """Yield (socket, file of replies) for a device whose HELLO was accepted."""
    with (
        socket.create_connection(("127.0.0.1", port), PATIENCE) as peer,
        peer.makefile("rb") as replies,
    ):
        peer.sendall(f"HELLO {name}\n".encode())
        assert replies.readline() == b"OK\n"
        yield peer, replies


def stored(data_dir):
    """Return every (device, payload), oldest first."""
    with closing(sqlite3.connect(Path(data_dir, "readings.db"))) as database:
        return database.execute("SELECT device, payload FROM readings ORDER BY id").fetchall()
