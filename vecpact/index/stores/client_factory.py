"""Creates a qdrant-client for a URL, over gRPC if the server offers it."""

from collections.abc import Mapping
from contextlib import closing

import httpx
from qdrant_client import QdrantClient
from qdrant_client.connection import get_channel

from vecpact.contract.errors import UnavailableError
from vecpact.index.location import ServerUrl
from vecpact.index.stores.client_adapter import QdrantClientAdapter
from vecpact.utils.forking import GRPC_FORK_GUARD
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS
from vecpact.utils.settings import get_ca_certificates_path, get_request_timeout

_DEFAULT_REST_PORT = 6333
_DEFAULT_GRPC_PORT = 6334


def connect_client(server_url: ServerUrl, headers: Mapping[str, str], grpc_port: int | None) -> QdrantClientAdapter:
    """Create a client for a server.

    Args:
        server_url: The server.
        headers: The headers of every request.
        grpc_port: The server's gRPC port. With None, gRPC is used only if the URL has Qdrant's default REST port and
            the default gRPC port responds. A process that was forked after gRPC was used always uses REST.

    Raises:
        UnavailableError: If `grpc_port` does not respond.
    """
    grpc_port = _select_grpc_port(server_url, headers, grpc_port)

    channel = None
    if grpc_port:
        root = server_url.root
        host = root.netloc.removesuffix(f":{root.port}")
        channel = get_channel(host, grpc_port, root.scheme == "https", list(headers.items()), _read_grpc_options())

    client = _create_client(server_url, headers, grpc_port, get_request_timeout())
    return QdrantClientAdapter(client, server_url.url, channel)


def _select_grpc_port(server_url: ServerUrl, headers: Mapping[str, str], requested_port: int | None) -> int | None:
    """Return the gRPC port after checking that it responds, or None to use REST."""
    if GRPC_FORK_GUARD.is_forked:
        return None
    has_default_address = server_url.root.port == _DEFAULT_REST_PORT and not server_url.root.path
    if not requested_port and not has_default_address:
        return None

    # The check has its own client with a short timeout, because the real one must wait minutes for a write.
    client = _create_client(server_url, headers, requested_port or _DEFAULT_GRPC_PORT, CONNECT_TIMEOUT_SECONDS)
    with closing(QdrantClientAdapter(client, server_url.url)) as adapter:
        if requested_port:
            adapter.call(client.info)
            return requested_port
        try:
            adapter.call_once(client.info)
        except UnavailableError:
            return None
        return _DEFAULT_GRPC_PORT


def _create_client(
    server_url: ServerUrl, headers: Mapping[str, str], grpc_port: int | None, timeout_seconds: float
) -> QdrantClient:
    root = server_url.root
    return QdrantClient(
        f"{root.scheme}://{root.netloc}",
        port=None,
        prefix=root.path,
        grpc_port=grpc_port or 0,
        prefer_grpc=bool(grpc_port),
        timeout=int(timeout_seconds) or 1,
        headers=dict(headers),
        grpc_options=_read_grpc_options(),
        limits=httpx.Limits(),  # by default, the client opens a new connection to localhost for each request
        check_compatibility=False,
    )


def _read_grpc_options() -> dict[str, bytes]:
    """Return the options that make gRPC trust SSL_CERT_FILE, as the HTTP clients do by themselves."""
    certificates_path = get_ca_certificates_path()
    return {"root_certificates": certificates_path.read_bytes()} if certificates_path else {}
