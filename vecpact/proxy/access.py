"""The checks that run before a request's body is read. Qdrant decides which keys are valid."""

import time
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import Scope

from vecpact.contract.errors import UnavailableError
from vecpact.index.state import REFRESH_SECONDS
from vecpact.proxy.caller import Caller
from vecpact.proxy.errors import ForbiddenOperation, UpstreamError
from vecpact.proxy.upstream import Upstream
from vecpact.proxy.view_cache import insert_bounded
from vecpact.server.access import has_loopback_host
from vecpact.server.request_limits import MAX_SMALL_BODY_BYTES
from vecpact.utils.http import is_authorization_status

MAX_CACHED_CREDENTIALS = 1024
_METRICS_PATHS = ("/metrics", "/v1/metrics")


class AccessChecker:
    """Asks Qdrant whether it accepts a caller, and caches a positive result for a few seconds.

    Each method raises UpstreamError if Qdrant refuses the caller, UnavailableError if it does not respond, and
    ForbiddenOperation if it requires no key and the request is not addressed to a loopback name.
    """

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._expiry_by_credentials: dict[bytes, float] = {}  # values of time.monotonic()
        self._key_requirement_expiry = 0.0

    async def check_api_request(self, scope: Scope) -> None:
        """Check a request that the proxy answers itself. It needs a key that Qdrant accepts, of any kind."""
        headers = Headers(scope=scope)
        caller = Caller.from_headers(headers.items())
        try:
            await self._check_host(headers)
            await self._check_credentials(caller)
        except UnavailableError:
            # Metrics are most useful during an outage, so credentials that were valid before it keep access to them.
            if scope["path"] not in _METRICS_PATHS or not self._was_accepted(caller, headers):
                raise

    async def check_qdrant_request(self, scope: Scope) -> None:
        """Check a request for Qdrant. Its key is checked here only if its body can occupy much shared memory."""
        headers = Headers(scope=scope)
        await self._check_host(headers)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_SMALL_BODY_BYTES:
            await self._check_credentials(Caller.from_headers(headers.items()))

    async def is_key_required(self) -> bool:
        """Return whether Qdrant refuses a request that has no key."""
        started_at = time.monotonic()
        if started_at < self._key_requirement_expiry:
            return True

        try:
            await self._check_credentials(Caller())
        except UpstreamError as error:
            if not is_authorization_status(error.status):
                raise
            self._key_requirement_expiry = started_at + REFRESH_SECONDS
            return True
        self._key_requirement_expiry = 0
        return False

    async def _check_host(self, headers: Headers) -> None:
        if not has_loopback_host(headers) and not await self.is_key_required():
            raise ForbiddenOperation(
                "Qdrant requires no API key, so the Host header must be localhost or a loopback address. To accept "
                "other host names, start Qdrant with QDRANT__SERVICE__API_KEY set."
            )

    async def _check_credentials(self, caller: Caller) -> None:
        credentials_hash = caller.credentials_hash
        started_at = time.monotonic()
        if started_at < self._expiry_by_credentials.get(credentials_hash, 0):
            return

        try:
            await self._upstream.check_credentials(caller)
        except UpstreamError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise UnavailableError(f"Qdrant responded with status {error.status}. Try again shortly.") from None
            self._expiry_by_credentials.pop(credentials_hash, None)
            raise
        expiry = started_at + REFRESH_SECONDS
        insert_bounded(self._expiry_by_credentials, credentials_hash, expiry, MAX_CACHED_CREDENTIALS)

    def _was_accepted(self, caller: Caller, headers: Headers) -> bool:
        """Return whether the request passed both checks when Qdrant last responded."""
        is_host_allowed = has_loopback_host(headers) or self._key_requirement_expiry > 0
        return is_host_allowed and caller.credentials_hash in self._expiry_by_credentials
