import secrets

import pytest

from helpers.applications.base import Settings
from helpers.fake_embedder import FakeEmbedder
from helpers.proxy import run_proxy

DIMENSION = 128


@pytest.fixture
def model():
    """A model with a unique name, which no other collection on a shared server uses."""
    return FakeEmbedder(f"model{secrets.token_hex(4)}", DIMENSION)


@pytest.fixture
def proxy(upstream, model):
    with run_proxy(upstream.url, [model], qdrant_grpc_port=upstream.grpc_port) as proxy:
        yield proxy


@pytest.fixture
def make_settings(model):
    """A function that returns the settings of an application that uses `model` through a proxy."""

    def build_settings(proxy, collection, embeddings_url=None, api_key=None):
        return Settings(
            url=proxy.url,
            grpc_port=proxy.grpc_port,
            collection=collection,
            embeddings_url=embeddings_url or proxy.embeddings_url,
            document_model=f"{model.name}-passage",
            query_model=f"{model.name}-query",
            dimension=model.contract.dimension,
            api_key=api_key,
        )

    return build_settings
