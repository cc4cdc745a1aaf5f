"""The HTTP server that runs an application, with TLS and a graceful shutdown."""

import asyncio
import gc
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import override

import uvicorn
from starlette.types import ASGIApp

from vecpact.contract.errors import InputError
from vecpact.server.request_limits import RequestTracker

SHUTDOWN_GRACE_SECONDS = 3  # for clients that are still sending a body or reading a response


@dataclass(frozen=True)
class TlsFiles:
    """The PEM files of a server's identity.

    Attributes:
        cert_file: The certificate chain.
        key_file: The unencrypted private key, or None if `cert_file` contains it.
    """

    cert_file: Path
    key_file: Path | None = None

    def create_ssl_context(self) -> ssl.SSLContext:
        """Load the files, or raise InputError."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert_file, self.key_file, password="")  # None would prompt for one
        except OSError as error:
            raise InputError(
                f"cannot load the TLS certificate {self.cert_file} with the key in {self.key_file or self.cert_file}: "
                f"{error.strerror}. Both must be in PEM format, and the key must be unencrypted and match."
            ) from None
        return context


def format_address(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def create_server_socket(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Port 0 selects any free port."""
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class GracefulServer(uvicorn.Server):
    """A server whose shutdown finishes every complete request, and then aborts the connections of slow clients.

    Args:
        app: The application.
        tracker: Counts the application's requests in progress.
        ssl_context: With it, the server accepts only TLS.
        on_shutdown: Runs concurrently with the shutdown, which waits for it.
    """

    def __init__(
        self,
        app: ASGIApp,
        tracker: RequestTracker,
        *,
        ssl_context: ssl.SSLContext | None = None,
        on_shutdown: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            ssl_context_factory=None if ssl_context is None else lambda *_: ssl_context,
        )
        super().__init__(config)
        self._tracker = tracker
        self._on_shutdown = on_shutdown

    @contextmanager
    def manage_process(self) -> Iterator[None]:
        """Prepare the process for serving, and make SIGINT and SIGTERM stop only this server until the block ends.

        uvicorn raises such a signal again after its shutdown, which would end the process before it has cleaned up.
        """
        gc.freeze()  # so that no request waits while a collection scans the objects that were loaded at startup
        previous_handlers = {}
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, lambda *_: self.request_shutdown())
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def request_shutdown(self) -> None:
        """Make the server begin its shutdown. This is thread-safe."""
        self.should_exit = True

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._abort_stalled_connections())
        if self._on_shutdown is None:
            await super().shutdown(sockets)
        else:
            await asyncio.gather(super().shutdown(sockets), self._on_shutdown())
        watchdog.cancel()

    async def _abort_stalled_connections(self) -> None:
        await self._tracker.wait_until_idle(SHUTDOWN_GRACE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
