"""The liveness and readiness routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from fastapi import APIRouter, Response

from vecpact.contract.errors import VecpactError
from vecpact.server.errors import build_error_response
from vecpact.server.responses import build_json_response

logger = logging.getLogger("vecpact")

HEALTH_PATH = "/v1/health"
NOT_READY_MESSAGE = "the Qdrant server or a model's endpoint is unavailable. The server's log has the details."
_READINESS_TIMEOUT_SECONDS = 3
_TIMEOUT_REASON = f"a dependency did not respond within {_READINESS_TIMEOUT_SECONDS} s"


class ReadinessProbe:
    """Checks a server's dependencies, such as the Qdrant server or a model's endpoint.

    Args:
        checks: Blocking functions that raise VecpactError if a dependency is unavailable.
        async_checks: The same as coroutine functions.
    """

    def __init__(
        self, checks: Sequence[Callable[[], None]], async_checks: Sequence[Callable[[], Awaitable[None]]] = ()
    ) -> None:
        self._checks = checks
        self._async_checks = async_checks
        # A dedicated thread, because requests that are being retried can occupy all threads of the shared pool.
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._latest_run: asyncio.Task[str | None] | None = None

    async def is_ready(self) -> bool:
        """Return whether every check passes within the timeout. If not, the reason is logged."""
        if self._latest_run is None or self._latest_run.done():  # concurrent requests share one run
            self._latest_run = asyncio.create_task(self._find_failure())

        try:
            reason = await asyncio.wait_for(asyncio.shield(self._latest_run), _READINESS_TIMEOUT_SECONDS)
        except TimeoutError:
            reason = _TIMEOUT_REASON
        if reason is not None:
            logger.warning("The server is not ready: %s", reason)
        return reason is None

    async def _find_failure(self) -> str | None:
        try:
            for async_check in self._async_checks:
                await asyncio.wait_for(async_check(), _READINESS_TIMEOUT_SECONDS)
            for check in self._checks:
                await asyncio.wrap_future(self._executor.submit(check))
        except (VecpactError, TimeoutError) as error:
            return str(error) or _TIMEOUT_REASON
        return None


def create_health_router(readiness: ReadinessProbe) -> APIRouter:
    """Return the router for /v1/health/live and /v1/health/ready."""
    router = APIRouter(prefix=HEALTH_PATH)

    @router.get("/live")
    async def get_liveness() -> Response:
        """Respond with 200 while the process is running."""
        return build_json_response({"status": "ready"})

    @router.get("/ready")
    async def get_readiness() -> Response:
        """Respond with 200 if the Qdrant server and all model endpoints are available, and with 503 otherwise."""
        if await readiness.is_ready():
            return build_json_response({"status": "ready"})
        return build_error_response(HTTPStatus.SERVICE_UNAVAILABLE, NOT_READY_MESSAGE)

    return router
