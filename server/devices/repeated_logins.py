"""Make logins with the same bytes take effect in the order in which they were read.

A device that reconnects without waiting for its reply has several logins running at once, and its
frames keep their order only if those take effect in order. Its id is not known until they return,
so an accepted login waits for each earlier one with the same bytes.

A login that ends wakes only the next. Under thread-per-connection thousands may wait, and waking
them all each time would leave the processor to nothing else.
"""

import threading

from bucketwheel.fastcore.intake import Intake

EARLIER_LOGIN_SECONDS = 0.5  # Without one of them returning, after which a login goes ahead.


class RepeatedLogins:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the next.
        # By the hash of their bytes, and then by their number.
        self._waiters: dict[int | None, dict[int, threading.Event]] = {}

    def wait_for_earlier(self, intake: Intake) -> None:
        if not intake.same_logins_ahead():
            return
        woken = threading.Event()
        with self._lock:
            self._waiters.setdefault(intake.last_login_hash, {})[intake.login_number] = woken
        while ahead := intake.same_logins_ahead():
            if not woken.wait(EARLIER_LOGIN_SECONDS) and intake.same_logins_ahead() == ahead:
                return
            woken.clear()

    def end(self, intake: Intake) -> None:
        """The login hook has returned, whatever it said."""
        same_bytes, number = intake.last_login_hash, intake.login_number
        intake.end_login()  # From here on the reader may give it another login.
        with self._lock:
            if (waiters := self._waiters.get(same_bytes)) is None:
                return
            waiters.pop(number, None)
            if not waiters:
                del self._waiters[same_bytes]
            elif following := min((each for each in waiters if each > number), default=None):
                waiters[following].set()
