"""Who may connect to the collector, and under which id.

    with a secret                        HELLO <device-id> <token>
    else with client certificates        HELLO <the certificate's common name>
    else, on loopback or if allowed      HELLO <any id>

A refused login never becomes a device, so it cannot disconnect the real one. A connection logs in
once. A later HELLO is no reading either, since it may hold a token.
"""

import codecs
import hmac
import re
from ipaddress import ip_address

from bucketwheel.clients.tokens import device_token, read_secret
from bucketwheel.server import Accept, Connection, Reject, Settings, StartupError

MAX_ID_BYTES = 128  # The id is stored with every reading.
ID_RULE = f"a device id is 1 to {MAX_ID_BYTES} bytes of printable UTF-8, with no spaces"

BAD_HELLO = b"ERR expected HELLO <device-id>"
BAD_ID = f"ERR {ID_RULE}".encode()
BAD_TOKEN = b"ERR wrong token for this device id"
BAD_NAME = b"ERR the device id must be the certificate's common name"
OTHER_ID = b"ERR this connection has logged in already: connect again to send another HELLO"

# After a BOM, or the noise that a serial line makes when its device restarts.
HELLO = re.compile(rb"[^!-~]*HELLO\s+(\S++)\s*+\S*+\s*+", re.IGNORECASE)
# A device that restarts behind a gateway can send its login right after half a reading.
HELLO_WITH_TOKEN = re.compile(rb"HELLO\s+\S{1,%d}\s+[0-9a-f]{64}" % MAX_ID_BYTES, re.IGNORECASE)
# An id with more hex digits in a row than a UUID has may be a token, whole or cut short.
LIKE_A_TOKEN = re.compile(rb"[0-9a-fA-F]{33}")
# What comes before the token, unless the id itself looks like one.
BEFORE_TOKEN = re.compile(
    rb"[^!-~]*+HELLO\s++(?!\S{0,128}%b)\S{1,128}+(?:\s+|\Z)" % LIKE_A_TOKEN.pattern, re.IGNORECASE
)


class HelloCheck:
    def __init__(self) -> None:
        self._secret: bytes | None = None

    def set_up(self, settings: Settings, hosts: list[str]) -> None:
        if settings.device_secret_file is not None:
            try:
                self._secret = read_secret(settings.device_secret_file)
            except ValueError as error:
                raise StartupError(str(error)) from None
        elif not settings.tls_client_ca and not settings.allow_anonymous:
            for host in hosts:
                if not ip_address(host).is_loopback:
                    raise StartupError(
                        f"On {host}, anyone who reaches the collector could write as any device. "
                        "Give --device-secret-file or --tls-client-ca, or, on a network that you "
                        "trust, --allow-anonymous."
                    )

    def hello(self, connection: Connection, line: bytes) -> Accept | Reject | None:
        words = line.removeprefix(codecs.BOM_UTF8).split(maxsplit=3)
        if not words:
            return None
        if len(words) != (3 if self._secret else 2) or words[0].upper() != b"HELLO":
            reply = BAD_HELLO + (b" <token>" if self._secret else b"")
            return Reject(reply=reply, reason="its first line is not a HELLO of the right form")
        name = words[1].decode(errors="surrogateescape")
        if not is_device_id(name):
            return Reject(reply=BAD_ID, reason="its id is not valid")
        if self._secret:
            if not hmac.compare_digest(words[2].lower(), device_token(self._secret, name).encode()):
                claimed = None if LIKE_A_TOKEN.search(words[1]) else name  # The two may be swapped.
                return Reject(reply=BAD_TOKEN, reason="its token is wrong", id=claimed)
        elif connection.certificate is not None:
            subject = connection.certificate.get("subject", ())
            if not any(("commonName", name) in part for part in subject):
                return Reject(reply=BAD_NAME, reason="its certificate has another name", id=name)
        return Accept(name, reply=b"OK")


def is_hello(line: bytes) -> bool:
    return bool(HELLO.match(line) or HELLO_WITH_TOKEN.search(line))


def is_hello_of(id: str, line: bytes) -> bool:
    return (hello := HELLO.fullmatch(line)) is not None and hello[1] == id.encode()


def is_device_id(name: str) -> bool:
    # A surrogate, which stands for a byte that is not UTF-8, is not printable.
    return name.isprintable() and " " not in name and 0 < len(name.encode()) <= MAX_ID_BYTES
