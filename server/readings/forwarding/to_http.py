"""http[s]://: POST each batch as a JSON array. Any 2xx confirms it, and no redirect is followed."""

import asyncio
import base64
import threading
import time
from email.utils import parsedate_to_datetime
from urllib.parse import unquote

import aiohttp
import msgspec
import uvloop
from yarl import URL

from bucketwheel.fastcore.errors import BadRecord, Retry
from bucketwheel.server.errors import SettingError
from bucketwheel.server.readings.forwarding.target import (
    ANSWER_SECONDS,
    CONNECT_SECONDS,
    TLS_OPTIONS,
    ForwardedReading,
    ForwardTarget,
    check_tls_options,
    message,
    slices,
    tls_context,
)
from bucketwheel.server.urls import ServiceUrl

REFUSALS_OF_DATA = {400, 413, 422}
LEAST_RETRY_SECONDS, MOST_RETRY_SECONDS = 0.1, 3600.0
BODY_SECONDS = 1.0
BODY_BYTES_READ = 2**16
BODY_CHARACTERS_SHOWN = 200


def check(url: ServiceUrl) -> None:
    check_tls_options(url, "https")
    try:
        _endpoint(url)
    except ValueError:
        raise SettingError(f"--forward {url} is not a valid URL.") from None


def _endpoint(url: ServiceUrl) -> URL:
    """The query is sent as it was typed, since it may be signed."""
    base, _, query = url.without_login.partition("?")
    pairs = [x for x in query.split("&") if x and unquote(x.partition("=")[0]) not in TLS_OPTIONS]
    query = "&".join(pairs)
    if query.isascii() and " " not in query:
        return URL(f"{URL(base)}?{query}".removesuffix("?"), encoded=True)
    return URL(f"{base}?{query}")


def _authorization(url: ServiceUrl) -> str | None:
    """A password with no user is a bearer token."""
    password = url.password()
    if url.user is None:
        return f"Bearer {password}" if password else None
    login = f"{url.user}:{password or ''}"
    return f"Basic {base64.b64encode(login.encode()).decode()}"


async def _start_of_body(response: aiohttp.ClientResponse) -> bytes:
    """The status has said what became of the readings, so a body that fails changes nothing."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await response.content.readexactly(BODY_BYTES_READ)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
    except (aiohttp.ClientError, TimeoutError):
        return b""


def retry_after(header: str) -> float | None:
    """In seconds, from either of the header's forms. None if it is neither."""
    try:
        seconds = float(int(header))
    except (ValueError, OverflowError):
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return min(max(seconds, LEAST_RETRY_SECONDS), MOST_RETRY_SECONDS)


class HttpTarget(ForwardTarget):
    def __init__(self, url: ServiceUrl, abandoned: threading.Event) -> None:
        self._url = url
        self._endpoint = _endpoint(url)
        self._abandoned = abandoned
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._session: aiohttp.ClientSession | None = None

    def send(self, readings: list[ForwardedReading]) -> None:
        self._runner.run(self._post_in_time(msgspec.json.encode(list(map(message, readings)))))

    def close(self) -> None:
        with self._runner:
            if self._session is not None:
                self._runner.run(self._session.close())

    async def _post_in_time(self, body: bytes) -> None:
        # The loop has stood still since the last call. Let it see a connection that was closed.
        await asyncio.sleep(0.001)
        post = asyncio.create_task(self._post(body))
        try:
            for timeout in slices(ANSWER_SECONDS, self._abandoned, "it did not answer"):
                if (await asyncio.wait([post], timeout=timeout))[0]:
                    return post.result()
        except (aiohttp.ClientError, TimeoutError, InterruptedError) as error:
            post.cancel()
            await asyncio.wait([post])
            if self._session is not None:
                await self._session.close()
                self._session = None
            if isinstance(error, aiohttp.ClientResponseError):  # Its str() has the whole URL.
                raise ConnectionError(f"its answer is not HTTP: {error.message}") from None
            raise

    async def _post(self, body: bytes) -> None:
        if self._session is None:
            tls = tls_context(self._url) if self._url.scheme == "https" else True
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        headers = {"Content-Type": "application/json", "User-Agent": "bucketwheel"}
        if authorization := _authorization(self._url):
            headers["Authorization"] = authorization
        async with self._session.post(
            self._endpoint, data=aiohttp.BytesPayload(body), headers=headers, allow_redirects=False
        ) as response:
            answer = await _start_of_body(response)
        if 200 <= response.status < 300:
            return

        said = self._url.scrub(f"{response.reason} {answer.decode(errors='replace')}")
        if authorization:  # A server may quote the request. Cut only afterwards, or a half stays.
            said = said.replace(authorization.partition(" ")[2], "***")
        cause = f"HTTP {response.status} {' '.join(said.split())[:BODY_CHARACTERS_SHOWN]}"
        if (seconds := retry_after(response.headers.get("Retry-After", ""))) is not None:
            retry = Retry(seconds)
            retry.add_note(cause)
            raise retry
        raise BadRecord(cause) if response.status in REFUSALS_OF_DATA else ConnectionError(cause)
