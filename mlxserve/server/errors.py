"""Every failure as an HTTP status and a body in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from mlxserve.core.errors import EngineUnavailableError, RequestFailedError, UserError

RETRY_AFTER_SECONDS = 2
CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that left. Only the metrics ever see it."""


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


EXPECTED_ERRORS = (ApiError, UserError, EngineUnavailableError, RequestFailedError, ClientDisconnect)


def as_api_error(error: Exception) -> ApiError:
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
            return ApiError("The client closed the connection.", status=CLIENT_CLOSED_REQUEST)
    return ApiError("The server failed on this request. Its log has the details.", status=500)


async def error_response(request: Request, error: Exception) -> JSONResponse:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        headers = error.headers
        remedy = f"Use {headers['Allow']}." if headers and "Allow" in headers else "The API is under /v1."
        message = f"{error.detail}: {request.method} {request.scope['path']}. {remedy}"
        error = ApiError(message, status=error.status_code)
    failure = as_api_error(error)
    if failure.status == 503:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
    return JSONResponse(failure.body(), failure.status, headers)
