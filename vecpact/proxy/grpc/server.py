"""The gRPC server of the proxy."""

import asyncio
from pathlib import Path

import grpc
from prometheus_client import Histogram

from vecpact.contract.errors import InputError
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.grpc.dispatch import CallDispatcher
from vecpact.proxy.grpc.upstream import GrpcUpstream
from vecpact.server.http_server import SHUTDOWN_GRACE_SECONDS, format_address
from vecpact.server.request_limits import RequestTracker

_MAX_SHUTDOWN_SECONDS = 24 * 3600  # grpcio needs a limit; the timeout of each call ends a shutdown much earlier


class GrpcProxy:
    """Serves Qdrant's gRPC protocol on the running event loop.

    Args:
        gateway: The rules that requests must satisfy, and the limit of a request's size.
        upstream: The channel to Qdrant, which `stop` closes.
        tracker: Counts the requests in progress, together with those of the REST server.
        request_seconds: Receives the duration of each call, labeled with its method and HTTP status.
    """

    def __init__(
        self, gateway: Gateway, upstream: GrpcUpstream, tracker: RequestTracker, request_seconds: Histogram
    ) -> None:
        self._upstream = upstream
        self._tracker = tracker
        self._dispatcher = CallDispatcher(gateway, upstream, tracker, request_seconds)
        self._server_options = (
            ("grpc.max_receive_message_length", gateway.options.max_body_bytes),
            ("grpc.so_reuseport", False),  # otherwise a second proxy on the same port would take half of the calls
        )
        self._server: grpc.aio.Server | None = None

    async def start(self, host: str, port: int, *, cert_file: Path | None = None, key_file: Path | None = None) -> int:
        """Start to accept calls.

        Args:
            host: The address to bind to.
            port: The port to bind to, or 0 for any free one.
            cert_file: A PEM file with the certificate chain. With it, the port accepts only TLS.
            key_file: A PEM file with the private key, unless `cert_file` contains it.

        Returns:
            The bound port.

        Raises:
            InputError: If the port cannot be bound, or the certificate or key is invalid.
        """
        server = grpc.aio.server(handlers=[self._dispatcher], options=self._server_options)
        address = format_address(host, port)
        try:
            if cert_file is None:
                bound_port: int = server.add_insecure_port(address)
            else:
                key_pair = ((key_file or cert_file).read_bytes(), cert_file.read_bytes())
                bound_port = server.add_secure_port(address, grpc.ssl_server_credentials([key_pair]))
        except OSError as error:
            raise InputError(f"cannot read the TLS certificate or key: {error}") from error
        except RuntimeError as error:
            tls_advice = "" if cert_file is None else f", and that {cert_file} is a PEM certificate for the key"
            raise InputError(
                f"cannot listen for gRPC on {address}. Check that the port is free{tls_advice}."
            ) from error

        await server.start()
        self._server = server
        return bound_port

    async def stop(self, grace_seconds: float = SHUTDOWN_GRACE_SECONDS) -> None:
        """Refuse new calls and finish every complete request. Cancel the other calls `grace_seconds` after that."""
        if self._server is not None:
            shutdown = asyncio.create_task(self._server.stop(_MAX_SHUTDOWN_SECONDS))
            grace_period = asyncio.create_task(self._tracker.wait_until_idle(grace_seconds))
            await asyncio.wait([shutdown, grace_period], return_when=asyncio.FIRST_COMPLETED)
            grace_period.cancel()
            await self._server.stop(None)
            await shutdown
            self._server = None
        await self._upstream.close()
