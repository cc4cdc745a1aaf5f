"""The addresses of a proxy and of the Qdrant server behind it."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.server.http_server import TlsFiles
from vecpact.utils.http import parse_url
from vecpact.utils.settings import get_qdrant_grpc_port

DEFAULT_PORT = 7333
QDRANT_REST_PORT = 6333
QDRANT_GRPC_PORT = 6334  # also the port that Qdrant's clients use unless they are given another one

_MAX_PORT = 65535


@dataclass(frozen=True)
class QdrantAddress:
    """Where Qdrant listens.

    Attributes:
        url: The URL of its REST API.
        grpc_port: Its gRPC port on the same host, or None if that is unknown.
    """

    url: str
    grpc_port: int | None

    @classmethod
    def parse(cls, url: str, grpc_port: int | None = None) -> Self:
        """Check `url`. The default of `grpc_port` is QDRANT_GRPC_PORT, or else 6334 if the URL's port is 6333.

        No other port is guessed, because the proxy sends its callers' keys there.

        Raises:
            InputError: If `url` is not an http or https URL, or contains credentials or a query.
        """
        parts = parse_url(url, ("http", "https"), "Qdrant's URL must have the form http(s)://HOST:6333, without a key")
        grpc_port = grpc_port or get_qdrant_grpc_port()
        if grpc_port is None and parts.port == QDRANT_REST_PORT:
            grpc_port = QDRANT_GRPC_PORT
        return cls(url.rstrip("/"), grpc_port)

    @property
    def host(self) -> str:
        """The host name or IP address."""
        return urlsplit(self.url).hostname or ""

    @property
    def uses_tls(self) -> bool:
        """Whether both of Qdrant's ports use TLS."""
        return urlsplit(self.url).scheme == "https"


@dataclass(frozen=True)
class ListenOptions:
    """Where the proxy listens.

    Attributes:
        host: The address to bind both ports to.
        port: The REST port, or 0 for any free one.
        grpc_port: The gRPC port, or 0 for any free one. By default it is the port after `port`.
        tls: The certificate of both ports, or None for no TLS.
    """

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    grpc_port: int | None = None
    tls: TlsFiles | None = None

    def select_grpc_port(self, qdrant: QdrantAddress) -> int | None:
        """Return the port to bind for gRPC, or None if the proxy cannot forward gRPC.

        Raises:
            InputError: If `grpc_port` is set although Qdrant's is unknown, or is needed and not set.
        """
        if qdrant.grpc_port is None:
            if self.grpc_port is not None:
                raise InputError(
                    f"the proxy cannot forward gRPC, because the URL of Qdrant does not have port {QDRANT_REST_PORT}, "
                    f"so its gRPC port is unknown. Pass {format_parameter('qdrant_grpc_port')}."
                )
            return None

        if self.grpc_port is not None:
            return self.grpc_port
        if self.port == _MAX_PORT:
            raise InputError(f"there is no port after {_MAX_PORT} for gRPC. Pass {format_parameter('grpc_port')}.")
        return self.port + 1 if self.port else 0


DEFAULT_LISTEN_OPTIONS = ListenOptions()
