"""What the admin API's routes share: reading a request's query, and writing an answer as JSON.

A device id travels in the query, where no "/" or ".." in it means anything. JSON is written by the
standard library, which escapes all but ASCII: so lone surrogates survive, and it is safe to print.
"""

import json
from collections.abc import AsyncIterable, Awaitable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

from aiohttp import web

from bucketwheel.server.admin.backend import PartialAnswer

LONGEST_WATCH_SECONDS = 60


async def json_answer(answer: Awaitable[object]) -> web.Response:
    try:
        return web.json_response(await answer)
    except PartialAnswer as partial:
        return web.json_response(partial.body, status=503)


def id_in(request: web.Request) -> str:
    try:
        (id,) = parse_qs(request.rel_url.raw_query_string, errors="surrogatepass")["id"]
    except (KeyError, ValueError):
        raise web.HTTPBadRequest(text="Name one device: ?id=ID, in escaped UTF-8.") from None
    return id


def number_in(request: web.Request, name: str, *, default: float, most: float) -> float:
    with suppress(ValueError):
        if 0 < (number := float(request.query.get(name, default))) <= most:
            return number
    raise web.HTTPBadRequest(text=f"{name} must be a number above 0 and at most {most}.")


def whole_number_in(request: web.Request, name: str, *, default: int, least: int, most: int) -> int:
    with suppress(ValueError):
        if least <= (number := int(request.query.get(name, default))) <= most:
            return number
    raise web.HTTPBadRequest(text=f"{name} must be a whole number from {least} to {most}.")


async def write_array(
    request: web.Request,
    slices: AsyncIterable[list[Any]],
    *,
    within: tuple[Mapping[str, Any], str] | None = None,
    status: int = 200,
) -> web.StreamResponse:
    """A slice at a time, and no faster than the client reads.

    `within` is an object to wrap the array in, and the name of the field that it becomes.
    """
    response = web.StreamResponse(status=status, headers={"Content-Type": "application/json"})
    opening, closing = "[", "]"
    if within:
        fields, name = within
        opening, closing = json.dumps({**fields, name: []}).removesuffix("]}"), "]}"
    with suppress(ConnectionError):  # The client has left.
        await response.prepare(request)
        await response.write(opening.encode())
        separator = ""
        async for rows in slices:
            await response.write(f"{separator}{json.dumps(rows)[1:-1]}".encode())
            separator = ", "
        await response.write(closing.encode())
    return response
