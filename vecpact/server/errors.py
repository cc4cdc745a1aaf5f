"""Conversion of exceptions to HTTP responses in OpenAI's error format."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from vecpact.contract.errors import (
    ContractMismatch,
    InputError,
    InvalidVector,
    OverloadedError,
    UnavailableError,
    VecpactError,
    format_value,
)

_MAX_PARAM_LENGTH = 80
ERROR_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"connection": "close"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


class ApiError(VecpactError):
    """A request that the server rejects.

    Attributes:
        param: The request field that caused the error.
        status: The HTTP status of the response.
        code: A machine-readable error code, if OpenAI's API defines one for this error.
    """

    def __init__(
        self, message: str, *, param: str, status: int = HTTPStatus.BAD_REQUEST, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


def build_error_response(
    status: int,
    message: str,
    *,
    param: str | None = None,
    code: str | None = None,
    details: Mapping[str, object] | None = None,
) -> Response:
    """Return a response in OpenAI's error format.

    Args:
        status: The HTTP status, which also determines the error's `type` and the response headers.
        message: The explanation for the user.
        param: The request field that caused the error.
        code: A machine-readable error code.
        details: Additional keys of the error object.
    """
    error = {"message": message, "type": _get_error_type(status), "param": param, "code": code, **(details or {})}
    # json.dumps escapes everything outside ASCII, so unlike orjson it can encode a lone surrogate from the request.
    body = json.dumps({"error": error})
    return Response(body, int(status), ERROR_HEADERS_BY_STATUS.get(status), "application/json")


def install_error_handlers(app: FastAPI) -> None:
    """Make `app` respond in OpenAI's error format to library, validation and routing errors."""
    for error_class in (VecpactError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, _handle_error)


def _get_error_type(status: int) -> str:
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "rate_limit_error"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "server_error"
    return "invalid_request_error"


async def _handle_error(request: Request, error: Exception) -> Response:
    message = str(error)
    match error:
        case ApiError():
            return build_error_response(error.status, message, param=error.param, code=error.code)
        case ContractMismatch():
            differences = [difference.to_json() for difference in error.differences]
            return build_error_response(
                HTTPStatus.CONFLICT, message, code="contract_mismatch", details={"differences": differences}
            )
        case InvalidVector():
            return build_error_response(
                HTTPStatus.UNPROCESSABLE_CONTENT,
                message,
                code="invalid_vector",
                details={"row": error.row, "id": error.id},
            )
        case RequestValidationError():
            return _build_validation_response(error)
        case HTTPException():
            return build_error_response(
                error.status_code, f"{error.detail}. See /openapi.json for the server's routes."
            )
        case _:
            return build_error_response(_get_http_status(error), message)


def _get_http_status(error: Exception) -> HTTPStatus:
    if isinstance(error, InputError):
        return HTTPStatus.BAD_REQUEST
    if isinstance(error, OverloadedError):  # a subclass of UnavailableError
        return HTTPStatus.TOO_MANY_REQUESTS
    if isinstance(error, UnavailableError):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.INTERNAL_SERVER_ERROR


def _build_validation_response(error: RequestValidationError) -> Response:
    """Describe the first problem that pydantic reports."""
    problem = error.errors()[0]
    field_path = ".".join(str(part) for part in problem["loc"][1:])  # the first part is "body" or "query"
    if problem["type"] == "json_invalid" or not field_path:
        return build_error_response(
            HTTPStatus.BAD_REQUEST,
            "the request body must be one JSON object in UTF-8, sent with Content-Type: application/json",
        )

    if problem["type"] == "extra_forbidden":
        message = f"{format_value(field_path)} is not a field of this request. Remove it."
    else:
        message = f"{format_value(field_path)} is invalid: {problem['msg']}"
    return build_error_response(HTTPStatus.BAD_REQUEST, message, param=field_path[:_MAX_PARAM_LENGTH])
