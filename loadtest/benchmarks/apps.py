"""Each of the benchmark's handlers as an app: `bucketwheel serve THIS_MODULE:echo`."""

from bucketwheel.loadtest.benchmarks import handlers, waiting_work
from bucketwheel.server import Accept, App, Device, Framer, Lines


class PythonLines(Framer):
    """The same wire format as Lines, so that only the cost of a framer in Python differs."""

    def split(self, data: bytearray, eof: bool) -> tuple[bytearray | None, int]:
        end = data.find(b"\n")
        return (None, 0) if end < 0 else (data[:end], end + 1)

    def encode(self, reply: bytes) -> bytes:
        return reply + b"\n"


def _app(handler: handlers.Handler, framing: Framer) -> App:
    app = App(framing=framing)
    app.message(lambda device, frame: handler(frame))
    return app


def _with_login(handler: handlers.Handler) -> App:
    app = _app(handler, Lines())
    app.login(lambda connection, frame: Accept(frame.decode(), reply=frame))
    return app


def _awaiting() -> App:
    app = App()

    @app.message
    async def answer(device: Device, frame: bytes) -> bytes:
        return await waiting_work.awaited(frame)

    return app


def _storing() -> App:
    app = App()
    lines = app.sink(waiting_work.commit)

    @app.message
    def answer(device: Device, frame: bytes) -> bytes:
        lines.put(frame)
        return frame

    return app


echo = _app(handlers.echo, Lines())
wait = _app(handlers.wait, Lines())
awaited = _awaiting()
store = _storing()
block = _app(handlers.block, Lines())
compute = _app(handlers.compute, Lines())
hog = _app(handlers.hog, Lines())
echo_with_python_framer = _app(handlers.echo, PythonLines())
echo_with_login = _with_login(handlers.echo)
block_with_login = _with_login(handlers.block)
compute_with_login = _with_login(handlers.compute)
