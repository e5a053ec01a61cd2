from bucketwheel.fastcore.framers.framing import NativeFramer

class RelpFramer(NativeFramer):
    def __init__(self, *, max_size: int = ...) -> None: ...
