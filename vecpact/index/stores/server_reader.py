"""The requests that a search needs from a Qdrant server."""

from typing import Protocol

from vecpact.contract.json_types import JsonObject
from vecpact.index.filters import Filter


class ServerReader(Protocol):
    """Reads from a server. Requests and results have the JSON format of Qdrant's REST API.

    Every method except `check_available` retries temporary failures.
    """

    def check_available(self, collection_name: str) -> None:
        """Raise VecpactError if one request for the collection fails."""

    def read_aliases(self) -> dict[str, str]:
        """Return the name of the collection behind each alias."""

    def describe_collection(self, collection_name: str) -> JsonObject:
        """Return the collection's status and configuration, or raise NotFoundError."""

    def query_points(self, collection_name: str, request: JsonObject) -> list[JsonObject]:
        """Run a request of the Query API, and return the `id`, `version`, `score` and `payload` of each result."""

    def count_points(self, collection_name: str, filter: Filter | None) -> int:
        """Return the exact number of points that match `filter`."""
