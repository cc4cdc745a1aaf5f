from contextlib import closing

import pytest
from qdrant_client import QdrantClient, models

from vecpact.proxy.grpc.upstream import GrpcUpstream
from vecpact.proxy.options import ProxyOptions

from helpers.fake_embedder import FakeEmbedder, make_sentence
from helpers.grpc_proxy import run_grpc_proxy


@pytest.fixture
def model():
    return FakeEmbedder("first")


@pytest.fixture
def next_model():
    return FakeEmbedder("second")


@pytest.fixture
def texts():
    return [make_sentence(number) for number in range(4)]


@pytest.fixture
def vectors(model, texts):
    """The tagged vector of each of `texts`."""
    return model.embed(texts, role="document").vectors


@pytest.fixture
def proxy(upstream, model, next_model):
    options = ProxyOptions(allow_unguarded=("*-exempt",))
    with run_grpc_proxy(upstream.url, GrpcUpstream(upstream.grpc_target), [model, next_model], options) as proxy:
        yield proxy


@pytest.fixture
def client(proxy):
    client = QdrantClient(
        "127.0.0.1", grpc_port=proxy.port, prefer_grpc=True, cloud_inference=True, check_compatibility=False
    )
    with closing(client):
        yield client


@pytest.fixture
def collection(client, collection_name, texts, vectors):
    """The name of a collection that was created through the proxy with an unnamed vector, and holds `texts`."""
    client.create_collection(collection_name, models.VectorParams(size=32, distance=models.Distance.DOT))
    payloads = [{"text": text, "group": number % 2} for number, text in enumerate(texts)]
    client.upsert(collection_name, models.Batch(ids=[0, 1, 2, 3], vectors=vectors.tolist(), payloads=payloads))
    return collection_name


@pytest.fixture
def upstream_name(qdrant, collection):
    """The name that the guarded vector of `collection` has in Qdrant."""
    (name,) = qdrant.get_collection(collection).config.params.vectors
    return name
