"""What the applications have in common: their settings, their data and their interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

SEARCH_LIMIT = 3
TIMEOUT_SECONDS = 120  # a busy test machine exceeds the libraries' default of 5 seconds


@dataclass(frozen=True)
class Settings:
    """Everything that an application is configured with.

    Attributes:
        url: The URL of Qdrant's REST API.
        grpc_port: The port of Qdrant's gRPC API.
        collection: The name of the collection.
        embeddings_url: The base URL of an OpenAI-compatible endpoint.
        document_model: The model name for documents.
        query_model: The model name for queries, for a framework that can embed them with another name.
        dimension: The vector size, for a library that does not take it from the endpoint.
        api_key: The key for both Qdrant and the endpoint.
    """

    url: str
    grpc_port: int
    collection: str
    embeddings_url: str
    document_model: str
    query_model: str
    dimension: int
    api_key: str | None = None

    @property
    def embeddings_key(self):
        return self.api_key or "unused"  # OpenAI's clients require a key


class Note(NamedTuple):
    id: str  # a UUID
    text: str
    tenant: str


class Match(NamedTuple):
    id: str
    text: str
    score: float


class Application(ABC):
    """Stores and searches notes. It never retries, so that every failed request raises.

    The constructor creates the collection, or validates the schema of an existing one as its framework does.
    """

    @abstractmethod
    def write_notes(self, notes):
        """Embed `notes` in one request, and insert or replace them in another."""

    @abstractmethod
    def search_notes(self, text, tenant):
        """Return the best SEARCH_LIMIT Matches among the notes of `tenant`."""

    @abstractmethod
    def delete_notes(self, note_ids):
        """Delete the notes with these ids."""

    @abstractmethod
    def list_texts(self):
        """Return the text of every note, by id."""

    @abstractmethod
    def close(self):
        """Close the connections."""


class ClientApplication(Application):
    """An application on a plain client, which also offers Qdrant's compound requests."""

    @abstractmethod
    def upsert_in_batch(self, notes):
        """Send a batch update that sets a payload key on every point, and then upserts each note by itself."""

    @abstractmethod
    def update_vectors_in_batch(self, notes):
        """Send a batch update that sets a payload key on every point, and then replaces the vector of each note."""

    @abstractmethod
    def search_with_prefetches(self, texts):
        """Search for the first text among the results for the second, and so on. Returns Matches."""

    @abstractmethod
    def search_in_batch(self, texts):
        """Return the Matches for each text, from one request."""
