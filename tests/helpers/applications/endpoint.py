"""An embedding endpoint outside the proxy, which a test can make return bad vectors."""

import base64
import json
from contextlib import contextmanager
from http import HTTPStatus

import numpy as np

from helpers.qdrant_upstream import HttpResponse, run_http_server


class ExternalEndpoint:
    """Serves OpenAI's /embeddings.

    Attributes:
        url: The base URL.
        compute_vector: The function from a text to its vector.
        compute_last_vector: If set, it replaces `compute_vector` for the last text of each request.
    """

    def __init__(self, compute_vector):
        self.url = None
        self.compute_vector = compute_vector
        self.compute_last_vector = None

    def handle_request(self, request):
        body = request.json()
        *texts, last_text = [body["input"]] if isinstance(body["input"], str) else body["input"]
        vectors = [*map(self.compute_vector, texts), (self.compute_last_vector or self.compute_vector)(last_text)]
        data = [
            {"object": "embedding", "index": index, "embedding": _encode_vector(vector, body.get("encoding_format"))}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": 0, "total_tokens": 0}
        response = {"object": "list", "model": body["model"], "data": data, "usage": usage}
        return HttpResponse(HTTPStatus.OK, {"content-type": "application/json"}, json.dumps(response).encode())


@contextmanager
def run_external_endpoint(compute_vector):
    endpoint = ExternalEndpoint(compute_vector)
    with run_http_server(endpoint.handle_request) as url:
        endpoint.url = f"{url}/v1"
        yield endpoint


def _encode_vector(vector, encoding_format):
    values = np.asarray(vector, "<f4")
    return base64.b64encode(values.tobytes()).decode() if encoding_format == "base64" else values.tolist()
