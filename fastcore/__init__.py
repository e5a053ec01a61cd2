"""The hot path, in Cython: framers, the socket reader, mailboxes and the bucket table."""

from bucketwheel.fastcore.framing import Framer, FrameStream, FramingError, Raw
from bucketwheel.fastcore.lines import Lines
from bucketwheel.fastcore.table import BucketTable

__all__ = ["BucketTable", "FrameStream", "Framer", "FramingError", "Lines", "Raw"]
