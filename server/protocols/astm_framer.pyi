from bucketwheel.fastcore.framers.framing import NativeFramer

class AstmFramer(NativeFramer):
    def __init__(self, *, max_size: int = ...) -> None: ...
