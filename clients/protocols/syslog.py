"""A host that logs in the form of RFC 5424, counted on TCP, or of RFC 3164, ended by LF."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar

from bucketwheel.clients.protocols.device import Exchange, Report, SimulatedDevice
from bucketwheel.fastcore import Framer, Lines

LOCAL0 = 16
MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"  # strftime's depend on the locale.
# The severity, the app and the text.
EVENTS = (
    (6, "dhcpd", "lease renewed for 192.0.2.{}"),
    (6, "sshd", "session opened from 198.51.100.{}"),
    (5, "netd", "port {} is up"),
    (4, "sensord", "fan at {} percent of its limit"),
    (3, "netd", "port {} is down"),
)


@dataclass(frozen=True)
class LogEntry:
    utc: datetime
    host: str
    app: str
    severity: int
    text: str


class SyslogSender(SimulatedDevice):
    framing: ClassVar[Framer] = Lines()
    has_udp = True
    is_answered = False
    is_named_by_address = True

    def report(self) -> Report:
        entry, message = self.next_message()
        if not self.udp:
            message = b"%d %b" % (len(message), message) if self.number % 2 else message + b"\n"
        return Report([Exchange(message)], [entry])

    def next_message(self) -> tuple[LogEntry, bytes]:
        severity, app, text = self.random.choice(EVENTS)
        text = f"{text.format(self.random.randint(1, 99))} (event {self.next_serial(10**9)})"
        utc, host = datetime.now(UTC).replace(microsecond=0), f"host-{self.number}"
        if self.number % 2:
            head = f'1 {utc:%Y-%m-%dT%H:%M:%S}Z {host} {app} 412 - [origin software="simulator"]'
        else:
            month = MONTHS[3 * utc.month - 3 :][:3]
            head = f"{month} {utc.day:2} {utc:%H:%M:%S} {host} {app}[412]:"
        message = f"<{LOCAL0 * 8 + severity}>{head} {text}"
        return LogEntry(utc, host, app, severity, text), message.encode()
