"""TLS: contexts from the files that the settings name.

A connection keeps the context that it began with.
"""

import re
import ssl
from pathlib import Path
from typing import NoReturn

from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log

# Without these, a broad list would let a peer turn off encryption, or skip its certificate.
NEVER = "!aNULL:!eNULL"


def describe(error: ssl.SSLError) -> str:
    """OpenSSL's reason in plain words."""
    reason = (getattr(error, "reason", None) or "").lower().replace("_", " ")
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{reason}: {error.verify_message}"
    if reason in ("wrong version number", "http request"):
        return f"{reason} (it does not seem to speak TLS)"
    return reason or str(error)


Version = tuple[int, int, int, int] | None


class Certificates:
    def __init__(
        self,
        chain: Path,
        key: Path | None,
        client_ca: Path | None,
        flags: str = "--tls",
        *,
        ciphers: str | None = None,
    ) -> None:
        """Without a key file, the key is in the chain's. Raises StartupError for a bad file.

        Errors name the settings by how their flags begin.
        """
        self._flags = flags
        self._chain = chain
        self._key = key or chain
        self._client_ca = client_ca
        self._ciphers = ciphers and checked_ciphers(ciphers)
        self._seen = self._tried = self._versions()
        self.context = self._load()

    def refresh(self) -> None:
        """Load files that have changed, once two looks agree: a renewal takes several writes."""
        before, self._seen = self._seen, self._versions()
        if self._seen != before or self._seen == self._tried:
            return
        self._tried = self._seen
        try:
            self.context = self._load()
        except StartupError as error:
            log.error("the TLS files changed, but the old ones stay in use: %s", error)
        else:
            log.info("loaded the renewed TLS files")

    def _versions(self) -> list[Version]:
        return [file_version(path) for path in (self._chain, self._key, self._client_ca) if path]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        # A sender that never reads would close with a ticket unread. That resets the connection,
        # and destroys whatever it had yet to deliver.
        context.num_tickets = 0
        if self._ciphers:
            context.set_ciphers(self._ciphers)
        load_own_certificate(context, self._chain, self._key, self._flags)
        if self._client_ca is not None:
            _trust(context, self._client_ca, "--tls-client-ca")
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA need not be a root.
        return context


def client_context(authority: Path | None, flag: str) -> ssl.SSLContext:
    """Trust that file's authorities, or else the system's. Raises StartupError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The CA need not be a root.
    if authority is None:
        context.set_default_verify_paths()
    else:
        _trust(context, authority, flag)
    return context


def load_own_certificate(context: ssl.SSLContext, chain: Path, key: Path, flags: str) -> None:
    """Raises StartupError, which names the settings by how their `flags` begin."""
    cert_flag, key_flag = f"{flags}-cert", f"{flags}-key"

    def refuse_password() -> NoReturn:  # OpenSSL would ask at the terminal.
        raise StartupError(
            f"The key in {key} is encrypted. Give {key_flag} a copy without a "
            "passphrase, which `openssl pkey -in KEY -out COPY` makes."
        )

    # load_cert_chain does not say which file is at fault, so first try the chain alone.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), chain, cert_flag)
    try:
        context.load_cert_chain(chain, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"The key in {key} is not that of the first certificate in"
            problem += f" {chain}"
        elif error.reason in (None, "PEM_LIB"):
            problem = f"{key} holds no whole private key in PEM form"
        else:
            problem = f"Cannot use {chain}: {describe(error)}"
        raise StartupError(f"{problem}. Check {cert_flag} and {key_flag}.") from None
    except OSError as error:
        raise _unreadable(key, key_flag, error) from None


def _trust(context: ssl.SSLContext, path: Path, flag: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise StartupError(
            f"{path} holds no whole certificate in PEM form. Check {flag}."
        ) from None
    except OSError as error:
        raise _unreadable(path, flag, error) from None


def _unreadable(path: Path, flag: str, error: OSError) -> StartupError:
    return StartupError(f"Cannot read {path}: {error.strerror}. Check {flag}.")


def file_version(path: Path) -> Version:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
