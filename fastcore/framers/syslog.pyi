from typing import Literal

from bucketwheel.fastcore.framers.framing import NativeFramer

class Syslog(NativeFramer):
    def __init__(
        self, *, trailer: Literal["auto", "lf", "nul", "count"] = "auto", max_size: int = ...
    ) -> None: ...
