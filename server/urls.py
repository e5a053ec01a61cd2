"""The URL of a database or a broker, which keeps its credentials out of all that is shown.

    postgresql://meters:PASSWORD@db.example/fleet
    postgresql://meters@db.example/fleet?password_file=/run/secrets/db
    postgresql://meters@db.example/fleet?password_env=DB_PASSWORD

Each of them is shown as postgresql://db.example/fleet. Only password() and scrub() do any I/O.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from bucketwheel.server.errors import StartupError

PASSWORD_OPTIONS = ("password", "password_file", "password_env")
# Options that are passed on but never shown, since a service may take a credential in them.
HIDDEN_OPTION = re.compile("pass|pwd|secret|token|key|sig|auth|cred|code|user", re.IGNORECASE)


class ServiceUrl:
    """str() has no credentials, so it can name the service in a log or a file."""

    def __init__(self, text: str) -> None:
        """Raises ValueError, whose message has no part of the text."""
        try:
            parts = urlsplit(text)
            self.port = parts.port
        except ValueError:
            raise ValueError("its host or port is malformed") from None
        if not parts.scheme or "://" not in text or re.search(r"[\0-\x1f\x7f]", text):
            raise ValueError("it is not a URL")
        # After a bare / or ? in a password, the rest of it would pass for the path, and be shown.
        if "#" in text or "@" in parts.path + parts.query:
            raise ValueError("it has a #, or an @ after its host: percent-encode it")
        self.scheme = parts.scheme
        self.host = parts.hostname
        self.address = parts.netloc.rpartition("@")[2]  # The host and port, as typed.
        self.path = parts.path  # Still percent-encoded.
        self.user = unquote(parts.username) if parts.username else None

        self._text = text
        self._pairs: list[tuple[str, str]] = []  # Each option's name, and the option as typed.
        self._passwords = {} if parts.password is None else {"password": unquote(parts.password)}
        for pair in filter(None, parts.query.split("&")):
            name, has_value, value = map(unquote, pair.partition("="))
            if not has_value and re.search("password=.*&", parts.query, re.IGNORECASE):
                raise ValueError("its password may have an &: percent-encode it")
            if name.lower() not in PASSWORD_OPTIONS:
                self._pairs.append((name, pair))
            elif self._passwords:
                raise ValueError("it gives a password in two ways")
            else:
                self._passwords[name.lower()] = value
        self._secrets = {parts.password or ""} | {
            pair.partition("=")[2]
            for name, pair in self._pairs
            if HIDDEN_OPTION.search(name) and name != "user"
        }

    @property
    def options(self) -> dict[str, str]:
        """The query, decoded, without the options that give the password."""
        return {name: unquote(pair.partition("=")[2]) for name, pair in self._pairs}

    @property
    def without_login(self) -> str:
        """For a client, beside `user` and password(). It may hold a token: never show it."""
        return self._with([pair for _, pair in self._pairs])

    def password(self) -> str | None:
        """Read afresh, so call it for each connection. Raises StartupError."""
        password = self._passwords.get("password")
        if (name := self._passwords.get("password_env")) is not None:
            if not (password := os.environ.get(name)):
                raise StartupError(f"The variable that password_env names for {self} is not set.")
        elif (path := self._passwords.get("password_file")) is not None:
            try:
                password = Path(path).read_text(encoding="utf-8-sig").rstrip("\r\n")
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise StartupError(f"Cannot read the password_file of {self}: {cause}.") from None
        self._secrets = self._secrets | {password or ""}  # A new set, since scrub() takes no lock.
        return password

    def scrub(self, text: str) -> str:
        """Return a library's message with *** for each password that this URL has had."""
        with suppress(StartupError):
            self.password()
        forms = {
            form
            for secret in self._secrets - {""}
            for form in (secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1])
        }
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, "***")
        return text

    def __str__(self) -> str:
        return self._with([pair for name, pair in self._pairs if not HIDDEN_OPTION.search(name)])

    def __repr__(self) -> str:
        return f"ServiceUrl({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServiceUrl) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def _with(self, pairs: list[str]) -> str:
        query = f"?{'&'.join(pairs)}" if pairs else ""
        return f"{self.scheme}://{self.address}{self.path}{query}"
