"""What the clients of embedding endpoints, language models and Qdrant share: URL checks, statuses and retries."""

import logging
import random
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import SplitResult, urlsplit

from vecpact.contract.errors import InputError, UnavailableError
from vecpact.utils.cancellation import is_cancelled
from vecpact.utils.settings import read_api_key

logger = logging.getLogger("vecpact")

CONNECT_TIMEOUT_SECONDS = 5
MIN_ATTEMPTS = 6
MODEL_RETRY_SECONDS = 120  # longer than a per-minute rate limit or the restart of a model server
_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 120
_MIN_LOGGED_DELAY_SECONDS = 5


def parse_url(url: str, schemes: Collection[str], error_message: str) -> SplitResult:
    """Split the URL of a server into its parts.

    Args:
        url: The URL.
        schemes: The allowed schemes.
        error_message: Describes the expected form. It must not repeat the URL, which may contain a key.

    Raises:
        InputError: If the URL has another scheme, no host, an invalid port, credentials or a query.
    """
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise InputError(error_message) from None
    if not has_address or parts.scheme not in schemes or "@" in parts.netloc or parts.query:
        raise InputError(error_message)
    return parts


def build_authorization_header(key_variable: str) -> dict[str, str]:
    """Return the bearer header for the key in this environment variable, or no header if it is not set."""
    key = read_api_key(key_variable)
    return {"authorization": f"Bearer {key}"} if key else {}


def is_authorization_status(status: int) -> bool:
    """Return whether an HTTP status means that the key is missing, wrong or insufficient."""
    return status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def is_invalid_input_status(status: int) -> bool:
    """Return whether an HTTP status means that the server rejects the content or the size of a request."""
    return status in (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)


def is_retryable_status(status: int) -> bool:
    """Return whether an HTTP status reports a temporary failure."""
    if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
        return True
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a response asks the client to wait: Retry-After as a number or a date, or 0."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0


def call_with_retries[T](call: Callable[[], T], min_retry_seconds: float = 0) -> T:
    """Repeat `call` with exponential backoff while it raises UnavailableError.

    The error is raised once there have been `MIN_ATTEMPTS` attempts and the delays add up to `min_retry_seconds`.
    """
    total_delay = 0.0
    attempt = 0
    while True:
        attempt += 1
        try:
            return call()
        except UnavailableError as error:
            is_exhausted = attempt >= MIN_ATTEMPTS and total_delay >= min_retry_seconds
            if is_exhausted or is_cancelled():
                raise
            backoff = min(_FIRST_DELAY_SECONDS * 2 ** (attempt - 1), _MAX_DELAY_SECONDS) * random.uniform(0.5, 1)
            delay = min(error.retry_after, _MAX_RETRY_AFTER_SECONDS) + backoff
            if delay > _MIN_LOGGED_DELAY_SECONDS:
                logger.warning("Retrying in %.0f s: %s", delay, error)
        time.sleep(delay)
        total_delay += delay


def call_model_with_retries[T](call: Callable[[], T]) -> T:
    """Retry a request to a model server for `MODEL_RETRY_SECONDS`, because a failure would end a long job."""
    return call_with_retries(call, MODEL_RETRY_SECONDS)
