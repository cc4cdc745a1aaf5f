"""Reads from a Qdrant server with plain REST requests, because qdrant-client takes a second to import."""

from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, override
from urllib.parse import quote

import httpx2

from vecpact.contract.errors import VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.index.filters import Filter
from vecpact.index.location import ServerUrl
from vecpact.index.stores.server_errors import build_response_error, build_unreachable_error
from vecpact.index.stores.server_reader import ServerReader
from vecpact.utils.forking import ProcessLocal
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS, call_with_retries, parse_retry_after
from vecpact.utils.settings import get_request_timeout


class QdrantRestReader(ServerReader):
    """A reader with its own HTTP connection pool in each process. It sends `headers` with every request."""

    def __init__(self, server_url: ServerUrl, headers: Mapping[str, str]) -> None:
        self._location = server_url.url
        self._timeout = httpx2.Timeout(get_request_timeout(), connect=CONNECT_TIMEOUT_SECONDS)
        self._http_client = ProcessLocal(partial(httpx2.Client, base_url=server_url.root.geturl(), headers=headers))

    @override
    def check_available(self, collection_name: str) -> None:
        self._send(_build_collection_path(collection_name), timeout=CONNECT_TIMEOUT_SECONDS)

    @override
    def read_aliases(self) -> dict[str, str]:
        # This is the first request to a server, so a short timeout reports an unresponsive one quickly.
        aliases = call_with_retries(lambda: self._send("aliases", "aliases", timeout=CONNECT_TIMEOUT_SECONDS))
        return {alias["alias_name"]: alias["collection_name"] for alias in aliases}

    @override
    def describe_collection(self, collection_name: str) -> JsonObject:
        return dict(call_with_retries(lambda: self._send(_build_collection_path(collection_name))))

    @override
    def query_points(self, collection_name: str, request: JsonObject) -> list[JsonObject]:
        path = f"{_build_collection_path(collection_name)}/points/query"
        return list(call_with_retries(lambda: self._send(path, "points", body=request)))

    @override
    def count_points(self, collection_name: str, filter: Filter | None) -> int:
        path = f"{_build_collection_path(collection_name)}/points/count"
        return int(call_with_retries(lambda: self._send(path, "count", body={"filter": filter, "exact": True})))

    def close(self) -> None:
        """Close this process's connections."""
        http_client = self._http_client.find()
        if http_client is not None:
            http_client.close()

    def _send(
        self, path: str, result_key: str | None = None, *, body: JsonObject | None = None, timeout: float | None = None
    ) -> Any:
        """Send one request, and return the `result` of the response, or its member `result_key`."""
        method = "GET" if body is None else "POST"
        try:
            response = self._http_client.get().request(method, path, json=body, timeout=timeout or self._timeout)
        except httpx2.RequestError as error:
            raise build_unreachable_error(self._location, error) from error

        if response.status_code != HTTPStatus.OK:
            retry_after = parse_retry_after(response.headers)
            raise build_response_error(self._location, response.status_code, response.text, retry_after)
        try:
            result = response.json()["result"]
            return result[result_key] if result_key else result
        except LookupError, TypeError, ValueError:
            raise VecpactError(f"{self._location} sent a response that is not Qdrant's. Check the URL.") from None


def _build_collection_path(collection_name: str) -> str:
    return f"collections/{quote(collection_name)}"
