from collections.abc import Sequence

from bucketwheel.fastcore.framers.framing import NativeFramer

class Marked(NativeFramer):
    def __init__(
        self,
        starts: Sequence[bytes],
        ends: bytes,
        weak_starts: Sequence[bytes] = (),
        max_size: int = 16384,
    ) -> None: ...
    def cut_datagram(self, datagram: bytes) -> tuple[list[bytes], bytes]: ...

class H02Framer(Marked):
    def __init__(self, id_bytes: int = 5) -> None: ...

class WialonFramer(Marked):
    def __init__(self, max_size: int = ...) -> None: ...
