"""A collection that a test addresses through the proxy's REST transport, with raw JSON."""

import json

from helpers.fake_embedder import FakeEmbedder, make_sentence

EMBEDDER = FakeEmbedder("old")
NEW_EMBEDDER = FakeEmbedder("new", dimension=48)
FOREIGN_EMBEDDER = FakeEmbedder("foreign")  # has the dimension of EMBEDDER, and is never served
COSINE_PARAMS = {"size": 32, "distance": "Cosine"}
SPARSE_VECTOR = {"indices": [1, 7], "values": [0.5, 2.0]}
DECLARED_HEADERS = {"x-vecpact-fingerprint": EMBEDDER.contract.fingerprint}


def embed_sentence(number, embedder=EMBEDDER, role="document"):
    """Return the tagged vector of `make_sentence(number)` as a list."""
    return embedder.embed([make_sentence(number)], role).vectors[0].tolist()


def make_untagged_vector(number, embedder=EMBEDDER):
    return [round(value, 5) for value in embed_sentence(number, embedder)]


def make_document(number):
    return {"text": make_sentence(number), "model": "any"}


def make_point(number, vector=None):
    """Return the point whose id is `number`. By default, it has the tagged vector of its text."""
    vector = embed_sentence(number) if vector is None else vector
    return {"id": number, "vector": vector, "payload": {"text": make_sentence(number), "group": number % 2}}


def get_ids(points):
    return [point["id"] for point in points]


class RestCollection:
    """Sends requests for one collection to a proxy whose upstream records them."""

    def __init__(self, proxy, upstream, name):
        self.proxy = proxy
        self.upstream = upstream
        self.name = name

    def with_name(self, name):
        return RestCollection(self.proxy, self.upstream, name)

    def send(self, route, body=None, headers=None):
        """Send a route such as "PUT /points". The body is bytes, or a value that may contain NaN."""
        method, _, path = route.partition(" ")
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"content-type": "application/json", **(headers or {})}
        url = f"/collections/{self.name}{path}?wait=true"
        return self.proxy.client.request(method, url, content=content, headers=headers)

    def call(self, route, body=None, headers=None):
        """Send a request that must succeed, and return its result."""
        response = self.send(route, body, headers)
        assert response.status_code == 200, response.text
        return response.json()["result"]

    def assert_refused(self, route, body, message, status=400, headers=None):
        """Assert that the proxy itself refuses a request with `message`, and that Qdrant does not receive it."""
        self.upstream.requests.clear()
        response = self.send(route, body, headers)

        assert response.status_code == status, response.text
        error = response.json()["status"]["error"]
        assert error.startswith("vecpact: ")
        assert message in error
        assert self.upstream.list_vector_requests() == []

    def upsert(self, *points, headers=None):
        self.call("PUT /points", {"points": points}, headers)

    def search(self, body, headers=None):
        return self.call("POST /points/query", body, headers)["points"]

    def get_forwarded_json(self):
        """Return the body of the last request that the proxy forwarded."""
        return self.upstream.list_vector_requests()[-1].json()
