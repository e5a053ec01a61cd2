"""What a job must know before it runs a function again: whether a command may have arrived."""

import threading


class Commands(threading.local):
    """How many commands this thread has sent that may have arrived."""

    sent = 0


class NotSent(ConnectionError):
    """The device is offline or has moved, so nothing was sent to it or run for it."""

    def __init__(self, message: str, device_id: str = "") -> None:
        super().__init__(message)
        self.device_id = device_id


commands = Commands()
