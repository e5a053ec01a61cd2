"""The app that the console's tests watch, and a console in a process of its own."""

from contextlib import contextmanager
from typing import Literal
from urllib.parse import unquote

from bucketwheel.server import Accept, App, Reading, Reject
from support.process import running

# Each part would do something if it were taken for HTML, a Vue template, a URL or JavaScript.
MARKUP = '<img src=x onerror="window.ran=1">{{7*7}}`${window.ran=1}`</script></title>'
AWKWARD_ID = f":a/../b?id=c#d%41 '{MARKUP}[x]*"
ADDRESS = r"((http://[\d.:]+)/\?token=\S+)\n"


def refuse(readings):
    """A target to forward to."""
    raise OSError(MARKUP)


def fleet_app():
    """A login is a percent-encoded id. Frames that start with `bad` fail until it `is_mended`."""
    app = App()
    app.name = "fleet"
    app.is_mended = False

    @app.login
    def log_in(connection, frame):
        id = unquote(frame.decode(), errors="surrogatepass")
        return Reject(reply=b"NO") if id == "intruder" else Accept(id, reply=b"OK")

    @app.message
    def store(device, frame):
        if frame.startswith(b"bad") and not app.is_mended:
            raise ValueError(f"cannot read {frame.decode()}")
        if frame.startswith(b"at "):
            latitude, longitude, speed = map(float, frame.split()[1:])
            data = {"speed": speed, f":{MARKUP}": 7}
            place = {"latitude": latitude, "longitude": longitude}
            app.readings.put(Reading(device.id, frame, kind="position", data=data, **place))
        elif frame != b"ping":
            app.readings.put(Reading(device.id, frame))
        return b"OK"

    @app.job
    def tune(device, seconds: int, mode: Literal["slow", "fast"] = "slow"):
        """Set how often it reports."""
        answer = device.ask(b"TUNE %d %b" % (seconds, mode.encode()), timeout=60)
        if answer != b"DONE":
            raise ValueError(answer.decode())
        return "tuned"

    return app


@contextmanager
def console(*flags, cwd):
    """The running command, with its `address`, which has the token, and its `origin`."""
    with running("console", *flags, cwd=cwd) as process:
        process.address, process.origin = process.expect(ADDRESS).groups()
        yield process
