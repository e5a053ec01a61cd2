"""What forwarding needs of a target, and what the built-in ones have in common."""

import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.readings.reading import Reading, as_json
from bucketwheel.server.urls import ServiceUrl

CONNECT_SECONDS = 5.0
ANSWER_SECONDS = 30.0
SLICE_SECONDS = 0.1  # A wait looks this often whether it has been abandoned.
TLS_OPTIONS = ("ca_file", "cert_file", "key_file")


class ForwardedReading(Reading, kw_only=True, gc=False):
    """A stored reading. Its `source` and `id` together are those of no other."""

    id: int
    source: str
    """The id of the store that gave it its id."""


def message(reading: ForwardedReading) -> dict[str, Any]:
    return {"source": reading.source} | as_json(reading)


def encoded(reading: ForwardedReading) -> bytes:
    return msgspec.json.encode(message(reading))


class LostReadings(Exception):
    """The target has confirmed readings above `position`, and no longer has them."""

    def __init__(self, position: int) -> None:
        super().__init__("it has lost readings that it had confirmed, so they are sent again")
        self.position = position


class ForwardTarget(ABC):
    """One thread makes it, calls it and closes it. It connects when it first needs to."""

    batch = 1000
    infers = False  # Whether a reading can be bad without a BadRecord: see BatchWriter.

    @abstractmethod
    def send(self, readings: list[ForwardedReading]) -> None:
        """Return once the target has confirmed them all. BadRecord is for a refusal of the data."""

    def keep_alive(self) -> None:  # noqa: B027
        """Called about once a second while there is nothing to send. It must not raise."""

    def close(self) -> None:  # noqa: B027
        """It must not wait for the other end."""


class BrokerTarget(ForwardTarget):
    """One that confirms each message by itself, so that a part of a batch can succeed.

    That part is left out when the batch is tried again, or halved in search of a bad reading.
    """

    def __init__(self) -> None:
        self._confirmed: set[int] = set()

    def send(self, readings: list[ForwardedReading]) -> None:
        self._confirmed = {id for id in self._confirmed if id >= readings[0].id}
        if rest := [each for each in readings if each.id not in self._confirmed]:
            self._publish(rest)

    @abstractmethod
    def _publish(self, readings: list[ForwardedReading]) -> None:
        """As send(). It adds to _confirmed the ids that must not be sent again."""


def slices(seconds: float, abandoned: threading.Event, cause: str) -> Iterator[float]:
    """Yield short times to wait for. When `seconds` are up, raise TimeoutError with the cause."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if abandoned.is_set():
            raise InterruptedError("forwarding was stopped before the target had answered")
        yield SLICE_SECONDS
    raise TimeoutError(f"{cause} within {seconds:g} s")


def tls_context(url: ServiceUrl) -> ssl.SSLContext:
    """It reads the files afresh, so that they can be renewed. Raises StartupError."""
    ca_file, cert_file, key_file = map(url.options.get, TLS_OPTIONS)
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file is not None:
            # The empty password keeps OpenSSL from asking on the terminal for an encrypted key's.
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise StartupError(f"Cannot load the TLS files that {url} names: {error}.") from None
    return context


def check_tls_options(url: ServiceUrl, secure_scheme: str) -> None:
    if url.scheme != secure_scheme:
        refuse_options(url, TLS_OPTIONS, f"needs {secure_scheme}://, or nothing is encrypted")
    elif "cert_file" not in url.options:
        refuse_options(url, ["key_file"], "needs cert_file")
    if url.scheme == secure_scheme:
        tls_context(url)


def refuse_options(url: ServiceUrl, names: Sequence[str], reason: str) -> None:
    for name in names:
        if name in url.options:
            raise SettingError(f"--forward {url}: the option {name} {reason}.")
