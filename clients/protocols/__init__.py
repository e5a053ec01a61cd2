"""A simulated device for each built-in protocol. `simulate`, locust and `compare` all use these.

They share no code or field layout with the server's decoders, so that each is a check on the other.
"""

from typing import Literal

from bucketwheel.clients.protocols.astm import Astm
from bucketwheel.clients.protocols.device import SimulatedDevice
from bucketwheel.clients.protocols.gps103 import Gps103
from bucketwheel.clients.protocols.gt06 import Gt06
from bucketwheel.clients.protocols.h02 import H02
from bucketwheel.clients.protocols.hl7 import Hl7
from bucketwheel.clients.protocols.jt808 import Jt808
from bucketwheel.clients.protocols.queclink import Queclink
from bucketwheel.clients.protocols.relp import Relp
from bucketwheel.clients.protocols.ruptela import Ruptela
from bucketwheel.clients.protocols.syslog import SyslogSender
from bucketwheel.clients.protocols.teltonika import Teltonika
from bucketwheel.clients.protocols.tk103 import Tk103
from bucketwheel.clients.protocols.wialon import Wialon

ProtocolName = Literal[
    "teltonika",
    "gt06",
    "jt808",
    "queclink",
    "h02",
    "gps103",
    "tk103",
    "wialon",
    "ruptela",
    "hl7",
    "astm",
    "syslog",
    "relp",
]

DEVICES: dict[ProtocolName, type[SimulatedDevice]] = {
    "teltonika": Teltonika,
    "gt06": Gt06,
    "jt808": Jt808,
    "queclink": Queclink,
    "h02": H02,
    "gps103": Gps103,
    "tk103": Tk103,
    "wialon": Wialon,
    "ruptela": Ruptela,
    "hl7": Hl7,
    "astm": Astm,
    "syslog": SyslogSender,
    "relp": Relp,
}


def device_class(protocol: ProtocolName, *, udp: bool = False) -> type[SimulatedDevice]:
    """Raises ValueError for an unknown protocol, or one that does not run over UDP."""
    if protocol not in DEVICES:
        raise ValueError(f"the protocol must be one of {', '.join(DEVICES)}, not {protocol!r}")
    if udp and not DEVICES[protocol].has_udp:
        others = ", ".join(name for name, each in DEVICES.items() if each.has_udp)
        raise ValueError(f"{protocol} does not run over UDP. These do: {others}")
    return DEVICES[protocol]
