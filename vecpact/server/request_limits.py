"""Middleware that checks a request's sender, size, memory use and upload time before a route runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vecpact.server.disconnects import DisconnectWatcher
from vecpact.server.errors import build_error_response
from vecpact.server.health import HEALTH_PATH
from vecpact.server.metrics import ServerMetrics

_KIB = 2**10
_MIB = 2**20

MAX_BODY_BYTES = 8 * _MIB
IDLE_TIMEOUT_SECONDS = 10  # between two parts of a body
BODY_TIMEOUT_SECONDS = 120  # for the complete body

# Small and large bodies are counted in separate pools, so that bulk requests cannot block queries.
MAX_SMALL_BODY_BYTES = 16 * _KIB
_SMALL_POOL_BYTES = 32 * _MIB
_LARGE_POOL_BODY_COUNT = 4  # that pool holds this many bodies of the maximum size
_REQUEST_OVERHEAD_BYTES = 1 * _KIB

_IDLE_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class RequestPolicy:
    """What differs between the APIs that the middleware protects.

    Attributes:
        check_access: Returns an error response if a request's headers do not entitle it to send its body.
        build_error_response: Returns the response for an HTTP status and a message, in the API's error format.
        max_body_bytes: The maximum size of a request body.
    """

    check_access: Callable[[Scope], Awaitable[Response | None]]
    build_error_response: Callable[[int, str], Response] = build_error_response
    max_body_bytes: int = MAX_BODY_BYTES


class RequestTracker:
    """The number and memory use of the requests in progress.

    Only bytes that have arrived are counted, so a slow client reserves no memory.

    Args:
        max_body_bytes: The maximum size of a request body.
        max_running: The `running_count` at which there is no capacity for another request, or None for no limit.

    Attributes:
        running_count: The number of requests whose body is complete and whose response has not started.
    """

    def __init__(self, max_body_bytes: int = MAX_BODY_BYTES, max_running: int | None = None) -> None:
        self.running_count = 0
        self._max_running = max_running
        self._capacity_by_pool = {"small": _SMALL_POOL_BYTES, "large": _LARGE_POOL_BODY_COUNT * max_body_bytes}
        self._bytes_by_pool = {"small": 0, "large": 0}

    def has_capacity(self, body_size: int) -> bool:
        """Return whether a body of `body_size` bytes fits in its pool in addition to the requests in progress."""
        if self._max_running is not None and self.running_count >= self._max_running:
            return False
        pool = _select_pool(body_size)
        return self._bytes_by_pool[pool] + body_size <= self._capacity_by_pool[pool]

    def add_body(self, body_size: int) -> None:
        """Count a body of `body_size` bytes as in progress."""
        self._bytes_by_pool[_select_pool(body_size)] += body_size + _REQUEST_OVERHEAD_BYTES

    def remove_body(self, body_size: int) -> None:
        """Undo `add_body(body_size)`."""
        self._bytes_by_pool[_select_pool(body_size)] -= body_size + _REQUEST_OVERHEAD_BYTES

    async def wait_until_idle(self, idle_seconds: float) -> None:
        """Return once no request has been running for `idle_seconds`."""
        last_active_time = time.monotonic()
        while time.monotonic() - last_active_time < idle_seconds:
            await asyncio.sleep(_IDLE_POLL_SECONDS)
            if self.running_count:
                last_active_time = time.monotonic()


def _select_pool(body_size: int) -> str:
    return "small" if body_size <= MAX_SMALL_BODY_BYTES else "large"


class _RequestBody:
    """A buffer that keeps its size after it has given up its content, so that a large body is in memory only once."""

    def __init__(self) -> None:
        self.size = 0
        self._buffer = bytearray()

    def append(self, data: bytes) -> None:
        self._buffer += data
        self.size += len(data)

    def pop_content(self) -> bytes:
        content = bytes(self._buffer)
        self._buffer.clear()
        return content


class RequestLimitMiddleware:
    """Reads each request body completely, then runs the route until it ends or its client disconnects.

    The health routes are exempt from all checks.

    Args:
        app: The application to call for each accepted request.
        policy: The access check, error format and size limit.
        metrics: Receives the duration of each request.
        tracker: Counts the requests in progress.
    """

    def __init__(self, app: ASGIApp, policy: RequestPolicy, metrics: ServerMetrics, tracker: RequestTracker) -> None:
        self._app = app
        self._policy = policy
        self._metrics = metrics
        self._tracker = tracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI request."""
        if scope["type"] != "http" or scope["path"].startswith(f"{HEALTH_PATH}/"):
            await self._app(scope, receive, send)
            return
        start_time = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                route_path = getattr(scope.get("route"), "path", "other")
                duration = time.perf_counter() - start_time
                self._metrics.request_seconds.labels(route_path, message["status"]).observe(duration)
            await send(message)

        body = _RequestBody()
        self._tracker.add_body(0)
        try:
            error_response = await self._policy.check_access(scope)
            if error_response is None:
                error_response = self._check_body_size(int(Headers(scope=scope).get("content-length", 0)))
            if error_response is None:
                error_response = await self._read_body(receive, body)
            if error_response is None:
                await self._run_route(scope, body.pop_content(), receive, send_and_record)
        finally:
            self._tracker.remove_body(body.size)

        if error_response is not None:
            await error_response(scope, receive, send_and_record)

    def _check_body_size(self, body_size: int) -> Response | None:
        """Return an error response if `body_size` exceeds the limit for one request or the free memory of its pool."""
        if body_size > self._policy.max_body_bytes:
            limit_mib = self._policy.max_body_bytes / _MIB
            return self._policy.build_error_response(
                HTTPStatus.CONTENT_TOO_LARGE,
                f"the request body exceeds the limit of {limit_mib:g} MiB. Split it into several requests.",
            )
        if not self._tracker.has_capacity(body_size):
            return self._policy.build_error_response(
                HTTPStatus.TOO_MANY_REQUESTS, "too many requests are in progress. Try again shortly."
            )
        return None

    async def _read_body(self, receive: Receive, body: _RequestBody) -> Response | None:
        """Append the request's body to `body`. Return an error response if it cannot be read completely."""
        deadline = time.monotonic() + BODY_TIMEOUT_SECONDS
        while True:
            try:
                async with asyncio.timeout(min(IDLE_TIMEOUT_SECONDS, deadline - time.monotonic())):
                    message = await receive()
            except TimeoutError:
                return self._policy.build_error_response(
                    HTTPStatus.REQUEST_TIMEOUT, "timed out while reading the request body. Send the request again."
                )
            if message["type"] == "http.disconnect":
                return self._policy.build_error_response(
                    HTTPStatus.BAD_REQUEST, "the connection closed before the request body was complete"
                )

            # The body is counted again, because its new size can belong to the other pool.
            self._tracker.remove_body(body.size)
            body.append(message.get("body", b""))
            error_response = self._check_body_size(body.size)
            self._tracker.add_body(body.size)
            if error_response is not None or not message.get("more_body"):
                return error_response

    async def _run_route(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the application on a complete body, and cancel it if the client disconnects before the response."""
        unread_messages: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]
        is_running = True

        def mark_finished() -> None:
            nonlocal is_running
            if is_running:
                is_running = False
                self._tracker.running_count -= 1

        async def replay_body() -> Message:
            return unread_messages.pop() if unread_messages else await receive()

        async def send_response(message: Message) -> None:
            mark_finished()  # the remaining time depends only on how fast the client reads
            await send(message)

        self._tracker.running_count += 1
        try:
            async with DisconnectWatcher(receive, lambda: is_running):
                await self._app(scope, replay_body, send_response)
        finally:
            mark_finished()
