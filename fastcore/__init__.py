"""The hot path, in Cython: framers, the socket reader, mailboxes and the bucket table."""

from bucketwheel.fastcore.framers.binary import FixedSize, LengthField
from bucketwheel.fastcore.framers.delimited import MLLP, Delimited
from bucketwheel.fastcore.framers.framing import Framer, FrameStream, FramingError, Raw
from bucketwheel.fastcore.framers.lines import Lines
from bucketwheel.fastcore.framers.syslog import Syslog
from bucketwheel.fastcore.table import BucketTable

__all__ = [
    "MLLP",
    "BucketTable",
    "Delimited",
    "FixedSize",
    "FrameStream",
    "Framer",
    "FramingError",
    "LengthField",
    "Lines",
    "Raw",
    "Syslog",
]
