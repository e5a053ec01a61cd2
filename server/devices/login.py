"""A login that the hook has accepted, until it takes effect. Its connection is held meanwhile.

A lone server completes it at once. A node of a cluster takes two steps: attach() once its claim is
recorded, and resume_reading() once no other node has the device. No step blocks.
"""

import threading
from collections.abc import Callable

from bucketwheel.fastcore.inbound import Inbound
from bucketwheel.fastcore.turn import Request
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.handlers import Accept
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.devices.steps import Steps

KERNEL_TICK_SECONDS = 0.01  # The kernel may overstate a silence by one tick of this length.
# A login stops waiting for earlier identical ones if none of them returns within this time.
EARLIER_LOGIN_SECONDS = 0.5


class Login:
    accepted_at = 0  # Under --processes, orders the connections of the shared port.

    def __init__(
        self,
        request: Request,
        decision: Accept,
        reply: bytes | None,
        registry: Registry,
        on_failure: Callable[[Request, BaseException], Steps],
    ) -> None:
        self.id = str(decision.id)
        self.connection: Connection = request.connection
        self.number = self.connection._inbound.login_number
        self._request = request
        self._decision = decision
        self._reply = reply
        self._registry = registry
        self._on_failure = on_failure
        self.connection._outbound.accept_login()

    @property
    def arrived_at(self) -> float:
        """When the login reached the kernel, which is long before a frozen process reads it."""
        heard_at = self.connection._outbound.last_heard_at + KERNEL_TICK_SECONDS
        return min(self._request.arrived_at, heard_at)

    def complete(self) -> None:
        """Take both steps. Call it in the login hook's turn, whose end sends the reply."""
        self._registry.announcer.announce(self.attach(), self.connection)
        self.resume_reading()

    def attach(self) -> Device:
        connection, inbound, decision = self.connection, self.connection._inbound, self._decision
        # Reply and switch framing before other threads can find the device. Otherwise a command
        # could overtake the reply, or be sent in the login's framing.
        self._request.answer(self._reply)
        inbound.switch_framing()
        connection.id = self.id
        device = self._registry.log_in(self.id, connection)
        for term in ("group", "priority", "deadline"):
            if (value := getattr(decision, term)) is not None:
                setattr(device, term, value)
        self._request.submit_records(device._mailbox)
        if decision.handle and connection._app.login_is_secret:
            connection._handled_login = self._request.data
        inbound.admit(device._mailbox, self._request.data if decision.handle else None)
        self._registry.note_login_settled(self.connection)
        return device

    def send_reply(self) -> None:
        self._request.flush()

    def resume_reading(self) -> None:
        self.connection._outbound.grant_ownership()

    def reject(self, error: Exception) -> None:
        """Refuse the login after all: call the error hook, and close the connection."""
        outbound = self.connection._outbound

        def fail() -> Steps:
            self._request.submit_records(self.connection._inbound.login_mailbox)
            yield from self._on_failure(self._request, error)
            self._request.fail()
            outbound.refuse(CloseReason.SUPERSEDED)
            outbound.refuse_ownership()

        self._registry.note_login_settled(self.connection)
        self.connection._inbound.login_mailbox.post_call(fail, outbound)


class RepeatedLogins:
    """Login hooks run in parallel. Keep those with the same bytes in the order of their reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the next.
        # By the hash of their bytes, and then by their number.
        self._waiters: dict[int | None, dict[int, threading.Event]] = {}

    def wait_for_earlier(self, inbound: Inbound) -> None:
        if not inbound.same_logins_ahead():
            return
        woken = threading.Event()
        with self._lock:
            self._waiters.setdefault(inbound.last_login_hash, {})[inbound.login_number] = woken
        while ahead := inbound.same_logins_ahead():
            if not woken.wait(EARLIER_LOGIN_SECONDS) and inbound.same_logins_ahead() == ahead:
                return
            woken.clear()

    def end(self, inbound: Inbound) -> None:
        """The login hook has returned, whatever it said."""
        same_bytes, number = inbound.last_login_hash, inbound.login_number
        inbound.end_login()  # From here on the reader may give it another login.
        with self._lock:
            if (waiters := self._waiters.get(same_bytes)) is None:
                return
            waiters.pop(number, None)
            if not waiters:
                del self._waiters[same_bytes]
            elif following := min((each for each in waiters if each > number), default=None):
                waiters[following].set()
