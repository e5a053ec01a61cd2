"""What every built-in protocol's app does: admit devices, and store their readings once."""

from collections.abc import Callable, Iterable
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from bucketwheel.server import (
    Accept,
    App,
    Connection,
    Device,
    Framer,
    Reading,
    Refused,
    Reject,
    Retry,
    StartupError,
)
from bucketwheel.server.protocols.admission import Admission, Admit, log

# A key of device.state: the hash of the last frame that was put, and its receipts.
LAST_FRAME = "last_frame"
HAS_OTHER_LOGIN = "has_other_login"  # A key of connection.state.
RECHECK_SECONDS = 0.1  # For a repeat of a frame that is still being written.
ANSWER_SECONDS = 30.0  # How long the job `command` waits: a modem may have to wake first.

OVER_UDP = ("teltonika", "jt808", "queclink", "h02", "gps103", "tk103", "wialon", "syslog")

OnReading = Callable[[Device, Reading], object]


def time_zone(name: str) -> tzinfo:
    """For the option `zone`: an offset such as +08:00, or a name such as Europe/Paris."""
    try:
        if name.startswith(("+", "-")):
            return datetime.strptime(name, "%z").tzinfo or ZoneInfo(name)
        return ZoneInfo(name)
    except (AttributeError, KeyError, OSError, ValueError):
        raise StartupError(
            f'zone must be an offset such as "+08:00", or a name such as "Europe/Paris", '
            f"not {name!r:.80}."
        ) from None


class ProtocolApp(App):
    def __init__(
        self,
        name: str,
        framing: Framer,
        admit: Admit | None,
        on_reading: OnReading | None,
        *,
        resends: bool = True,
    ) -> None:
        """admit(id) says whether a device may connect, and must not block.

        on_reading(device, reading) sees each reading before it is stored, and may change it.
        """
        super().__init__(framing=framing, resends=resends)
        self.name = name
        self.authenticates = False  # A device only states its id.
        self.takes_datagrams = name in OVER_UDP
        self.ignored_settings = ("device_secret_file",)
        self.readings.is_required = True
        self._has_had_other_login = False  # Until then, no frame pays for the check.
        self._on_reading = on_reading
        self._admission = Admission(name, admit)
        self.setup(self._admission.set_up)

    def decide(
        self, connection: Connection, id: str, yes: bytes | None, no: bytes | None
    ) -> Accept | Reject:
        """For a login hook: admit the id with the reply `yes`, or turn it away with `no`."""
        if refusal := self._admission.refusal(id):
            return self.turn_away(connection, refusal, no, id)
        return Accept(id, reply=yes)

    def turn_away(
        self, connection: Connection, reason: str, reply: bytes | None, id: str | None = None
    ) -> Reject:
        """For a login hook: log the reason, send the reply and close."""
        log.warning("%s: refused a login: %s", connection, reason)
        return Reject(reply=reply, reason=reason, id=id)

    def refuse_other_login(self, device: Device, frame: bytes) -> None:
        """For a handler: a second login names another device, so close the connection."""
        device.discard(frame, "a second login names another device")
        device.connection.state[HAS_OTHER_LOGIN] = self._has_had_other_login = True
        device.close()

    def discard_after_other_login(self, device: Device, frame: bytes) -> bool:
        """Whether it did. A close still handles what was read, which is the other device's."""
        if not (self._has_had_other_login and HAS_OTHER_LOGIN in device.connection.state):
            return False
        device.discard(frame, "it follows a login as another device")
        return True

    def admitted(self, id: str) -> str:
        """For an identify hook: return the id, or raise Refused."""
        if refusal := self._admission.refusal(id):
            raise Refused(refusal)
        return id

    def sender(self, connection: Connection) -> str:
        """For a protocol that names no device: the certificate's name, or else the address."""
        certificate = connection.certificate or {}
        subject = (pair for part in certificate.get("subject", ()) for pair in part)
        names = [value for key, value in subject if key == "commonName"]
        names += [value for _, value in certificate.get("subjectAltName", ()) if type(value) is str]
        return self.admitted(names[0] if names else connection.peer[0])

    def store(self, device: Device, readings: Iterable[Reading]) -> None:
        """The handler's reply then waits for their commit."""
        put, on_reading = self.readings.put, self._on_reading
        for reading in readings:
            if on_reading is not None:
                on_reading(device, reading)
            put(reading)

    def store_once(self, device: Device, frame: bytes, readings: Iterable[Reading]) -> None:
        """Store the frame's readings, unless it repeats the device's last written frame."""
        key = hash(frame)  # 64 bits, keyed at random, in place of a copy for each device.
        last_key, receipts = device.state.get(LAST_FRAME, (None, ()))
        if key == last_key:
            if any(each.is_pending for each in receipts):  # If one fails, this must be stored.
                raise Retry(after=RECHECK_SECONDS)
            if all(each.is_written for each in receipts):
                return
        self.store(device, readings)
        if (receipt := self.readings.receipt()) is not None:
            receipts = [receipt]
            for sink in self.sinks:  # on_reading may have put to them.
                if (receipt := sink.receipt()) is not None:
                    receipts.append(receipt)
            device.state[LAST_FRAME] = key, receipts
