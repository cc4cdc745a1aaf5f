"""A REST request with its complete body, and the description of what to send to Qdrant for it."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import orjson

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.errors import BodyTooLargeError
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.rest.json_values import require_object

_WINDOW_BITS_BY_ENCODING = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_IDENTITY_ENCODING = "identity"


@dataclass(frozen=True, slots=True)
class RestRequest:
    """A request whose route is known.

    Attributes:
        gateway: The proxy's rules.
        caller: The sender.
        path_params: The decoded parameters of the route's path.
        headers: The headers, with names in lower case.
        body: The body as it arrived.
    """

    gateway: Gateway
    caller: Caller
    path_params: Mapping[str, str]
    headers: list[tuple[str, str]]
    body: bytes

    @property
    def collection(self) -> str:
        """The name of the collection or alias in the path."""
        return self.path_params["collection_name"]

    def parse_body(self) -> JsonObject:
        """Decompress and parse the body. Each call returns a new object. Of duplicate keys, the last one counts.

        Raises:
            InputError: If the body is not a JSON object, or its encoding is not supported.
            BodyTooLargeError: If it exceeds the size limit after decompression.
        """
        try:
            return require_object(orjson.loads(self._decompress_body()), "the request body")
        except orjson.JSONDecodeError as error:
            raise InputError(
                f"the request body is not valid JSON: {error}. JSON has no NaN and no infinity, and a vector must not "
                "contain them."
            ) from None

    def _decompress_body(self) -> bytes:
        encodings = [value.strip().lower() for name, value in self.headers if name == "content-encoding"]
        encoding = ", ".join(encodings) or _IDENTITY_ENCODING
        if encoding == _IDENTITY_ENCODING:
            return self.body
        if encoding not in _WINDOW_BITS_BY_ENCODING:
            raise InputError(f"the Content-Encoding {format_value(encoding)} is not supported. Use gzip or deflate.")

        max_bytes = self.gateway.options.max_body_bytes
        decompressor = zlib.decompressobj(_WINDOW_BITS_BY_ENCODING[encoding])
        try:
            body = decompressor.decompress(self.body, max_bytes + 1)
        except zlib.error as error:
            raise InputError(f"the request body is not valid {encoding} data: {error}") from None
        check_body_size(len(body), max_bytes)
        if not decompressor.eof or decompressor.unused_data:
            raise InputError(f"the request body is not exactly one complete {encoding} stream")
        return body


@dataclass(frozen=True, slots=True)
class Forwarding:
    """What to send to Qdrant for a request, and what to do with the response.

    Attributes:
        body: The checked body, which may contain numpy arrays. With None, the original bytes are sent.
        edit_result: Changes the "result" of a successful response in place. With None, the response is streamed.
        read_view: The view that a read was translated for. If it was outdated, a refused read is translated again.
        changes_collections: Whether a success makes the cached views obsolete.
    """

    body: JsonObject | None = None
    edit_result: Callable[[JsonObject], None] | None = None
    read_view: CollectionView | None = None
    changes_collections: bool = False


def check_body_size(size: int, max_bytes: int) -> None:
    """Raise BodyTooLargeError if a body of `size` bytes exceeds the limit."""
    if size > max_bytes:
        raise BodyTooLargeError(
            f"the request body exceeds the limit of {max_bytes:,} bytes. Split it into several requests."
        )
