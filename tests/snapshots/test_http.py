"""The status, headers and body of each response of `vecpact serve`."""

import base64
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict

import httpx2

from helpers import deterministic_models

PUBLIC_HEADERS = ("content-type", "x-vecpact-fingerprint", "x-vecpact-truncated", "www-authenticate", "retry-after")
VECTOR = [1.0] * deterministic_models.DIMENSION


@contextmanager
def run_serve_command(bundle, key=""):
    """Serve `bundle` and a new index on a free loopback port, and yield a client."""
    command = [sys.executable, "-m", "vecpact", "serve", bundle, "--index", "kb", "--port", "0"]
    command += ["--runtime", "onnxruntime", "--dtype", "float32"]
    environment = os.environ | {"VECPACT_SERVER_KEY": key}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            with httpx2.Client(base_url=read_server_url(process.stderr), timeout=120) as client:
                yield client
        finally:
            process.terminate()


def read_server_url(log):
    lines = []
    for line in log:
        lines.append(line)
        if match := re.search(r"http://127\.0\.0\.1:\d+", line):
            return match[0]
    raise AssertionError(f"the server did not start:\n{''.join(lines)}")


def describe_response(response):
    headers = {name: response.headers[name] for name in PUBLIC_HEADERS if name in response.headers}
    return {"status": response.status_code, "headers": headers, "body": response.json()}


def describe_routes(openapi):
    """Return the request fields of each route. The names of the schemas and their descriptions are not public."""
    routes = {}
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            fields = [parameter["name"] for parameter in operation.get("parameters", ())]
            if "requestBody" in operation:
                reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
                fields += openapi["components"]["schemas"][reference.rpartition("/")[2]]["properties"]
            routes[f"{method.upper()} {path}"] = sorted(fields)
    return routes


def post_each(client, path, bodies):
    return {case: describe_response(client.post(path, json=body)) for case, body in bodies.items()}


def collect_pages(client):
    paths = ("/v1/models", "/v1/contract", "/v1/tokenizer", "/v1/health/live", "/v1/health/ready", "/v1/index")
    pages = {path: describe_response(client.get(path)) for path in paths}
    pages["/openapi.json"] = describe_routes(client.get("/openapi.json").json())
    metrics = client.get("/v1/metrics").text
    pages["/v1/metrics"] = sorted(re.findall(r"^# TYPE (vecpact.*)", metrics, re.MULTILINE))
    return pages


def collect_embedding_responses(client):
    query = {"input": "red fox", "input_type": "query"}
    bodies = {
        "query": query,
        "passages": {"input": ["red fox", "cat " * 100], "model": "base-passage", "truncate": "END", "dimensions": 16},
        "no input_type": {"input": "red fox"},
        "unknown model": query | {"model": "unknown"},
        "unknown field": query | {"size": 1},
        "too long": query | {"input": "cat " * 100},
        "token ids": query | {"input": [1, 2]},
        "empty text": query | {"input": ""},
        "too many dimensions": query | {"dimensions": 64},
        "int8": query | {"embedding_type": "int8"},
        "query with title": query | {"titles": ["bread"]},
    }
    responses = post_each(client, "/v1/embeddings", bodies)
    responses["not JSON"] = describe_response(client.post("/v1/embeddings", content=b"{"))
    responses["unknown route"] = describe_response(client.get("/v1/unknown"))
    responses["host is not loopback"] = describe_response(client.get("/v1/models", headers={"host": "example.test"}))

    encoded = client.post("/v1/embeddings", json=query | {"encoding_format": "base64"}).json()["data"][0]["embedding"]
    responses["base64 byte count"] = len(base64.b64decode(encoded))
    return responses


def collect_index_responses(client, embedder):
    contract = embedder.contract
    document = {"id": "a", "text": "red fox", "title": "bread", "metadata": {"year": 2027}}
    documents = {"stored": {"documents": [document]}, "repeated id": {"documents": [document, document]}}
    external = {"ids": ["b"], "vectors": [VECTOR], "fingerprint": contract.fingerprint}
    tagged_vectors = embedder.embed(["blue sea"]).vectors.tolist()
    vectors = {
        "stored": external | {"vectors": tagged_vectors, "texts": ["blue sea"], "metadata": [{"year": 1}]},
        "tag only": {"ids": ["b"], "vectors": tagged_vectors, "texts": ["blue sea"], "metadata": [{"year": 1}]},
        "other text": external | {"texts": ["blue sea"]},
        "zero vector": external | {"vectors": [[0.0] * len(VECTOR)]},
        "no fingerprint": external | {"fingerprint": None},
        "other fingerprint": external | {"fingerprint": "0" * 64},
        "other contract": external | {"fingerprint": None, "contract": asdict(contract) | {"dtype": "float16"}},
        "incomplete contract": external | {"contract": {"dtype": "float32"}},
    }
    searches = {
        "query": {"query": "red fox", "where": {"year": 2027}},
        "vector": {"vector": tagged_vectors[0], "contract": asdict(contract), "k": 1},
        "neither": {},
    }
    return {
        "/v1/documents": post_each(client, "/v1/documents", documents),
        "/v1/vectors": post_each(client, "/v1/vectors", vectors),
        "/v1/search": post_each(client, "/v1/search", searches),
        "/v1/documents/delete": post_each(client, "/v1/documents/delete", {"deleted": {"ids": ["b", "unknown"]}}),
    }


def test_text_server(snapshot, load_embedder, base_bundle):
    embedder = load_embedder(base_bundle)
    with run_serve_command(base_bundle) as client:
        embedding_responses = collect_embedding_responses(client)
        index_responses = collect_index_responses(client, embedder)
        pages = collect_pages(client)
    snapshot.assert_matches("http/embeddings", embedding_responses)
    snapshot.assert_matches("http/index", index_responses)
    snapshot.assert_matches("http/pages", pages, masked_keys=["tokenizer"])


def test_media_server_with_key(snapshot, load_embedder, media_bundle, media_files):
    load_embedder(media_bundle)
    data_url = "data:image/png;base64," + base64.b64encode((media_files / "circle.png").read_bytes()).decode()
    bodies = {
        "image": {"input": data_url},
        "caption without text_image": {"input": f"red {data_url}", "modality": "image"},
    }
    with run_serve_command(media_bundle, key="secret") as client:
        responses = {"no key": describe_response(client.get("/v1/models"))}
        client.headers["authorization"] = "Bearer secret"
        responses["/v1/contract"] = describe_response(client.get("/v1/contract"))
        responses |= post_each(client, "/v1/embeddings", bodies)
    snapshot.assert_matches("http/media", responses)
