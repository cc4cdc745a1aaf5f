"""The correspondence between gRPC status codes and the HTTP statuses of the gateway and the metrics."""

from http import HTTPStatus

from grpc import StatusCode

_HTTP_STATUS_BY_CODE = {
    StatusCode.OK: HTTPStatus.OK,
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.REQUEST_TIMEOUT,
    StatusCode.ALREADY_EXISTS: HTTPStatus.CONFLICT,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.PRECONDITION_FAILED,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
_CODE_BY_HTTP_STATUS: dict[int, StatusCode] = {status: code for code, status in _HTTP_STATUS_BY_CODE.items()} | {
    HTTPStatus.UNPROCESSABLE_CONTENT: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.BAD_GATEWAY: StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}


def convert_to_status_code(http_status: int) -> StatusCode:
    """Return the code that Qdrant uses over gRPC for an error that has `http_status` over REST."""
    return _CODE_BY_HTTP_STATUS.get(http_status, StatusCode.INTERNAL)


def convert_to_http_status(code: StatusCode) -> int:
    """Return the HTTP status under which the metrics count a call that ended with `code`."""
    return int(_HTTP_STATUS_BY_CODE.get(code, HTTPStatus.INTERNAL_SERVER_ERROR))
