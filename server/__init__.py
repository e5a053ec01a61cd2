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
from bucketwheel.fastcore.errors import BadRecord, Retry
from bucketwheel.fastcore.stages import Reply
from bucketwheel.fastcore.writes import Receipt
from bucketwheel.server.app import App
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.handlers import Accept, Reject, Stage
from bucketwheel.server.devices.listener import Listener
from bucketwheel.server.errors import (
    Damaged,
    LockLost,
    Refused,
    SettingError,
    StartupError,
    Superseded,
)
from bucketwheel.server.jobs.placement import Places
from bucketwheel.server.locks import Lock
from bucketwheel.server.readings.forwarding.target import ForwardedReading
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.server import Server
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.sink import Sink
from bucketwheel.server.statistics import Statistics

__all__ = [
    "MLLP",
    "Accept",
    "App",
    "BadRecord",
    "CloseReason",
    "Connection",
    "Damaged",
    "Delimited",
    "Device",
    "FixedSize",
    "ForwardedReading",
    "Framer",
    "FramingError",
    "LengthField",
    "Lines",
    "Listener",
    "Lock",
    "LockLost",
    "Places",
    "Raw",
    "Reading",
    "Receipt",
    "Refused",
    "Reject",
    "Reply",
    "Retry",
    "Server",
    "SettingError",
    "Settings",
    "Sink",
    "Stage",
    "StartupError",
    "Statistics",
    "Superseded",
    "Syslog",
]
