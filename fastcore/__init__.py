"""The hot path, in Cython: framers, the socket reader, mailboxes and the bucket table."""

from bucketwheel.fastcore.binary import FixedSize, LengthField
from bucketwheel.fastcore.delimited import MLLP, Delimited
from bucketwheel.fastcore.framing import Framer, FrameStream, FramingError, Raw
from bucketwheel.fastcore.lines import Lines
from bucketwheel.fastcore.syslog import Syslog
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
