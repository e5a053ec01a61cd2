"""A thermometer that speaks to the collector."""

from bucketwheel.clients.commands import Commands
from bucketwheel.clients.options import Login
from bucketwheel.clients.protocols.device import Exchange, Report, SimulatedDevice
from bucketwheel.clients.tokens import device_token
from bucketwheel.fastcore import Lines

COMMANDS = Commands.collector(lambda text: None)


class Thermometer(SimulatedDevice):
    framing = Lines()
    pipelines = True
    secret: bytes | None = None  # The collector's, from which it makes its token.

    def login(self) -> Exchange:
        token = device_token(self.secret, self.id) if self.secret else None
        return Exchange(Login.hello(self.id, token).frame + b"\n", b"OK")

    def report(self) -> Report:
        line = b"seq=%d temperature=%.1f" % (self.next_serial(1 << 64), self.random.gauss(20, 3))
        return Report([Exchange(line + b"\n", b"OK")], [line])

    def is_command(self, frame: bytes) -> bool:
        return bool(COMMANDS.match(frame))

    def answer(self, command: bytes) -> bytes | None:
        line = COMMANDS.answer(command)
        return line and line + b"\n"
