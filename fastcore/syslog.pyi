from typing import Literal

from bucketwheel.fastcore.framing import NativeFramer

class Syslog(NativeFramer):
    def __init__(
        self, *, trailer: Literal["auto", "lf", "nul", "count"] = "auto", max_size: int = ...
    ) -> None: ...
