from typing import Literal

from bucketwheel.fastcore.framing import NativeFramer

class Syslog(NativeFramer):
    def __init__(
        self, *, trailer: Literal["auto", "nul"] = "auto", max_size: int = ...
    ) -> None: ...
