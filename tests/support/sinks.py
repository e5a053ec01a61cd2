"""A sink for tests, and an app that puts each frame to it."""

from bucketwheel.server import BadRecord


class Table:
    """Its sink notes each call. A record that starts with "wait" first waits at the gate.

    One that starts with "bad" raises BadRecord, and "poison" ValueError. `is_down` fails all.
    """

    def __init__(self, app, gate=None, **options):
        self.calls = []
        self.is_down = False
        self.takes_all = False
        self.failures = 0
        self._gate = gate
        self.sink = app.sink(self.write, **options)

    @property
    def rows(self):
        return [row for call in list(self.calls) for row in call]

    def write(self, rows):
        if any(row.startswith(b"wait") for row in rows):
            self._gate.wait()
        self.failures += 1
        if self.is_down:
            raise ConnectionError("the database is down")
        if not self.takes_all and any(row.startswith(b"bad") for row in rows):
            raise BadRecord("no such column")
        if not self.takes_all and any(row.startswith(b"poison") for row in rows):
            raise ValueError("it cannot be parsed")
        self.failures -= 1
        self.calls.append(rows)


def storing(app, gate=None, **options):
    """Make app put and echo each frame. One that starts with "ping" puts nothing.

    The table's `handled` lists the frames whose handler has run.
    """
    table = Table(app, gate, **options)
    table.handled = []

    @app.message
    def message(device, frame):
        if not frame.startswith(b"ping"):
            table.sink.put(frame)
        table.handled.append(frame)
        if frame.startswith(b"fail"):
            raise ValueError("the handler failed")
        return frame

    return table


def kept(harness):
    """(device, frame) for each failed frame that the server has stored."""
    from bucketwheel.clients.admin import AdminClient

    frames = AdminClient(harness.server.settings.data_dir).failed_frames()
    return [(each["device"], each["frame"]) for each in frames]
