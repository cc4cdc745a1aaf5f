"""The ASGI application that guards and forwards the requests of Qdrant's REST API."""

import logging
from http import HTTPStatus
from urllib.parse import quote_from_bytes

import orjson
from aiohttp import ClientResponse
from starlette.types import Message, Receive, Scope, Send

from vecpact.contract.errors import InputError, VecpactError
from vecpact.proxy.caller import FINGERPRINT_HEADER, Caller
from vecpact.proxy.errors import build_route_error, format_error
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.rest.request import Forwarding, RestRequest, check_body_size
from vecpact.proxy.rest.responses import (
    HOP_BY_HOP_HEADERS,
    build_error_response,
    send_edited_response,
    stream_response,
)
from vecpact.proxy.rest.routes import Route, RouteKind, match_route
from vecpact.proxy.upstream import parse_response_body

logger = logging.getLogger("vecpact")

_DROPPED_HEADERS = HOP_BY_HOP_HEADERS | {"host", "content-length", "expect", FINGERPRINT_HEADER}
_QUERY_STRING_CHARACTERS = "%&=+,;:/?@!$'()*"  # these are forwarded as they are
_STALE_VIEW_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)


class RestProxy:
    """Handles every HTTP request that is meant for Qdrant. It needs the scope's original `raw_path`.

    It sets the scope's "route" to an object whose `path` is the route's template, for metrics.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI request."""
        has_started = False

        async def send_and_record(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._handle_request(scope, receive, send_and_record)
        except VecpactError as error:
            status = self._gateway.report_error(error)
            if has_started:  # the server closes the connection of an incomplete response, so the client notices
                logger.warning("a response was interrupted: %s", error)
            else:
                await build_error_response(status, format_error(error))(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = match_route(scope["method"], scope["raw_path"])
        route = match.route
        scope["route"] = route
        if route.kind is RouteKind.REFUSED:
            raise build_route_error(f"{route.method} {match.path}", route.refusal_reason)

        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
        body = await _read_body(receive, self._gateway.options.max_body_bytes)
        request = RestRequest(self._gateway, Caller.from_headers(headers), match.path_params, headers, body)

        target = match.path
        if scope["query_string"]:
            target += "?" + quote_from_bytes(scope["query_string"], _QUERY_STRING_CHARACTERS)
        if not await self._forward_request(route, request, target, receive, send, can_retry=True):
            await self._forward_request(route, request, target, receive, send, can_retry=False)

    async def _forward_request(
        self, route: Route, request: RestRequest, target: str, receive: Receive, send: Send, *, can_retry: bool
    ) -> bool:
        """Guard and forward a request. Return False without a response if it was translated for an outdated view."""
        try:
            forwarding = Forwarding() if route.guard is None else await route.guard(request)
        except RecursionError:
            raise InputError("the request body is nested too deeply") from None

        headers = _select_headers(request, forwarding)
        body = _serialize_body(request, forwarding)
        view = forwarding.read_view
        upstream = self._gateway.upstream
        async with upstream.open_response(route.method, target, headers, body, can_repeat=view is not None) as response:
            may_be_outdated = can_retry and response.status in _STALE_VIEW_STATUSES
            if may_be_outdated and view is not None and await self._gateway.is_outdated(request.caller, view):
                return False
            await self._send_response(response, forwarding, receive, send)
        return True

    async def _send_response(
        self, response: ClientResponse, forwarding: Forwarding, receive: Receive, send: Send
    ) -> None:
        is_success = response.status == HTTPStatus.OK
        if is_success and forwarding.changes_collections:
            self._gateway.forget_views()

        if is_success and forwarding.edit_result is not None:
            content = parse_response_body(await response.read())
            forwarding.edit_result(content["result"])
            await send_edited_response(response, orjson.dumps(content), send)
        else:
            await stream_response(response, receive, send)


async def _read_body(receive: Receive, max_bytes: int) -> bytes:
    chunks = []
    size = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise InputError("the connection closed before the request body was complete")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        check_body_size(size, max_bytes)
        if not message.get("more_body"):
            return b"".join(chunks)


def _select_headers(request: RestRequest, forwarding: Forwarding) -> list[tuple[str, str]]:
    dropped_names = _DROPPED_HEADERS
    if forwarding.body is not None:
        dropped_names |= {"content-encoding"}
    if forwarding.edit_result is not None:
        dropped_names |= {"accept-encoding"}
    return [header for header in request.headers if header[0] not in dropped_names]


def _serialize_body(request: RestRequest, forwarding: Forwarding) -> bytes:
    if forwarding.body is None:
        return request.body
    try:
        return orjson.dumps(forwarding.body, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError as error:
        raise InputError(f"the request body cannot be forwarded: {error}") from None
