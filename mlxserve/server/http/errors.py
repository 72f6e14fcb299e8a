"""Turns every failure into an HTTP status and a message. Each API has its own body for them."""

import errno
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError
from mlxserve.server.monitoring.record import ID_HEADER, note_failure, record_of

RETRY_AFTER_SECONDS = 2
CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that left. Only the log and the metrics ever see it."""


class ApiError(Exception):
    """An error for the client to read. `param` names the field at fault, and `code` is for programs."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class PromptTooLongError(ApiError):
    """The prompt leaves no room for a reply. Clients recognise this by OpenAI's first words."""

    def __init__(self, size: str, max_model_len: int, param: str, image_tokens: int = 0) -> None:
        self.remedy = "Shorten the prompt."
        if image_tokens:
            self.remedy += (
                f" Its images take {image_tokens} or more: send fewer, or lower --image-max-tokens."
            )
        message = (
            f"This model's maximum context length is {max_model_len} tokens, reply included, "
            f"but the prompt has {size} tokens. {self.remedy}"
        )
        super().__init__(message, param=param, code="context_length_exceeded")
        self.size = size
        self.max_model_len = max_model_len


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
    """Return the response to an error, with the body that `pipeline.error_body` chooses."""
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
    return JSONResponse(request.app.state.error_body(request, failure), failure.status, headers)
