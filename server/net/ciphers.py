"""The list that --tls-ciphers gives. OpenSSL passes over a name that it does not know."""

import re
import ssl

from bucketwheel.server.errors import StartupError

# Without these, a broad list would let a peer turn off encryption, or skip its certificate.
NEVER = "!aNULL:!eNULL"


def checked_ciphers(typed: str) -> str:
    """Return the list for SSLContext.set_ciphers. Raises StartupError."""
    ciphers = ":".join([*map(_checked_item, re.findall(r"[^:,;\s]+", typed)), NEVER])
    if not _selects_any(ciphers):
        raise StartupError(
            "--tls-ciphers leaves no cipher suite with both encryption and a certificate."
        )
    return ciphers


def _checked_item(item: str) -> str:
    if item.startswith("@"):  # A command, such as @SECLEVEL=1.
        return item.upper()
    for spelling in item, item.upper():  # Some names, such as kRSA, have a small letter.
        if _selects_any(spelling.lstrip("!+-")):
            return spelling
    if item.startswith(("!", "-")):  # Lists often exclude suites that OpenSSL has since dropped.
        return item
    raise StartupError(
        f"--tls-ciphers has {item!r}, which names no TLS 1.2 cipher suite. "
        "`openssl ciphers ALL` lists them; those that begin with TLS_ cannot be chosen."
    )


def _selects_any(ciphers: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).set_ciphers(ciphers)
    except (ssl.SSLError, ValueError):
        return False
    return True
