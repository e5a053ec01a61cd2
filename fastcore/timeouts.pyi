from bucketwheel.fastcore.hub import Hub

class Timeouts:
    def __init__(
        self,
        hub: Hub,
        *,
        login_timeout: float | None = None,
        frame_timeout: float | None = None,
        write_timeout: float | None = None,
        idle_timeout: float | None = None,
        sender_timeout: float | None = None,
    ) -> None: ...
    def shorten_write_timeout(self, seconds: float) -> None: ...
