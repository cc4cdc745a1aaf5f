"""The gRPC connection to Qdrant, which sends and receives serialized messages."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import grpc

from vecpact.proxy.upstream import DEFAULT_TIMEOUT_SECONDS

type Metadata = tuple[tuple[str, str | bytes], ...]

_UNLIMITED = -1
_NO_COMPRESSION_BITSET = 1 << grpc.Compression.NoCompression
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", _UNLIMITED),
    # Qdrant compresses every response if the client accepts gzip, which costs both sides more than it saves.
    ("grpc.compression_enabled_algorithms_bitset", _NO_COMPRESSION_BITSET),
    # By default the backoff grows to two minutes, during which calls fail although Qdrant has restarted.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", False),
)


@dataclass(frozen=True)
class CallOptions:
    """The properties of a client's call that the call to Qdrant inherits.

    Attributes:
        method: The path of the method, such as "/qdrant.Points/Upsert".
        metadata: The client's metadata, with its credentials.
        timeout: The seconds until the client's deadline, or None if it has none.
    """

    method: str
    metadata: Metadata
    timeout: float | None


class GrpcUpstream:
    """A channel to Qdrant's gRPC port. It opens on first use, and has no credentials of its own.

    Cancelling a task cancels its call to Qdrant. A status other than OK is raised as `grpc.aio.AioRpcError`.

    Args:
        target: Qdrant's host and gRPC port, as "host:port".
        use_tls: Whether to connect with TLS.
        ca_file: A PEM file with the certificate authorities to trust instead of the default ones.
        timeout: The maximum duration of a call in seconds, whatever the client's deadline.
    """

    def __init__(
        self,
        target: str,
        *,
        use_tls: bool = False,
        ca_file: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._target = target
        self._use_tls = use_tls
        self._ca_file = ca_file
        self._timeout = timeout
        self._channel: grpc.aio.Channel | None = None
        self._unary_methods: dict[str, grpc.aio.UnaryUnaryMultiCallable] = {}

    async def send_request(self, options: CallOptions, request: bytes) -> bytes:
        """Send a unary request, and return the response."""
        if options.method not in self._unary_methods:
            self._unary_methods[options.method] = self._open_channel().unary_unary(options.method)
        send = self._unary_methods[options.method]
        response: bytes = await send(request, metadata=options.metadata, timeout=self._limit_timeout(options))
        return response

    async def stream_requests(self, options: CallOptions, requests: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Send a stream of requests, and yield each response."""
        send = self._open_channel().stream_stream(options.method)
        call = send(requests, metadata=options.metadata, timeout=self._limit_timeout(options))
        try:
            async for response in call:
                yield response
        finally:
            call.cancel()

    async def close(self) -> None:
        """Close the channel, and cancel the calls in progress."""
        if self._channel is not None:
            await self._channel.close()
            self._channel = None
            self._unary_methods.clear()

    def _limit_timeout(self, options: CallOptions) -> float:
        return self._timeout if options.timeout is None else min(options.timeout, self._timeout)

    def _open_channel(self) -> grpc.aio.Channel:
        if self._channel is not None:
            return self._channel

        if self._use_tls:
            root_certificates = None if self._ca_file is None else self._ca_file.read_bytes()
            credentials = grpc.ssl_channel_credentials(root_certificates)
            self._channel = grpc.aio.secure_channel(self._target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(self._target, _CHANNEL_OPTIONS)
        return self._channel
