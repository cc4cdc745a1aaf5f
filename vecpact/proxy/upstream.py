"""The asynchronous REST client for the Qdrant server behind the proxy. It has no credentials of its own."""

import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from vecpact.contract.errors import UnavailableError
from vecpact.contract.json_types import JsonObject
from vecpact.index.points import PointId
from vecpact.proxy.caller import Caller
from vecpact.proxy.errors import UpstreamError
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS, parse_url

DEFAULT_TIMEOUT_SECONDS = 300
# Qdrant closes an idle connection after 5 seconds. A request that is sent at that moment would fail.
_KEEPALIVE_SECONDS = 2
_MAX_REPEATS = 3
_MAX_ERROR_LENGTH = 500

type Headers = Sequence[tuple[str, str]]


def format_collection_path(collection: str) -> str:
    """Return the percent-encoded path of a collection or an alias."""
    return f"/collections/{quote(collection, safe='')}"


class Upstream:
    """Sends requests to Qdrant. It must be used on one event loop.

    Args:
        url: The URL of Qdrant's REST API. It may have a path prefix.
        ssl_context: Verifies the server's certificate. By default, the system's certificate authorities do.
        timeout: The maximum number of seconds to wait for the next part of a response.

    Raises:
        InputError: If `url` is not an http or https URL, or contains credentials or a query.
    """

    def __init__(
        self, url: str, *, ssl_context: ssl.SSLContext | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        parse_url(url, ("http", "https"), "Qdrant's URL must have the form http://HOST:6333, without credentials")
        self._base_url = str(URL(url)).rstrip("/")
        self._ssl_context = ssl_context
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        """Close all connections."""
        if self._session is not None:
            await self._session.close()
            self._session = None

    @asynccontextmanager
    async def open_response(
        self, method: str, target: str, headers: Headers, body: bytes, *, can_repeat: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request as it is, and yield the response, whose body is neither read nor decompressed.

        Args:
            method: The HTTP method.
            target: The percent-encoded path, with the query string if there is one.
            headers: All headers except Host and Content-Length.
            body: The request body.
            can_repeat: Whether the request changes nothing, and may be sent again if its connection is lost.

        Raises:
            UnavailableError: If the connection fails or times out, also while the block reads the response.
        """
        url = URL(self._base_url + target, encoded=True)
        try:
            async with await self._send_request(method, url, headers, body, can_repeat) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's own text can contain the request's headers.
            raise UnavailableError(f"Qdrant did not respond ({type(error).__name__}). Try again shortly.") from None

    async def fetch_result(self, caller: Caller, method: str, path: str, body: JsonObject | None = None) -> JsonObject:
        """Send a request with the caller's credentials, and return the object under "result" in the response.

        Raises:
            UpstreamError: If Qdrant refuses the request.
            UnavailableError: If Qdrant does not respond.
        """
        result: JsonObject = (await self._fetch_json(caller, method, path, body))["result"]
        return result

    async def fetch_payloads(
        self, caller: Caller, collection: str, point_ids: Sequence[PointId], fields: Sequence[str], shard_key: object
    ) -> dict[PointId, JsonObject]:
        """Return these payload fields of those of the points that exist, by point id."""
        body = {"ids": point_ids, "with_payload": fields, "with_vector": False, "shard_key": shard_key}
        response = await self._fetch_json(caller, "POST", f"{format_collection_path(collection)}/points", body)
        return {point["id"]: point.get("payload") or {} for point in response["result"]}

    async def fetch_version(self, caller: Caller) -> str:
        """Return the server's version."""
        return str((await self._fetch_json(caller, "GET", "/"))["version"])

    async def list_collections(self, caller: Caller) -> list[str]:
        """Return the names of the collections that the caller may read."""
        result = await self.fetch_result(caller, "GET", "/collections")
        return [collection["name"] for collection in result["collections"]]

    async def list_aliases(self, caller: Caller) -> list[str]:
        """Return the names of the aliases that the caller may read."""
        result = await self.fetch_result(caller, "GET", "/aliases")
        return [alias["alias_name"] for alias in result["aliases"]]

    async def check_credentials(self, caller: Caller) -> None:
        """Raise UpstreamError unless Qdrant accepts the caller's credentials."""
        await self._fetch_body(caller, "GET", "/collections")

    async def check_write_access(self, caller: Caller, collection: str) -> None:
        """Raise UpstreamError unless the caller may write points. The check deletes an empty list of points."""
        path = f"{format_collection_path(collection)}/points/delete"
        try:
            await self._fetch_body(caller, "POST", path, {"points": []})
        except UpstreamError as error:
            if error.status != HTTPStatus.BAD_REQUEST:  # Qdrant refuses an empty update after it has checked access
                raise

    async def check_available(self) -> None:
        """Raise UnavailableError unless Qdrant is ready."""
        try:
            await self._fetch_body(Caller(), "GET", "/readyz")
        except UpstreamError as error:
            raise UnavailableError(f"Qdrant is not ready: {error}") from None

    def _get_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            # The server limits the number of requests in progress, so a limit here would only add a second queue.
            connector = aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, ssl=self._ssl_context or True
            )
            self._session = aiohttp.ClientSession(
                connector=connector,
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=self._timeout),
                cookie_jar=aiohttp.DummyCookieJar(),  # one caller's session cookie must not authenticate another
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                auto_decompress=False,
            )
        return self._session

    async def _send_request(
        self, method: str, url: URL, headers: Headers, body: bytes, can_repeat: bool
    ) -> aiohttp.ClientResponse:
        session = self._get_session()
        send = partial(session.request, method, url, headers=headers, data=body or None, allow_redirects=False)
        if can_repeat:
            # While the event loop is busy, Qdrant may close several idle connections without the pool noticing.
            for _ in range(_MAX_REPEATS):
                with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                    return await send()
        return await send()

    async def _fetch_json(self, caller: Caller, method: str, path: str, body: JsonObject | None = None) -> JsonObject:
        return parse_response_body(await self._fetch_body(caller, method, path, body))

    async def _fetch_body(self, caller: Caller, method: str, path: str, body: JsonObject | None = None) -> bytes:
        headers = list(caller.credential_headers)
        content = b""
        if body is not None:
            headers.append(("content-type", "application/json"))
            content = orjson.dumps(body)

        async with self.open_response(method, path, headers, content, can_repeat=True) as response:
            response_body = await response.read()
        if response.status != HTTPStatus.OK:
            raise UpstreamError(_extract_error_message(response_body), response.status)
        return response_body


def parse_response_body(body: bytes) -> JsonObject:
    """Parse the body of a successful response, or raise UnavailableError if it is not a JSON object."""
    with suppress(orjson.JSONDecodeError):
        response = orjson.loads(body)
        if isinstance(response, dict):
            return response
    raise UnavailableError("the response of the upstream server is not a JSON object. Check that it is Qdrant.")


def _extract_error_message(body: bytes) -> str:
    """Return the message of an error response. Qdrant reports a missing or invalid key as plain text."""
    with suppress(orjson.JSONDecodeError, LookupError, TypeError):
        return str(orjson.loads(body)["status"]["error"])
    return body[:_MAX_ERROR_LENGTH].decode(errors="replace")
