"""The errors of the proxy, and the status and message with which a client receives an error."""

from http import HTTPStatus

from vecpact.contract.errors import (
    ContractMismatch,
    InputError,
    InvalidVector,
    NotFoundError,
    OverloadedError,
    ParityError,
    Refused,
    UnavailableError,
    UndeclaredContractError,
    VecpactError,
    format_value,
)
from vecpact.proxy.caller import FINGERPRINT_HEADER

UNKNOWN_ROUTE_REASON = "the proxy does not know it, and it may write"
SNAPSHOT_REASON = "a snapshot replaces vectors and the contract without a check"


class UpstreamError(VecpactError):
    """Qdrant refused a request that the proxy sent for a caller. The message is Qdrant's own.

    Attributes:
        status: The HTTP status of Qdrant's response.
    """

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ForbiddenOperation(VecpactError):
    """A route or a change that the proxy forwards for no caller."""


class BodyTooLargeError(InputError):
    """A request body exceeds the size limit."""


# A subclass precedes its base class. Qdrant's clients treat 409 as "already exists", so no refusal has that status.
_STATUS_BY_ERROR_CLASS: dict[type[VecpactError], HTTPStatus] = {
    ForbiddenOperation: HTTPStatus.FORBIDDEN,
    NotFoundError: HTTPStatus.NOT_FOUND,
    BodyTooLargeError: HTTPStatus.CONTENT_TOO_LARGE,
    InputError: HTTPStatus.BAD_REQUEST,
    InvalidVector: HTTPStatus.BAD_REQUEST,
    ContractMismatch: HTTPStatus.BAD_REQUEST,
    ParityError: HTTPStatus.BAD_REQUEST,
    Refused: HTTPStatus.BAD_REQUEST,
    OverloadedError: HTTPStatus.TOO_MANY_REQUESTS,
    UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def get_http_status(error: VecpactError) -> int:
    """Return the HTTP status of the response to a request that failed with `error`."""
    if isinstance(error, UpstreamError):
        return error.status
    for error_class, status in _STATUS_BY_ERROR_CLASS.items():
        if isinstance(error, error_class):
            return status.value
    return HTTPStatus.INTERNAL_SERVER_ERROR.value


def format_error(error: VecpactError) -> str:
    """Return the message for the client. A prefix distinguishes the proxy's errors from Qdrant's."""
    if isinstance(error, UpstreamError):
        return str(error)
    if isinstance(error, UndeclaredContractError):
        # qdrant-client shows only the first 200 bytes of a response, so the advice is short.
        return f"vecpact: {error.cause}. Embed with the proxy's /v1/embeddings, or set the header {FINGERPRINT_HEADER}."
    return f"vecpact: {error}"


def build_route_error(route: str, reason: str = UNKNOWN_ROUTE_REASON) -> ForbiddenOperation:
    """Build the error for a REST route or a gRPC method that the proxy does not forward."""
    return ForbiddenOperation(
        f"{format_value(route, limit=200)} is refused, because {reason}. An administrator can send it to Qdrant "
        "directly."
    )
