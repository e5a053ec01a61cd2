"""Answer and log a request that is not valid HTTP, without quoting it.

aiohttp's parse errors quote the line at fault, both in its log and in its answer. That line may be
the Authorization header, as when a token is read from a file with CRLF line endings.
"""

from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bucketwheel.server.logs import log

PARSE_ERRORS = (HttpProcessingError, web.RequestPayloadError)


class RedactingHandler(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, PARSE_ERRORS):
            return refuse_malformed(request, exc)
        return super().handle_error(request, status, exc, message)

    def log_exception(self, *args: Any, **options: Any) -> None:
        """aiohttp reads the rest of a body after the answer, and logs a parse error in it here."""
        if not isinstance(options.get("exc_info"), PARSE_ERRORS):
            super().log_exception(*args, **options)


def refuse_malformed(request: web.BaseRequest, error: BaseException) -> web.Response:
    cause = f"not valid HTTP ({type(error).__name__})"
    log.warning("admin API: refused a request from %s that is %s", request.remote or "here", cause)
    advice = "Look for a stray CR or line break in a header, such as after the token."
    response = web.json_response({"error": f"The request is {cause}. {advice}"}, status=400)
    response.force_close()
    return response
