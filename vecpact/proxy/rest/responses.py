"""Responses to a REST client: errors in Qdrant's format, and Qdrant's own responses."""

import asyncio
import json
from http import HTTPStatus

from aiohttp import ClientResponse
from starlette.responses import Response
from starlette.types import Receive, Send

# These describe one connection, so a proxy does not forward them.
HOP_BY_HOP_HEADERS = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# The ASGI server adds its own Date and Server.
_DROPPED_HEADERS = frozenset(name.encode() for name in (*HOP_BY_HOP_HEADERS, "date", "server"))
_RETRY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


def build_error_response(status: int, message: str) -> Response:
    """Return a response in Qdrant's error format."""
    headers = {"retry-after": "1"} if status in _RETRY_STATUSES else None
    body = json.dumps({"status": {"error": message}, "time": 0})
    return Response(body, int(status), headers, "application/json")


async def send_edited_response(response: ClientResponse, body: bytes, send: Send) -> None:
    """Send Qdrant's status and headers with another body."""
    headers = [header for header in _list_headers(response) if header[0] != b"content-length"]
    headers.append((b"content-length", str(len(body)).encode()))
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def stream_response(response: ClientResponse, receive: Receive, send: Send) -> None:
    """Send Qdrant's response as it arrives, until it ends or the client disconnects."""
    chunk = await response.content.readany()
    await send({"type": "http.response.start", "status": response.status, "headers": _list_headers(response)})
    if not response.content.at_eof():
        disconnect = asyncio.ensure_future(receive())  # after the body, that is the only possible message
        try:
            while not response.content.at_eof():
                if disconnect.done():
                    return
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await response.content.readany()
        finally:
            disconnect.cancel()
    await send({"type": "http.response.body", "body": chunk})


def _list_headers(response: ClientResponse) -> list[tuple[bytes, bytes]]:
    headers = [(name.lower(), value) for name, value in response.raw_headers]
    return [header for header in headers if header[0] not in _DROPPED_HEADERS]
