from typing import Literal

from bucketwheel.fastcore.framers.framing import NativeFramer

class Delimited(NativeFramer):
    def __init__(
        self, delimiter: bytes, *, max_size: int = ..., tail: Literal["error", "deliver"] = "error"
    ) -> None: ...

class MLLP(NativeFramer):
    def __init__(self, *, max_size: int = ..., lenient: bool = False) -> None: ...
