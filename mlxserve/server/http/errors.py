"""Every failure as an HTTP status and a body in the shape of the API that was called."""

import errno
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError
from mlxserve.server.monitoring.record import ID_HEADER, note_failure, record_of

RETRY_AFTER_SECONDS = 2
CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that left. Only the log and the metrics ever see it."""
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        error: dict[str, Any] = {"type": kind, "message": self._anthropic_message()}
        if self.param == "thread":
            # The SDK's tool runner asks for a thread first. At this code it goes on without one.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def _anthropic_message(self) -> str:
        return str(self)


class PromptTooLongError(ApiError):
    """Clients recognise an overflow by its first words, so each API has its maker's."""

    def __init__(self, size: str, max_model_len: int, param: str) -> None:
        message = (
            f"This model's maximum context length is {max_model_len} tokens, reply included, "
            f"but the prompt has {size} tokens. Shorten the prompt."
        )
        super().__init__(message, param=param, code="context_length_exceeded")
        self._sizes = f"{size} tokens > {max_model_len - 1} maximum"
        self._max_model_len = max_model_len

    def _anthropic_message(self) -> str:
        return (
            f"prompt is too long: {self._sizes}. "
            f"This model's context is {self._max_model_len} tokens, reply included. Shorten the prompt."
        )


EXPECTED_ERRORS = (ApiError, UserError, EngineUnavailableError, RequestFailedError, ClientDisconnect)


def lacks_descriptors(error: OSError) -> bool:
    return error.errno in (errno.EMFILE, errno.ENFILE)


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case UserError():
            return ApiError(str(error))
        case EngineUnavailableError():
            return ApiError(str(error), code="engine_unavailable", status=503)
        case RequestFailedError():
            return ApiError(str(error), code="engine_failed", status=500)
        case ClientDisconnect():
            return ApiError(
                "The client closed the connection.", code="client_left", status=CLIENT_CLOSED_REQUEST
            )
        case OSError() if lacks_descriptors(error):
            message = "The server has no file descriptor left. Try again shortly, or raise its `ulimit -n`."
            return ApiError(message, code="too_many_open_files", status=503)
    return ApiError("The server failed on this request. Its log has the details.", status=500)


async def error_response(request: Request, error: Exception) -> JSONResponse:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        headers = error.headers
        remedy = f"Use {headers['Allow']}." if headers and "Allow" in headers else "The API is under /v1."
        message = f"{error.detail}: {request.method} {request.scope['path']}. {remedy}"
        error = ApiError(message, status=error.status_code)
    failure = as_api_error(error)
    note_failure(failure.status, failure.code)
    if failure.status == 503:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
    elif failure.status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    elif failure.status == 415:
        headers = {"Accept-Encoding": "gzip"}
    # The reply to an unexpected error passes no middleware of ours.
    headers = {**(headers or {}), ID_HEADER: record_of(request).id}
    is_anthropic = (
        f"{request.scope['path']}/".startswith("/v1/messages/") or "anthropic-version" in request.headers
    )
    return JSONResponse(failure.anthropic_body() if is_anthropic else failure.body(), failure.status, headers)
