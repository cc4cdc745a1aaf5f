from contextlib import ExitStack

import pytest

from helpers.proxy import run_proxy
from helpers.rest_collection import COSINE_PARAMS, EMBEDDER, NEW_EMBEDDER, RestCollection, make_point


@pytest.fixture(scope="module")
def get_proxy():
    """Return a function that starts one proxy for each upstream, which the tests of a module share."""
    proxies = {}
    with ExitStack() as stack:

        def get_proxy(upstream):
            if upstream.url not in proxies:
                proxies[upstream.url] = stack.enter_context(run_proxy(upstream.url, [EMBEDDER, NEW_EMBEDDER]))
            return proxies[upstream.url]

        yield get_proxy


@pytest.fixture
def new_collection(get_proxy, upstream, collection_name):
    """A collection that does not exist yet."""
    return RestCollection(get_proxy(upstream), upstream, collection_name)


@pytest.fixture
def collection(new_collection):
    """A guarded collection with an unnamed vector, the sparse vector "words", and the points 0 to 3."""
    new_collection.call("PUT", {"vectors": COSINE_PARAMS, "sparse_vectors": {"words": {}}})
    new_collection.upsert(*map(make_point, range(4)))
    new_collection.upstream.requests.clear()
    return new_collection
