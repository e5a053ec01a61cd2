"""Which token a request to the admin port needs. Each token may do all that a smaller one may.

    read.token      GET, except under /tap
    command.token   also POST /send, and everything under /jobs
    admin.token     all else, so a new route that changes something is closed to the other two

The Unix socket asks for no token, since its mode admits only the folder's owner.
"""

import hmac
from collections.abc import Mapping
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from bucketwheel.clients.admin_files import (
    COMMAND_TOKEN_FILE,
    READ_TOKEN_FILE,
    TOKEN_FILE,
    TOKEN_FILES,
)
from bucketwheel.server.logs import log

# Set in the task of each request to the port.
_admitted_by = ContextVar("admitted_by", default=TOKEN_FILE)


def current_access() -> str:
    """That of the request in progress: read, command or admin."""
    return _admitted_by.get().removesuffix(".token")


def token_needed(method: str, path: str) -> str:
    """The file of the smallest token that may make this request."""
    section = path.removeprefix("/").partition("/")[0]
    if section == "tap":  # It shows every byte that devices send.
        return TOKEN_FILE
    if method in ("GET", "HEAD"):
        return READ_TOKEN_FILE
    if section == "jobs" or (method, path) == ("POST", "/send"):
        return COMMAND_TOKEN_FILE
    return TOKEN_FILE


def token_guard(tokens: Mapping[str, str]) -> Middleware:
    """`tokens` has each token by the name of its file."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (borne := _token_borne(request, tokens)) is None:
            log.warning("admin API: refused %s, which had no valid token", request.remote)
            message = (
                "The token is missing or wrong. The tokens are in the data folder: "
                f"{', '.join(TOKEN_FILES)}."
            )
            return _refusal(401, message, "Bearer")
        # Judge the route that will run, however the request has spelt its path.
        resource = request.match_info.route.resource
        needed = token_needed(request.method, resource.canonical if resource else request.path)
        if TOKEN_FILES.index(borne) >= TOKEN_FILES.index(needed):
            _admitted_by.set(borne)
            return await handler(request)
        log.warning("admin API: refused %s, which had %s, not %s", request.remote, borne, needed)
        message = (
            f"Nothing was done: {request.method} {request.path} needs the token in {needed}, "
            f"and this is the one in {borne}."
        )
        return _refusal(403, message, 'Bearer error="insufficient_scope"')

    return check


def _token_borne(request: web.Request, tokens: Mapping[str, str]) -> str | None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not given.isascii():
        return None
    matches = [name for name, token in tokens.items() if hmac.compare_digest(given.strip(), token)]
    return matches[0] if matches else None


def _refusal(status: int, message: str, challenge: str) -> web.Response:
    headers = {"WWW-Authenticate": challenge}
    return web.json_response({"error": message}, status=status, headers=headers)
