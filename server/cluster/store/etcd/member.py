"""Calls to one member of etcd, over HTTP, logging in when it asks.

Nothing here has a time-out, and nothing that may have been done is sent again: see failover.py.
Every failure is raised as one of the kinds in messages.py or ../__init__.py.
"""

import asyncio
import errno
import io
import os
import socket
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec

from bucketwheel.server.cluster.store import StoreRefused, Unreachable
from bucketwheel.server.cluster.store.etcd.messages import (
    NOT_AN_ETCD,
    Absent,
    Answer,
    AuthRequest,
    Failure,
    LoginNeeded,
    LoginNotNeeded,
    NotDone,
    NotEtcd,
    Range,
    Streamed,
    Token,
    Unfit,
    Version,
    fault,
)
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.logs import log
from bucketwheel.server.net.tls import client_context, describe, file_version, load_own_certificate
from bucketwheel.server.settings import Settings

MAX_PASSWORD_CHARACTERS = 4096
A = TypeVar("A", bound=Answer)

MAX_ERROR_BYTES = 4096


class Credentials:
    """The password and the certificates that etcd asks for. A changed file needs no restart."""

    def __init__(self, settings: Settings) -> None:
        """Raises StoreRefused for a file that cannot be used."""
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
            raise StoreRefused(f"{path} must hold the password alone. Check --etcd-password-file.")
        return AuthRequest(user, password)

    def context(self) -> ssl.SSLContext:
        if (versions := self._versions()) != self._seen:
            self._seen = versions
            try:
                self._context = self._load()
            except StoreRefused as error:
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
            raise StoreRefused(str(error)) from None
        return context


@contextmanager
def _reading(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreRefused(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
    except UnicodeDecodeError:
        raise StoreRefused(f"{path} is not UTF-8. Check {flag}.") from None


# TCP's own probes keep a quiet watch known to firewalls, and end it in 5 s if one has forgotten it.
KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPALIVE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3}


@dataclass
class Access:
    """What the members of one etcd have in common."""

    credentials: Credentials
    root: bytes
    token: str = ""
    cluster_id: int | None = None  # That of the first to answer.


def new_session() -> aiohttp.ClientSession:
    """It has no limit on connections, so that no call waits for another's."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_new_socket),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        # Without this, a member that is cut off from the rest lets calls and watches hang.
        headers={"Grpc-Metadata-hasleader": "true", "Content-Type": "application/json"},
    )


class EtcdMember:
    def __init__(self, url: str, session: aiohttp.ClientSession, access: Access) -> None:
        self.url = url
        self._session = session
        self._access = access
        self._logging_in = asyncio.Lock()

    async def call(self, path: str, request: object, kind: type[A]) -> A:
        return await self._logged_in(partial(self._call, path, request, kind))

    async def call_stream(self, path: str, request: object, kind: type[A]) -> A:
        """For a stream that has one answer."""
        return await self._logged_in(partial(self._call_stream, path, request, kind))

    async def release(self) -> str:
        """The release of etcd that it runs, such as 3.5.30. Asking needs no user and no leader."""
        with self._translating():
            async with self._session.get(
                f"{self.url}/version", ssl=self._access.credentials.context(), allow_redirects=False
            ) as response:
                return msgspec.json.decode(await response.read(), type=Version).etcdserver

    async def confirm(self) -> Answer:
        """Read linearizably, which a member can do only while it is in touch with a majority."""
        return await self.call("kv/range", Range(self._access.root), Answer)

    async def open(self, path: str, request: object) -> aiohttp.ClientResponse:
        """Start a stream, for answers() to read. Closing it makes that raise Unreachable."""
        return await self._post(path, request, self._access.token)

    async def answers(
        self, stream: aiohttp.ClientResponse, kind: type[A]
    ) -> AsyncGenerator[A, None]:
        """Yield them for as long as it lasts, and then raise Unreachable."""
        line_kind = Streamed[kind]  # type: ignore[valid-type]
        unfinished = bytearray()
        with self._translating():
            async with stream:
                async for chunk in stream.content.iter_any():  # Lines are too long for readline.
                    *ends, rest = chunk.split(b"\n")
                    for end in ends:
                        line = msgspec.json.decode(unfinished + end, type=line_kind, strict=False)
                        unfinished.clear()
                        if line.result is None:
                            raise self.fault(line.error.message if line.error else "")
                        yield self._checked(line.result)
                    unfinished += rest
        raise Unreachable(f"etcd at {self.url} ended the stream")

    def fault(self, message: str, status: int = 503) -> Exception:
        return fault(self.url, self._access.root.decode(), message, status)

    async def _logged_in(self, attempt: Callable[[str], Awaitable[A]]) -> A:
        """Call attempt(token), and once more with a new token if this member wants one."""
        token = self._access.token
        try:
            return await attempt(token)
        except LoginNeeded:
            if not await self._log_in(stale=token):
                raise
        try:
            return await attempt(self._access.token)
        except LoginNeeded as error:  # Users or roles were changed just now.
            raise NotDone(str(error)) from None

    async def _log_in(self, stale: str) -> bool:
        """Replace that token, unless another call has. Return False if there is no user."""
        async with self._logging_in:
            if (login := self._access.credentials.login()) is None:
                return False
            if self._access.token == stale:
                try:
                    answer = await self._call("auth/authenticate", login, Token, token="")
                    self._access.token = answer.token
                except LoginNotNeeded:
                    self._access.token = ""
                except Unreachable as error:
                    raise NotDone(str(error)) from None
            return True

    async def _call(self, path: str, request: object, kind: type[A], token: str) -> A:
        with self._translating():
            async with await self._post(path, request, token) as response:
                body = await response.read()
            return self._checked(msgspec.json.decode(body, type=kind, strict=False))

    async def _call_stream(self, path: str, request: object, kind: type[A], token: str) -> A:
        async with aclosing(self.answers(await self._post(path, request, token), kind)) as answers:
            answer = await anext(answers)
            with suppress(Unreachable):
                await anext(answers)  # Reading on to its end lets its connection be reused.
            return answer

    async def _post(self, path: str, request: object, token: str) -> aiohttp.ClientResponse:
        with self._translating():
            response = await self._session.post(
                f"{self.url}/v3/{path}",
                data=io.BytesIO(msgspec.json.encode(request)),
                headers={"Authorization": token} if token else None,
                ssl=self._access.credentials.context(),
                allow_redirects=False,
            )
            if response.status == 200:
                return response
            async with response:
                body = await response.content.read(MAX_ERROR_BYTES)
        raise self.fault(_message_in(body), response.status)

    def _checked(self, answer: A) -> A:
        if self._access.cluster_id is None:
            self._access.cluster_id = answer.header.cluster_id
        if answer.header.cluster_id != self._access.cluster_id:
            raise NotEtcd(
                f"{self.url} is of another etcd cluster than the one that answered first. "
                "Give --etcd the members of one cluster."
            )
        return answer

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientConnectorCertificateError as error:
            raise Unfit(
                f"Cannot trust etcd at {self.url}: {_cause(error.certificate_error)}. Check "
                "--etcd-ca, and that the member's certificate names the host in its URL."
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise Absent(
                f"cannot connect to etcd at {self.url}: {_cause(error.os_error)}"
            ) from None
        except (aiohttp.ClientResponseError, msgspec.DecodeError):
            raise Unfit(f"{self.url} does not answer as etcd does. {NOT_AN_ETCD}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(f"the connection to etcd at {self.url} broke: {error}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return describe(error)
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return os.strerror(error.errno)  # asyncio's own words only repeat the address.
    return str(error) or "it hung up"


def _message_in(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=Failure).message
    except msgspec.DecodeError:
        return body.decode(errors="replace")


def _new_socket(address: tuple[Any, ...]) -> socket.socket:
    made = withhold(socket.socket(*address[:3]))
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
