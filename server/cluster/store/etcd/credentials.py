"""The password and the certificates that etcd asks for. A changed file needs no restart."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bucketwheel.server.cluster.store.base import Refused
from bucketwheel.server.cluster.store.etcd.messages import AuthRequest
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.net.certificates import client_context, file_version, load_own_certificate
from bucketwheel.server.settings import Settings

MAX_PASSWORD_CHARACTERS = 4096


class Credentials:
    def __init__(self, settings: Settings) -> None:
        """Raises Refused for a file that cannot be used."""
        self._settings = settings
        self.login()
        self._seen = self._versions()
        self._context = self._load()

    def login(self) -> AuthRequest | None:
        user, path = self._settings.etcd_user, self._settings.etcd_password_file
        if user is None or path is None:
            return None
        with _reading(path, "--etcd-password-file"), path.open(encoding="utf-8-sig") as file:
            password = file.read(MAX_PASSWORD_CHARACTERS).strip("\n")
        if not password or "\n" in password:
            raise Refused(f"{path} must hold the password alone. Check --etcd-password-file.")
        return AuthRequest(user, password)

    def context(self) -> ssl.SSLContext:
        if (versions := self._versions()) != self._seen:
            self._seen = versions
            try:
                self._context = self._load()
            except Refused as error:
                log.warning("the TLS files for etcd changed, but the old stay in use: %s", error)
        return self._context

    def _versions(self) -> list[object]:
        paths = self._settings.etcd_ca, self._settings.etcd_cert, self._settings.etcd_key
        return [file_version(path) for path in paths if path]

    def _load(self) -> ssl.SSLContext:
        authority, chain = self._settings.etcd_ca, self._settings.etcd_cert
        try:
            context = client_context(authority, "--etcd-ca")
            if chain:
                load_own_certificate(context, chain, self._settings.etcd_key or chain, "--etcd")
        except StartupError as error:
            raise Refused(str(error)) from None
        return context


@contextmanager
def _reading(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8. Check {flag}.") from None
