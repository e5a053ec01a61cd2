"""A locust user that is one device on its own connection. Importing this imports locust.

Every login, request and one-way frame is one entry in locust's statistics. A refusal, a time-out,
a lost connection or a reply that fails its check is a failure there, and is never raised. Nothing
is retried: the user's next task connects and logs in again.
"""

import secrets
import ssl
import time
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from urllib.parse import urlsplit

from locust import User
from locust.env import Environment

from bucketwheel.clients import Backoff, BlockingClient, ClientError, Commands, Login, device_token
from bucketwheel.clients.errors import quote
from bucketwheel.clients.options import Keywords
from bucketwheel.clients.protocols import ProtocolName, device_class
from bucketwheel.clients.protocols.device import SimulatedDevice
from bucketwheel.fastcore import Framer, Lines, Raw

LOCAL_SERVER = "tcp://127.0.0.1:7450"  # Where `bucketwheel serve` listens by default.
NO_BACKOFF = Backoff(attempts=1, first=0)  # wait_time sets the pace, outside the measured time.


class WrongReply(Exception):
    """The server answered, but not as it should."""


class DeviceUser(User):
    """Subclass this, and call `self.request()` from your tasks."""

    abstract = True

    framing: Framer = Lines()
    commands: Commands | None = None  # Answered during requests, and between tasks.
    timeout: float = 10.0
    greeting: bool = False
    tls: ssl.SSLContext | None = None
    secret: bytes | None = None  # The collector's, from which the device makes its token.
    protocol: ProtocolName | None = None  # A built-in one, which sets framing, login and commands.

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        # Random, since workers on other machines share no counter, and a repeated id would
        # disconnect its twin.
        self.device_id = f"locust-{uuid.uuid4().hex}"
        if self.commands or self.protocol:
            # locust has no hook for its pause between tasks, but this that says how long it is.
            vars(self)["wait_time"] = partial(self._spend_listening, self.wait_time)

    def login(self) -> Login | None:
        """Override this for an app with another login than the collector's, or none."""
        token = device_token(self.secret, self.device_id) if self.secret else None
        return Login.hello(self.device_id, token)

    def accepts(self, reply: bytes) -> bool:
        """Override this for an app whose refusals do not start with ERR."""
        return not reply.startswith(b"ERR")

    @cached_property
    def device(self) -> SimulatedDevice:
        """The simulated device of `protocol`."""
        if self.protocol is None:
            raise ValueError(f"{type(self).__name__} must set `protocol`")
        udp = _parse_host(self.host)[0] == "udp"
        kind = device_class(self.protocol, udp=udp)
        # A tracker's id has room for few digits, so the prefix's are random too.
        prefix = f"locust-{secrets.token_hex(2)}"
        return kind(secrets.randbelow(10**11), prefix=prefix, udp=udp)

    @cached_property
    def client(self) -> BlockingClient:
        """The device's client. Calls made on it directly are not counted."""
        scheme, host, port = _parse_host(self.host)
        options: Keywords
        if self.protocol:
            options = self.device.client_options()
        else:
            options = {"login": self.login(), "commands": self.commands, "framing": self.framing}
        options |= {"greeting": self.greeting, "timeout": self.timeout, "backoff": NO_BACKOFF}
        options |= {"tls": self.tls, "udp": scheme == "udp"}
        return BlockingClient(host, port, **options)

    def on_start(self) -> None:
        self.connect()

    def on_stop(self) -> None:
        self.disconnect()

    def connect(self) -> bool:
        """Connect and log in, unless connected. Return whether the device is now connected."""
        start = time.perf_counter()
        try:
            if self.client.connect():
                self._record("login", start)
        except (ClientError, ValueError) as error:  # A mistyped host shows on the web page too.
            self._record("login", start, error)
            return False
        return True

    def disconnect(self) -> None:
        if "client" not in vars(self):
            return
        start = time.perf_counter()
        try:
            self.client.close()
        except ClientError as error:
            self._record("close", start, error)

    def request(
        self, frame: bytes, *, name: str = "request", expect: bytes | None = None
    ) -> bytes | None:
        """Send a frame and return its reply, or None if it failed.

        The reply must equal `expect` if that is given, and otherwise pass `accepts`.
        """
        return self.pipeline([frame], name=name, expect=expect)[0]

    def pipeline(
        self, frames: Sequence[bytes], *, name: str = "request", expect: bytes | None = None
    ) -> list[bytes | None]:
        """Like `request` for each frame, with no wait between them. Each is timed as the whole."""
        results: list[bytes | None] = [None] * len(frames)
        if not self.connect():
            return results
        start = time.perf_counter()
        replies: Sequence[bytes]
        failure = None
        try:
            replies = self.client.pipeline(frames)
        except ClientError as error:
            replies, failure = error.replies, error
        end = time.perf_counter()
        for index, reply in enumerate(replies):
            if self.accepts(reply) if expect is None else reply == expect:
                results[index] = reply
                self._record(name, start, end=end, size=len(reply))
            else:
                wrong = WrongReply(f"the server answered {quote(reply)}")
                self._record(name, start, wrong, end=end)
        for _ in frames[len(replies) :]:
            self._record(name, start, failure, end=end)
        return results

    def send(self, frame: bytes, *, name: str = "send", silent: bool = False) -> None:
        """Send a frame one way, as BlockingClient.send does."""
        if not self.connect():
            return
        start = time.perf_counter()
        try:
            self.client.send(frame, silent=silent)
        except ClientError as error:
            self._record(name, start, error)
        else:
            self._record(name, start)

    def send_report(self, *, name: str = "report") -> None:
        """Send the next reading of the protocol's device, and check every reply. One entry."""
        if not self.connect():
            return
        start = time.perf_counter()
        try:
            for request, wanted in self.device.confirmed_report().exchanges:
                if wanted is None:
                    self.client.send(Raw(request), silent=True)
                elif (reply := self.client.request(Raw(request))) != wanted:
                    raise WrongReply(f"the server answered {quote(reply)}")
        except (ClientError, WrongReply) as error:
            self._record(name, start, error)
        else:
            self._record(name, start)

    def listen(self, seconds: float) -> None:
        """Pause for this long, answering commands if connected."""
        start = time.perf_counter()
        if self.connect():
            try:
                self.client.listen(seconds)
            except ClientError as error:
                self._record("listen", time.perf_counter(), error)
        time.sleep(max(0, start + seconds - time.perf_counter()))

    def _spend_listening(self, wait_time: Callable[[], float]) -> float:
        self.listen(max(0, wait_time()))
        return 0

    def _record(
        self,
        name: str,
        start: float,
        error: Exception | None = None,
        *,
        end: float | None = None,
        size: int = 0,
    ) -> None:
        # Not request.measure(), which counts a request cut short by the test's end as a success.
        seconds = (end or time.perf_counter()) - start
        self.environment.events.request.fire(
            request_type="UDP" if "udp://" in str(self.host).lower() else "TCP",
            name=name,
            start_time=time.time() - seconds,
            response_time=seconds * 1000,
            response_length=size,
            exception=error,
            context=self.context(),
        )


def _parse_host(host: str | None) -> tuple[str, str, int]:
    text = (host or "").strip()
    try:
        url = urlsplit(text if "://" in text else f"tcp://{text}")
        if url.scheme in ("tcp", "udp") and url.hostname and url.port and url.path in ("", "/"):
            return url.scheme, url.hostname, url.port
    except ValueError:
        pass
    raise ValueError(f"the host must look like tcp://127.0.0.1:7450, not {text!r}")
