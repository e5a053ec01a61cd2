from typing import Literal

from bucketwheel.fastcore.framers.framing import NativeFramer

class LengthField(NativeFramer):
    def __init__(
        self,
        *,
        offset: int = 0,
        size: int = 2,
        byteorder: Literal["big", "little"] = "big",
        trailer: int = 0,
        magic: tuple[int, bytes] | None = None,
        keepalive: bytes = b"",
        max_size: int = ...,
    ) -> None: ...

class FixedSize(NativeFramer):
    def __init__(self, size: int, *, max_size: int = ...) -> None: ...
