"""Translates the failures of a Qdrant server to vecpact's errors."""

import re
from http import HTTPStatus

from vecpact.contract.errors import AlreadyExistsError, NotFoundError, UnavailableError, VecpactError, format_value
from vecpact.utils.http import is_authorization_status, is_retryable_status

_ERROR_FIELD_PATTERN = re.compile(r'"error":"(.*)"}')
_MAX_REASON_LENGTH = 400


class UnindexedFilterError(VecpactError):
    """A server in strict mode refused a filter on a payload key that has no index."""


def build_unreachable_error(location: str, cause: Exception) -> UnavailableError:
    """Build the error for a request that got no response."""
    advice = "Check the server and the URL"
    if "CERTIFICATE_VERIFY_FAILED" in str(cause):
        advice += ", and set SSL_CERT_FILE to the certificate of the authority that signed the server's certificate"
    return UnavailableError(f"{location} cannot be reached ({cause!r}). {advice}.")


def build_response_error(location: str, status: int, body: str, retry_after: float = 0) -> VecpactError:
    """Build the error for a failed response. It is an UnavailableError if a retry may succeed.

    Args:
        location: The collection, for the message.
        status: The HTTP status.
        body: The text of the response.
        retry_after: The number of seconds that the server asks the client to wait.
    """
    error_field = _ERROR_FIELD_PATTERN.search(body)
    reason = format_value(error_field[1] if error_field else body, _MAX_REASON_LENGTH)

    if "Index required but not found" in body:
        return UnindexedFilterError(f"{location} refused a filter: {reason}")
    if is_authorization_status(status) and "Forbidden: Limit" not in body:  # an exceeded limit has status 403 too
        return VecpactError(f"{location} denies access: {reason}. Set QDRANT_API_KEY to a key that allows this.")
    if is_retryable_status(status) or status == HTTPStatus.NOT_IMPLEMENTED:  # every 5xx status is retried
        message = f"{location} cannot be reached or is not ready: {reason}. Check the server and the URL."
        return UnavailableError(message, retry_after)

    message = f"{location} refused a request: {reason}"
    if status == HTTPStatus.NOT_FOUND:
        return NotFoundError(message)
    if status == HTTPStatus.CONFLICT or "already exists" in body:
        return AlreadyExistsError(message)
    return VecpactError(message)
