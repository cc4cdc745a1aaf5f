import os
import secrets
from contextlib import closing

import pytest
from qdrant_client import QdrantClient

from helpers import stores
from helpers.fake_qdrant import run_fake_qdrant
from helpers.qdrant_upstream import QdrantAddress, record_requests


@pytest.fixture(scope="module")
def fake_upstream():
    with run_fake_qdrant() as address, record_requests(address) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server_upstream():
    if not stores.URL:
        pytest.skip("needs a Qdrant server: set QDRANT_URL")
    with record_requests(QdrantAddress(stores.URL, int(os.environ.get("QDRANT_GRPC_PORT", 6334)))) as upstream:
        yield upstream


@pytest.fixture(params=["fake", pytest.param("server", marks=stores.needs_server)])
def upstream(request):
    """A recording relay in front of the stand-in, or in front of the server at QDRANT_URL."""
    upstream = request.getfixturevalue(f"{request.param}_upstream")
    upstream.requests.clear()
    return upstream


@pytest.fixture
def qdrant(upstream):
    """A client of the Qdrant behind `upstream`. Its requests are not recorded."""
    with closing(QdrantClient(upstream.address.url, timeout=60, check_compatibility=False)) as client:
        yield client


@pytest.fixture
def collection_name(qdrant, monkeypatch):
    """A unique name. Every collection whose name starts with it is deleted after the test."""
    monkeypatch.setattr("vecpact.index.state.REFRESH_SECONDS", 0.1)
    monkeypatch.setattr("vecpact.index.stores.server_admin.FLUSH_INTERVALS", 0)
    name = f"vecpact-test-{secrets.token_hex(4)}"
    yield name
    for collection in qdrant.get_collections().collections:
        if collection.name.startswith(name):
            qdrant.delete_collection(collection.name)
