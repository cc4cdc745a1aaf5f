"""The REST and gRPC servers of a proxy, which start and stop together on one event loop."""

import socket
import ssl
from contextlib import AsyncExitStack
from typing import Self

from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.proxy.addresses import ListenOptions, QdrantAddress
from vecpact.proxy.app import ProxyApplication
from vecpact.proxy.grpc.server import GrpcProxy
from vecpact.proxy.grpc.upstream import GrpcUpstream
from vecpact.proxy.upstream import Upstream
from vecpact.server.http_server import GracefulServer, create_server_socket, format_address
from vecpact.utils.settings import get_ca_certificates_path, get_request_timeout


def create_upstream(qdrant: QdrantAddress) -> Upstream:
    """Return a client for Qdrant's REST API that obeys SSL_CERT_FILE and VECPACT_TIMEOUT."""
    ssl_context = None
    if qdrant.uses_tls:
        try:
            ssl_context = ssl.create_default_context(cafile=get_ca_certificates_path())
        except OSError as error:
            raise InputError(f"SSL_CERT_FILE must be a file of PEM certificates: {error.strerror}") from None
    return Upstream(qdrant.url, ssl_context=ssl_context, timeout=get_request_timeout())


class ProxyListeners:
    """An asynchronous context manager that binds both ports. At its exit, it closes all connections to Qdrant.

    Args:
        app: The application, whose guard, limits and metrics both protocols share.
        qdrant: Where to forward gRPC calls.
        options: Where to listen.

    Attributes:
        http_server: The REST server. Its shutdown includes that of the gRPC server.
        port: The bound REST port.
        grpc_port: The bound gRPC port, or None if Qdrant's is unknown.

    Raises:
        InputError: If a port cannot be bound, or the TLS files are unusable.
    """

    def __init__(self, app: ProxyApplication, qdrant: QdrantAddress, options: ListenOptions) -> None:
        self.port = options.port
        self.grpc_port = options.select_grpc_port(qdrant)
        self._app = app
        self._options = options
        self._stack = AsyncExitStack()
        self._sockets: list[socket.socket] = []

        grpc_upstream = GrpcUpstream(
            format_address(qdrant.host, qdrant.grpc_port or 0),
            use_tls=qdrant.uses_tls,
            ca_file=get_ca_certificates_path(),
            timeout=get_request_timeout(),
        )
        self._grpc_server = GrpcProxy(app.gateway, grpc_upstream, app.tracker, app.metrics.request_seconds)
        ssl_context = None if options.tls is None else options.tls.create_ssl_context()
        self.http_server = GracefulServer(app, app.tracker, ssl_context=ssl_context, on_shutdown=self._grpc_server.stop)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._app.gateway.upstream.close)
            self._sockets = [stack.enter_context(self._bind_rest_port())]
            self.port = self._sockets[0].getsockname()[1]

            stack.push_async_callback(self._grpc_server.stop)
            if self.grpc_port is not None:
                tls = self._options.tls
                self.grpc_port = await self._grpc_server.start(
                    self._sockets[0].getsockname()[0],  # for a host name, gRPC would bind other addresses too
                    self.grpc_port,
                    cert_file=None if tls is None else tls.cert_file,
                    key_file=None if tls is None else tls.key_file,
                )
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._stack.aclose()

    @property
    def url(self) -> str:
        """The URL of the REST API."""
        scheme = "http" if self._options.tls is None else "https"
        return f"{scheme}://{format_address(self._options.host, self.port)}"

    async def serve(self) -> None:
        """Serve until `http_server` is told to shut down, then finish the requests in progress of both protocols."""
        await self.http_server.serve(self._sockets)

    def _bind_rest_port(self) -> socket.socket:
        try:
            return create_server_socket(self._options.host, self.port)
        except OSError as error:
            raise InputError(
                f"cannot listen on {format_address(self._options.host, self.port)}: {error.strerror}. Check "
                f"{format_parameter('host')} and {format_parameter('port')}."
            ) from None
