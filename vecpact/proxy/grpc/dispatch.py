"""Dispatch of each incoming call to its handler, with the limits, error statuses and metrics that all calls share."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import grpc
from prometheus_client import Histogram

from vecpact.contract.errors import InputError, OverloadedError, VecpactError
from vecpact.proxy.caller import Caller
from vecpact.proxy.errors import build_route_error, format_error
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.grpc import methods
from vecpact.proxy.grpc.call import UnaryCall
from vecpact.proxy.grpc.statuses import convert_to_http_status, convert_to_status_code
from vecpact.proxy.grpc.upstream import CallOptions, GrpcUpstream, Metadata
from vecpact.server.request_limits import BODY_TIMEOUT_SECONDS, RequestTracker

type _Context = grpc.aio.ServicerContext
type _Responder = Callable[[_Context], Awaitable[bytes | None]]

_UNKNOWN_ROUTE = "other"
_INTERNAL_SERVICE_REASON = "it is for the peers of a Qdrant cluster, which must connect to each other directly"
_RETRY_METADATA = (("retry-after", "1"),)
_RETRYABLE_CODES = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE)


class _RequestTimeoutError(Exception):
    """A client has started a call and has not sent its request."""


class CallDispatcher:
    """The generic handler of a `grpc.aio` server for all methods.

    Every method is registered as if its requests were a stream, which is the same on the wire. So its handler starts
    before the request has arrived, and can limit the time that this takes.

    Args:
        gateway: The rules that requests must satisfy.
        upstream: The channel to Qdrant.
        tracker: Counts the requests in progress.
        request_seconds: Receives the duration of each call, labeled with its method and HTTP status.
    """

    def __init__(
        self, gateway: Gateway, upstream: GrpcUpstream, tracker: RequestTracker, request_seconds: Histogram
    ) -> None:
        self._gateway = gateway
        self._upstream = upstream
        self._tracker = tracker
        self._request_seconds = request_seconds

        self._rpc_handlers = {}
        for method, handler in (methods.PASSED_METHODS | methods.GUARDED_METHODS).items():
            behavior = self._create_behavior(method, partial(self._respond_once, method, handler))
            self._rpc_handlers[method] = grpc.stream_unary_rpc_method_handler(behavior)
        for method in methods.PASSED_STREAMING_METHODS:
            behavior = self._create_behavior(method, partial(self._respond_with_stream, method))
            self._rpc_handlers[method] = grpc.stream_stream_rpc_method_handler(behavior)

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        """Return the handler of a call. This implements `grpc.GenericRpcHandler`."""
        if details.method in self._rpc_handlers:
            return self._rpc_handlers[details.method]
        behavior = self._create_behavior(_UNKNOWN_ROUTE, partial(_refuse_method, details.method))
        return grpc.stream_unary_rpc_method_handler(behavior)

    def _create_behavior(
        self, route: str, respond: _Responder
    ) -> Callable[[AsyncIterator[bytes], _Context], Awaitable[bytes | None]]:
        """Wrap `respond` in the conversion of errors to statuses and in the measurement of its duration."""

        async def run_call(requests: AsyncIterator[bytes], context: _Context) -> bytes | None:
            start_time = time.perf_counter()
            try:
                response = await respond(context)
            except (VecpactError, grpc.aio.AioRpcError, _RequestTimeoutError) as error:
                code, message, trailing_metadata = self._describe_error(error)
            except Exception:
                self._record_duration(route, grpc.StatusCode.INTERNAL, start_time)
                raise
            else:
                self._record_duration(route, grpc.StatusCode.OK, start_time)
                return response

            self._record_duration(route, code, start_time)
            await context.abort(code, message, trailing_metadata)
            return None

        return run_call

    def _describe_error(self, error: Exception) -> tuple[grpc.StatusCode, str, Metadata]:
        """Return the code, message and trailing metadata of a failed call. Those from Qdrant are not changed."""
        if isinstance(error, VecpactError):
            code = convert_to_status_code(self._gateway.report_error(error))
            return code, format_error(error), _RETRY_METADATA if code in _RETRYABLE_CODES else ()
        if isinstance(error, grpc.aio.AioRpcError):
            return error.code(), error.details() or "", tuple(error.trailing_metadata() or ())
        return grpc.StatusCode.DEADLINE_EXCEEDED, "vecpact: timed out while reading the request. Send it again.", ()

    def _record_duration(self, route: str, code: grpc.StatusCode, start_time: float) -> None:
        self._request_seconds.labels(route, convert_to_http_status(code)).observe(time.perf_counter() - start_time)

    async def _respond_once(self, method: str, handler: methods.MethodHandler, context: _Context) -> bytes:
        request_data = await _read_request(context)
        if method not in methods.HEALTH_METHODS and not self._tracker.has_capacity(len(request_data)):
            raise OverloadedError("too many requests are in progress. Try again shortly.")

        options = _read_call_options(method, context)
        caller = Caller.from_headers((key, value) for key, value in options.metadata if isinstance(value, str))
        self._tracker.add_body(len(request_data))
        self._tracker.running_count += 1
        try:
            return await handler(UnaryCall(self._gateway, self._upstream, caller, options, request_data))
        finally:
            self._tracker.running_count -= 1
            self._tracker.remove_body(len(request_data))

    async def _respond_with_stream(self, method: str, context: _Context) -> None:
        async def iter_requests() -> AsyncIterator[bytes]:
            while (request_data := await context.read()) is not grpc.aio.EOF:
                yield request_data

        async for response_data in self._upstream.stream_requests(_read_call_options(method, context), iter_requests()):
            await context.write(response_data)


async def _refuse_method(method: str, context: _Context) -> None:
    service_name = method.removeprefix("/").partition("/")[0]
    if service_name in methods.INTERNAL_SERVICES:
        raise build_route_error(method, _INTERNAL_SERVICE_REASON)
    raise build_route_error(method)


async def _read_request(context: _Context) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            request_data = await context.read()
    except TimeoutError as error:
        raise _RequestTimeoutError from error

    if not isinstance(request_data, bytes):
        raise InputError("the call ended without a request message")
    return request_data


def _read_call_options(method: str, context: _Context) -> CallOptions:
    """Return what the call to Qdrant inherits. The channel sets its own user agent and protocol headers."""
    metadata = tuple(
        (key, value)
        for key, value in context.invocation_metadata()
        if key != "user-agent" and not key.startswith("grpc-")
    )
    return CallOptions(method, metadata, context.time_remaining())
