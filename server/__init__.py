"""The server. An App says what to do with frames, and a Server runs it."""

from bucketwheel.fastcore import (
    MLLP,
    Delimited,
    FixedSize,
    Framer,
    FramingError,
    LengthField,
    Lines,
    Raw,
    Syslog,
)
from bucketwheel.fastcore.stages import Reply
from bucketwheel.server.app import App
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.handlers import Accept, Reject, Stage
from bucketwheel.server.errors import LockLost, StartupError, Superseded
from bucketwheel.server.server import Server
from bucketwheel.server.settings import Settings

__all__ = [
    "MLLP",
    "Accept",
    "App",
    "CloseReason",
    "Connection",
    "Delimited",
    "Device",
    "FixedSize",
    "Framer",
    "FramingError",
    "LengthField",
    "Lines",
    "LockLost",
    "Raw",
    "Reject",
    "Reply",
    "Server",
    "Settings",
    "Stage",
    "StartupError",
    "Superseded",
    "Syslog",
]
