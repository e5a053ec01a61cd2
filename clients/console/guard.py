"""Who may reach the console, and what its pages may load. It wraps the whole ASGI app.

Every request, for a page, a file or the WebSocket, must name this host, come from no other origin,
and bear the token: first in its address, and from then on in a cookie.
"""

import hmac
import re
import secrets
from urllib.parse import parse_qs

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
REFUSAL = "Forbidden. Open the whole address that `bucketwheel console` printed, with its token.\n"
TILES = re.compile(r"(https?://)(\{s\}\.)?([a-z0-9.-]+(?::\d{1,5})?)/[!-~]*", re.IGNORECASE)


def tiles_source(url: str) -> str:
    """The source in a Content-Security-Policy that allows these tiles. Raises ValueError."""
    parts = TILES.fullmatch(url)
    if not (parts and all(f"{{{name}}}" in url for name in "zxy")):
        raise ValueError(
            "--map-tiles must be an http or https URL with {z}, {x} and {y} in it, such as "
            "https://tiles.example.com/{z}/{x}/{y}.png."
        )
    return f"{parts[1]}{'*.' if parts[2] else ''}{parts[3]}"


class Guard:
    def __init__(self, app: ASGIApp, port: int, map_tiles: str | None) -> None:
        self._app = app
        self._token = secrets.token_urlsafe(32)
        self.address = f"http://{HOST}:{port}/?token={self._token}"
        ending = "" if port == 80 else f":{port}"  # A browser leaves out the default port.
        self._hosts = [HOST + ending, "localhost" + ending]
        self._cookie = f"bucketwheel-console-{port}"  # A browser shares cookies between ports.
        # Vue compiles its templates in the page, and NiceGUI starts from an inline script.
        policy = [
            "default-src 'self'",
            "script-src 'self' 'unsafe-inline' 'unsafe-eval'",
            "style-src 'self' 'unsafe-inline'",
            f"img-src 'self' data: {tiles_source(map_tiles) if map_tiles else ''}".strip(),
            "frame-ancestors 'none'",
            "form-action 'self'",
            "base-uri 'none'",
        ]
        self._headers = {
            "Content-Security-Policy": "; ".join(policy),
            "X-Frame-Options": "DENY",
            "X-Content-Type-Options": "nosniff",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "strict-origin",  # Tile servers want one. It has no path or query.
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        query = parse_qs(scope["query_string"].decode("latin-1"))
        has_token = self._is_token(query.get("token", [""])[0])
        is_admitted = self._is_for_us(headers) and (has_token or self._has_cookie(headers))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = MutableHeaders(scope=message)
                added.update(self._headers)
                if is_admitted and has_token:
                    cookie = f"{self._cookie}={self._token}; Path=/; HttpOnly; SameSite=Strict"
                    added.append("Set-Cookie", cookie)
            await send(message)

        if is_admitted:
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # Before it is accepted, this answers 403.
        else:
            await PlainTextResponse(REFUSAL, 403)(scope, receive, send_with_headers)

    def _is_for_us(self, headers: Headers) -> bool:
        """The host is checked against DNS rebinding."""
        host = headers.get("host", "").lower()
        return host in self._hosts and headers.get("origin") in (None, f"http://{host}")

    def _has_cookie(self, headers: Headers) -> bool:
        """A page on another port is the same site, so its requests bear the cookie too."""
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return False
        return self._is_token(cookie_parser(headers.get("cookie", "")).get(self._cookie, ""))

    def _is_token(self, given: str) -> bool:
        return given.isascii() and hmac.compare_digest(given, self._token)
