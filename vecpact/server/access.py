"""Checks of a request's Host header and API key."""

import ipaddress
import re
import secrets
from functools import lru_cache
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from vecpact.server.errors import build_error_response

_MAX_CACHED_HOSTS = 16
_HOST_HEADER_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[0-9a-z.-]+))(?::[0-9]+)?")


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def has_loopback_host(headers: Headers) -> bool:
    """Return whether a request is addressed to a loopback name.

    A server without a key must check this, because with DNS rebinding, a web page can send requests to a loopback
    address under its own host name.
    """
    return all(map(_is_loopback_header, headers.getlist("host")))


@lru_cache(maxsize=_MAX_CACHED_HOSTS)  # parsing an IP address would be 4% of the CPU time of a proxied search
def _is_loopback_header(value: str) -> bool:
    match = _HOST_HEADER_PATTERN.fullmatch(value.lower())
    return match is not None and is_loopback(match["ipv6"] or match["name"])


async def check_server_access(api_key: str | None, scope: Scope) -> Response | None:
    """Return an error response unless the request has `api_key` or, if that is None, a loopback Host header."""
    headers = Headers(scope=scope)
    if api_key is None:
        if not has_loopback_host(headers):
            return build_error_response(
                HTTPStatus.FORBIDDEN,
                "this server has no API key, so the Host header must be localhost or a loopback address. To accept "
                "other host names, start the server with VECPACT_SERVER_KEY set.",
            )
    elif not secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {api_key}".encode()):
        return build_error_response(
            HTTPStatus.UNAUTHORIZED,
            "the API key is missing or wrong. Send the server's key in the header Authorization: Bearer KEY.",
            code="invalid_api_key",
        )
    return None
