from typing import Literal

from bucketwheel.fastcore.framers.framing import NativeFramer

class Lines(NativeFramer):
    def __init__(
        self, *, max_size: int = ..., tail: Literal["error", "deliver"] = "error"
    ) -> None: ...
