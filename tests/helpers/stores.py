"""Runs one test on several kinds of store.

The kinds are "directory", "local" (qdrant-client's in-process mode) and, if QDRANT_URL is set, a real server: "server"
by its URL over gRPC, and "rest" through an application's REST client. A test that runs on the server also runs there in
strict mode, with Qdrant Cloud's default settings.
"""

import os
import secrets
from contextlib import closing, contextmanager
from functools import partialmethod
from typing import NamedTuple

import numpy as np
import pytest
from qdrant_client import AsyncQdrantClient, QdrantClient, models

import vecpact

URL = os.environ.get("QDRANT_URL", "").rstrip("/")
STRICT_MODE = models.StrictModeConfig(
    enabled=True, unindexed_filtering_retrieve=False, unindexed_filtering_update=False, max_payload_index_count=100
)
STRICT_SUFFIX = "-strict"

needs_server = pytest.mark.skipif(not URL, reason="needs a Qdrant server: set QDRANT_URL")


def parametrize_stores(*kinds):
    """Return a mark that runs a test with the `make_location` fixture of each kind of store."""
    parameters = []
    for kind in kinds:
        if kind in ("server", "rest"):
            parameters.append(pytest.param(kind, marks=needs_server))
            parameters.append(pytest.param(kind + STRICT_SUFFIX, marks=needs_server))
        else:
            parameters.append(kind)
    return pytest.mark.parametrize("make_location", parameters, indirect=True)


all_stores = parametrize_stores("directory", "local", "server", "rest")
collection_stores = parametrize_stores("local", "server", "rest")


class LocationFactory:
    """Maps a name to the location of an index that no other test uses.

    Attributes:
        kind: The kind of store, without the strict suffix.
        client: A client of the server, or None for a directory.
    """

    def __init__(self, kind, directory, client=None):
        self.kind = kind
        self.client = client
        self._directory = directory
        self._prefix = f"vecpact-test-{secrets.token_hex(4)}-"

    def __call__(self, name):
        if self.kind == "directory":
            return self._directory / name
        if self.kind == "server":
            return f"{URL}/{self.collection(name)}"
        return vecpact.Collection(self.client, self.collection(name))

    def collection(self, name):
        """Return the name under which `client` finds the collection of the location `name`."""
        return self._prefix + name

    def delete_collections(self):
        for collection in self.client.get_collections().collections:
            if collection.name.startswith(self._prefix):
                self.client.delete_collection(collection.name)


@contextmanager
def open_location_factory(kind, directory, monkeypatch):
    """Yield a LocationFactory, and delete its collections afterwards."""
    monkeypatch.setattr("vecpact.index.state.REFRESH_SECONDS", 0.1)
    monkeypatch.setattr("vecpact.index.stores.server_admin.FLUSH_INTERVALS", 0)
    if kind.endswith(STRICT_SUFFIX):
        enable_strict_mode(monkeypatch)
        kind = kind.removesuffix(STRICT_SUFFIX)

    if kind == "directory":
        yield LocationFactory(kind, directory)
        return

    monkeypatch.chdir(directory)  # a new collection takes the working directory as its base directory
    with closing(create_client(kind)) as client:
        location_factory = LocationFactory(kind, directory, client)
        try:
            yield location_factory
        finally:
            location_factory.delete_collections()


def enable_strict_mode(monkeypatch):
    """Create every collection of this process in strict mode, as on a server where that is the default."""
    for client_class in (QdrantClient, AsyncQdrantClient):
        create_strict_collection = partialmethod(client_class.create_collection, strict_mode_config=STRICT_MODE)
        monkeypatch.setattr(client_class, "create_collection", create_strict_collection)


def create_client(kind, client_class=QdrantClient):
    """Create an application's client for a kind of store."""
    if kind == "local":
        return client_class(":memory:")

    api_key = os.environ.get("QDRANT_API_KEY")
    return client_class(
        URL,
        headers={"api-key": api_key} if api_key else None,
        prefer_grpc=kind == "server",
        grpc_port=int(os.environ.get("QDRANT_GRPC_PORT", 6334)),
        timeout=60,
        check_compatibility=False,
    )


class StoredChunk(NamedTuple):
    id: str
    payload: dict
    vector: np.ndarray | None


def read_chunks(index):
    """Return every point with its active vector, sorted by document id and chunk index."""
    vector_name = index.states.refresh().active.name
    points = index.store.iter_points(None, True, [vector_name])
    chunks = [StoredChunk(point.id, point.payload, point.vectors.get(vector_name)) for point in points]
    return sorted(chunks, key=lambda chunk: (chunk.payload["id"], chunk.payload["chunk"]))


def assert_embedded(index, embedder):
    """Assert that each point's active vector is the embedding of its current text and title by `embedder`."""
    chunks = read_chunks(index)
    assert chunks
    assert all(chunk.vector is not None for chunk in chunks)

    texts = [chunk.payload["text"] for chunk in chunks]
    titles = [chunk.payload["title"] for chunk in chunks]
    expected_vectors = embedder.embed(texts, titles=titles).vectors
    np.testing.assert_allclose([chunk.vector for chunk in chunks], expected_vectors, atol=2e-3)
