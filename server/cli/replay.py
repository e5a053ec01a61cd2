"""bucketwheel replay: play a capture to a server, and show where its replies differ."""

import math
import os
import ssl
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import Parameter

from bucketwheel.clients.capture import CapturedEvent, CaptureError, ConnectionKey, read_capture
from bucketwheel.clients.flag_types import Count, Switch, Time
from bucketwheel.clients.replay import Difference, Player
from bucketwheel.clients.tap_text import dump
from bucketwheel.clients.text import counted, printable
from bucketwheel.clients.tokens import device_token, read_secret

DIFFERED, TROUBLE = 1, 2  # As diff has them.
SHOWN_BYTES = 256

File = Annotated[Path | None, Parameter(metavar="FILE")]


def replay(
    file: Path,
    /,
    *,
    port: Count,
    host: str = "127.0.0.1",
    timeout: Time = 5.0,
    tls: Switch = False,
    tls_ca: File = None,
    tls_cert: File = None,
    login_file: File = None,
    device_secret_file: File = None,
) -> None:
    """Play a capture to a server. Exits with 1 if a reply differs, and 2 if it cannot play it all.

    Parameters
    ----------
    file
        What `bucketwheel tap -o` wrote.
    port
        The server's port. It stores what it is sent, as from the real devices.
    host
        The server's name or address.
    timeout
        How long until a reply counts as missing.
    tls
        Use TLS, and trust the system's certificate authorities.
    tls_ca
        Use TLS, and trust the authorities in this PEM file.
    tls_cert
        Use TLS, and present the certificate and key in this PEM file.
    login_file
        The exact bytes to send for a masked login. `{device}` in them stands for the device's id.
    device_secret_file
        The collector's secret, from which to make the tokens of masked logins.
    """
    if not 0 < port < 65536:
        _fail(f"--port must be from 1 to 65535, not {port}.")
    if not 0 < timeout < math.inf:
        _fail(f"--timeout must be above 0, not {timeout}.")
    try:
        context = ssl.create_default_context(cafile=tls_ca) if tls or tls_ca or tls_cert else None
        if context and tls_cert:
            context.load_cert_chain(tls_cert)
        logins = MaskedLogins(
            login_file.read_bytes() if login_file else None,
            read_secret(device_secret_file) if device_secret_file else None,
        )
    except OSError as error:
        _fail(f"Cannot read {error.filename or 'the files for TLS'}: {error.strerror}.")
    except ValueError as error:
        _fail(str(error))

    player, differences = Player(host, port, timeout, context), 0
    try:
        skipped = _survey(file, logins)
        for difference in player.play(_steps(file, logins, skipped)):
            differences += 1
            print("\n".join(_lines(difference)), flush=True)
    except CaptureError as error:
        _fail(str(error))
    except BrokenPipeError:  # As under `| head`. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, UnicodeError) as error:
        _fail(f"Cannot connect to port {port} of {host}: {error}.")

    replies = f"{player.replies:,} {'reply' if player.replies == 1 else 'replies'}"
    outcome = counted(differences, "difference") if differences else "no differences"
    print(f"Played {counted(player.connections, 'connection')} with {replies}: {outcome}.")
    if skipped:
        _fail(
            f"Left out {counted(len(skipped), 'connection')} with a masked login. "
            "Give --login-file, or the collector's --device-secret-file."
        )
    if not player.connections:
        _fail(f"{file} has no connection to play.")
    if differences:
        sys.exit(DIFFERED)


@dataclass(frozen=True)
class MaskedLogins:
    """What to send in place of the logins that a capture has masked."""

    login: bytes | None
    secret: bytes | None
    # For each connection with a masked login. Only a later event may name its device.
    devices: dict[ConnectionKey, str | None] = field(default_factory=dict)

    def fill(self, event: CapturedEvent) -> bytes | None:
        """The event's bytes, or None if they are masked and nothing can take their place."""
        if not event.masked:
            return event.data
        words = event.data[: -event.masked].split()
        named = words[1] if len(words) == 2 and words[0].upper().endswith(b"HELLO") else b""
        device = (self.devices.get(event.key) or "").encode(errors="surrogatepass")
        if self.login is not None:
            return self.login.replace(b"{device}", device or named)
        if self.secret is not None and (id := named or device):
            with suppress(UnicodeError):
                return b"HELLO %b %b\n" % (id, device_token(self.secret, id.decode()).encode())
        return None


def _survey(file: Path, logins: MaskedLogins) -> set[ConnectionKey]:
    """Check the whole file before a byte is sent. Returns the connections that cannot be played."""
    masked: list[CapturedEvent] = []  # Judged at the end, when their devices are known.
    warnings: dict[str, int] = {}
    for line, event in read_capture(file):
        if event.is_frame or event.key in logins.devices:
            logins.devices[event.key] = logins.devices.get(event.key) or event.device
        if event.masked and event.is_frame:
            masked.append(event)
        elif event.masked:
            warnings.setdefault("masked bytes that made no frame are left out", line)
        elif event.kind in ("dropped", "gap"):
            warnings.setdefault("the tap may have missed events", line)
        elif event.was_open:
            warnings.setdefault("a connection began before the tap, so any login is missing", line)
    for warning, line in warnings.items():
        print(f"bucketwheel: line {line}: {warning}, and replies may differ.", file=sys.stderr)
    return {event.key for event in masked if logins.fill(event) is None}


def _steps(
    file: Path, logins: MaskedLogins, skipped: set[ConnectionKey]
) -> Iterator[tuple[int, CapturedEvent, bytes]]:
    replaced = set()  # Connections whose last input was a masked login.
    for line, event in read_capture(file):
        # A login's stand-in is whole, so the LF of the masked one's CRLF must not follow it.
        if event.key in skipped or (event.is_padding and event.key in replaced):
            continue
        if event.is_frame:
            replaced.add(event.key)
        elif event.kind in ("in", "close"):
            replaced.discard(event.key)
        if event.is_frame or not event.masked:
            yield line, event, logins.fill(event) or b""


def _lines(difference: Difference) -> Iterator[str]:
    opening, sent = difference.opening, difference.sent
    expected, received = difference.expected, difference.received
    same = sum(takewhile(bool, map(eq, expected, received)))
    who = " at ".join(filter(None, [(sent or opening).device, opening.peer]))
    yield printable(f"Line {difference.line}, {who}: the replies differ at byte {same}")
    if sent:
        yield "  after"
        public = len(sent.data) - sent.masked
        yield from dump(start := sent.data[:SHOWN_BYTES], max(len(start) - public, 0))
    skip = same - same % SHOWN_BYTES
    for title, data in ("captured", expected), ("received", received):
        yield f"  {title} {counted(len(data), 'byte')}" + (f", from byte {skip}" if skip else "")
        yield from dump(data[skip : skip + SHOWN_BYTES])


def _fail(message: str) -> NoReturn:
    print(f"bucketwheel: {printable(message)}", file=sys.stderr)
    sys.exit(TROUBLE)
