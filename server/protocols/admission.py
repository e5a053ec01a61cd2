"""Which ids a built-in protocol admits. Any thread may ask, the reader's included."""

import logging
import re
import time
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path

from bucketwheel.server import Settings, StartupError

RECHECK_SECONDS = 1.0
COMMENT = re.compile(r"(?<!\S)#.*")

Admit = Callable[[str], bool]

log = logging.getLogger("bucketwheel")


class Admission:
    """An id must pass both --allow-devices and the app's admit=, of those that are given."""

    def __init__(self, protocol: str, admit: Admit | None) -> None:
        self._protocol = protocol
        self._admit = admit
        self._allowed: AllowList | None = None

    def set_up(self, settings: Settings, hosts: list[str]) -> None:
        self._allowed = AllowList(settings.allow_devices) if settings.allow_devices else None
        if self._allowed or self._admit or settings.tls_client_ca or settings.allow_anonymous:
            return
        for host in hosts:
            if not ip_address(host).is_loopback:
                raise StartupError(
                    f"On {host}, anyone who reaches {self._protocol} could write as any device. "
                    "Give --allow-devices FILE, or /tls with --tls-client-ca, or, on a network "
                    "that you trust, --allow-anonymous."
                )

    def refusal(self, id: str) -> str | None:
        """Why the id is not admitted, or None if it is."""
        if self._allowed is not None and id not in self._allowed:
            return f"{id!r:.100} is not in --allow-devices"
        if self._admit is not None and not self._admit(id):
            return f"admit= has refused {id!r:.100}"
        return None


class AllowList:
    """A file with an id on each line, in any letter case. A word with # first starts a comment."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: object = None
        self._checked_at = time.monotonic()
        self._ids: frozenset[str] = frozenset()
        if problem := self._read_if_changed():
            raise StartupError(f"{problem}.")

    def __contains__(self, id: str) -> bool:
        if (now := time.monotonic()) - self._checked_at >= RECHECK_SECONDS:
            self._checked_at = now
            if problem := self._read_if_changed():
                log.error("%s, so its last ids stay in force", problem)
        return id.casefold() in self._ids

    def _read_if_changed(self) -> str | None:
        """Returns the problem, if there is one."""
        try:
            status = self._path.stat()
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if version == self._version:
                return None
            text = self._path.read_text(encoding="utf-8-sig")
        except OSError as error:
            return f"Cannot read --allow-devices {self._path}: {error.strerror}"
        except UnicodeDecodeError:
            return f"Cannot read --allow-devices {self._path}: it is not saved as UTF-8"
        lines = (COMMENT.sub("", line).strip() for line in text.casefold().splitlines())
        self._ids, self._version = frozenset(filter(None, lines)), version
        if not self._ids:
            log.warning("--allow-devices %s lists no id, so every device is refused", self._path)
        return None
