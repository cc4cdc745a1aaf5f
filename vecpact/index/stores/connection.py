"""The two ways to reach a Qdrant server: by URL, or through an application's own client."""

from typing import TYPE_CHECKING, Protocol, override

from vecpact.index.location import Collection, ServerUrl
from vecpact.index.stores.rest_reader import QdrantRestReader
from vecpact.index.stores.server_reader import ServerReader
from vecpact.utils.forking import ProcessLocal
from vecpact.utils.settings import QDRANT_KEY_VARIABLE, get_qdrant_grpc_port, read_api_key

if TYPE_CHECKING:
    from vecpact.index.stores.client_adapter import QdrantClientAdapter


class ServerConnection(Protocol):
    """Access to a Qdrant server.

    Attributes:
        location: The collection, as a command would name it.
        is_local_mode: Whether the server is qdrant-client's in-process emulation.
    """

    location: str
    is_local_mode: bool

    @property
    def reader(self) -> ServerReader:
        """The client for searches and other small reads."""

    @property
    def client(self) -> QdrantClientAdapter:
        """The client for writes and bulk reads. The first access may import qdrant-client and connect."""

    def close(self) -> None:
        """Close the connections that vecpact has opened."""


class UrlConnection(ServerConnection):
    """Connections of vecpact's own. A process that only searches never imports qdrant-client."""

    def __init__(self, server_url: ServerUrl) -> None:
        self.location = server_url.url
        self.is_local_mode = False
        self._server_url = server_url
        self._grpc_port = get_qdrant_grpc_port()

        self._headers = {"accept-encoding": "identity"}  # a compressed response is chunked, and arrives 40 ms later
        if api_key := read_api_key(QDRANT_KEY_VARIABLE):
            self._headers["api-key"] = api_key

        self._reader = QdrantRestReader(server_url, self._headers)
        self._client = ProcessLocal(self._connect_client)

    @property
    @override
    def reader(self) -> ServerReader:
        return self._reader

    @property
    @override
    def client(self) -> QdrantClientAdapter:
        return self._client.get()

    @override
    def close(self) -> None:
        self._reader.close()
        client = self._client.find()
        if client is not None:
            client.close()

    def _connect_client(self) -> QdrantClientAdapter:
        from vecpact.index.stores.client_factory import connect_client

        return connect_client(self._server_url, self._headers, self._grpc_port)


class ApplicationConnection(ServerConnection):
    """Sends every request through an application's client, and never closes it."""

    def __init__(self, collection: Collection) -> None:
        from vecpact.index.stores.client_adapter import QdrantClientAdapter

        self._client = QdrantClientAdapter(collection.client, collection.name)
        self.location = collection.name
        self.is_local_mode = self._client.is_local_mode

    @property
    @override
    def reader(self) -> ServerReader:
        return self._client

    @property
    @override
    def client(self) -> QdrantClientAdapter:
        return self._client

    @override
    def close(self) -> None:
        return
