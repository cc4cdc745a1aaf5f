"""The route /v1/embeddings, and the routes that describe the served models."""

import base64
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from langchain_openai import OpenAIEmbeddings

import vecpact
from vecpact.server.embeddings import create_embeddings_router
from vecpact.server.errors import install_error_handlers
from vecpact.server.metrics import ServerMetrics
from vecpact.server.served_models import ModelSelection, split_role_suffix, start_model

from helpers import servers, tiny_models
from helpers.tags import assert_tagged

JSON_HEADERS = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def server(embedder):
    with servers.run_vecpact_server({"tiny": embedder}) as client:
        yield client


def post_embeddings(server, **fields):
    """Send a valid request in which `fields` replace the defaults. Unlike httpx, json.dumps can encode a surrogate."""
    body = json.dumps({"model": "tiny", "input": "hi", "input_type": "query", **fields})
    return server.post("embeddings", content=body, headers=JSON_HEADERS)


def read_vectors(response):
    assert response.status_code == 200, response.text
    return np.array([item["embedding"] for item in response.json()["data"]], np.float32)


@contextmanager
def serve_router(embedder, default_dimension=None, **router_options):
    """Serve only the embeddings router, which gives `embedder` for any model name. Yields a client and the metrics."""
    metrics = ServerMetrics()
    with start_model("tiny", embedder, 100, metrics, should_check_precision=True) as model:

        async def resolve_model(request, name):
            return ModelSelection(model, split_role_suffix(name or "")[1], default_dimension)

        app = FastAPI()
        app.include_router(create_embeddings_router([model], metrics, resolve_model=resolve_model, **router_options))
        install_error_handlers(app)
        yield TestClient(app, base_url="http://127.0.0.1/v1/"), metrics


def assert_base64_equals_floats(server):
    encoded_vector = post_embeddings(server, encoding_format="base64").json()["data"][0]["embedding"]
    assert base64.b64decode(encoded_vector) == read_vectors(post_embeddings(server)).astype("<f4").tobytes()


@pytest.mark.parametrize("input_type", ["query", "passage"])
def test_each_role_gets_its_prompt_once(server, checkpoint, embedder, input_type):
    expected = tiny_models.compute_reference_vectors(checkpoint, ["red fox"], f"{input_type}: ")

    response = post_embeddings(server, input="red fox", input_type=input_type)
    suffix_response = post_embeddings(server, input="red fox", model=f"tiny-{input_type}", input_type=None)

    np.testing.assert_allclose(read_vectors(response), expected, atol=1e-5)
    np.testing.assert_array_equal(read_vectors(suffix_response), read_vectors(response))
    assert response.json()["usage"]["prompt_tokens"] == 6
    assert response.json()["fingerprint"] == response.headers["x-vecpact-fingerprint"] == embedder.contract.fingerprint


def test_openai_python_sdk_works_with_its_defaults(server):
    client = openai.OpenAI(base_url=server.url, api_key="unused")
    texts = tiny_models.TEXTS[:4]
    expected = read_vectors(post_embeddings(server, input=texts))

    response = client.embeddings.create(model="tiny-query", input=texts)

    np.testing.assert_array_equal(np.float32([item.embedding for item in response.data]), expected)
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert_base64_equals_floats(server)


def test_base64_is_float32_for_a_16_bit_model(bundle):
    with servers.run_vecpact_server({"tiny": vecpact.load(bundle, "onnxruntime", "bfloat16")}) as server:
        assert_base64_equals_floats(server)


def test_openai_node_sdk_works_with_its_defaults(server):
    node_directory = Path(sys.prefix) / "node"
    if not (shutil.which("node") and (node_directory / "node_modules/openai").exists()):
        pytest.skip("`make test` installs OpenAI's Node SDK only where npm is present")
    script = """
        const client = new (require("openai").OpenAI)({baseURL: process.argv[1], apiKey: "unused"});
        client.embeddings.create({model: "tiny-query", input: "hi"})
            .then(response => console.log(JSON.stringify([...response.data[0].embedding])));
    """

    output = subprocess.check_output(["node", "-e", script, server.url], cwd=node_directory)

    np.testing.assert_array_equal(np.float32([json.loads(output)]), read_vectors(post_embeddings(server)))


def test_langchain_client_gets_the_embedders_vectors(server, embedder):
    client = OpenAIEmbeddings(
        model="tiny-passage", base_url=server.url, api_key="unused", check_embedding_ctx_length=False
    )
    texts = tiny_models.TEXTS[:4]

    np.testing.assert_allclose(client.embed_documents(texts), embedder.embed(texts).vectors, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": [11, 12]}, "check_embedding_ctx_length=False"),
        ({"input": [[11, 12]]}, "check_embedding_ctx_length=False"),
        ({"input": ""}, "input[0] is empty"),
        ({"input": []}, "1 to 2048"),
        ({"input": [None]}, "input[0] is None"),
        ({"input": ["a", "", "b"]}, "input[1] is empty"),
        ({"input": ["a"] * 2049}, "1 to 2048"),
        ({"input": ["a", "\ud83d"]}, "input[1] contains the lone surrogate"),
        ({"input": ["a", tiny_models.make_text(70)]}, "input[1] exceeds this model's limit of 64 tokens"),
        ({"input_type": None}, "Set input_type"),
        ({"model": "tiny-passage"}, "disagree"),
        ({"dimensions": 33}, "at most 32"),
        ({"dimensions": True}, "dimensions"),
        ({"embedding_type": "int8"}, "Remove embedding_type"),
        ({"modality": "image"}, "modality"),
        ({"normalize": False}, "'normalize' is not a field"),
        ({"\ud83d": 1}, ""),
    ],
)
def test_unsupported_request_gives_400_with_the_correction(server, fields, message):
    response = post_embeddings(server, **fields)

    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert post_embeddings(server).status_code == 200


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"input": "\xff"}', b"[" * 100_000], ids=["incomplete", "array", "not-utf-8", "nested"]
)
def test_body_that_is_not_a_json_object_gives_400(server, body):
    response = server.post("embeddings", content=body, headers=JSON_HEADERS)

    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"


def test_truncation_keeps_the_prompt_and_removes_the_requested_side(server, checkpoint):
    words = tiny_models.make_text(100).split()
    for removed_side, kept_words in (("END", words[:60]), ("START", words[-60:])):
        expected = tiny_models.compute_reference_vectors(checkpoint, [" ".join(kept_words)], "query: ")

        response = post_embeddings(server, input=" ".join(words), truncate=removed_side)

        np.testing.assert_allclose(read_vectors(response), expected, atol=1e-5)
        assert response.json()["truncated"] == 1


def test_truncation_on_the_other_side_has_the_contract_of_a_model_that_truncates_there(checkpoint, embedder, tmp_path):
    left_checkpoint = shutil.copytree(checkpoint, tmp_path / "left")
    tiny_models.edit_json(
        left_checkpoint / "tokenizer_config.json", lambda config: config.update(truncation_side="left")
    )
    left_embedder = vecpact.load(tiny_models.export_checkpoint(left_checkpoint), dtype="float32")
    embedder_by_side = {"END": embedder, "START": left_embedder}
    assert left_embedder.contract != embedder.contract
    texts = [tiny_models.make_text(100), "hi"]

    for served_embedder in embedder_by_side.values():
        with serve_router(served_embedder) as (client, _):
            for side, expected_embedder in embedder_by_side.items():
                response = post_embeddings(client, input=texts, truncate=side)
                short_response = post_embeddings(client, truncate=side)

                expected = expected_embedder.embed(texts, "query")
                np.testing.assert_allclose(read_vectors(response), expected.vectors, atol=1e-5)
                assert_tagged(read_vectors(response), expected.contract, texts, "query")
                assert response.json()["fingerprint"] == expected.contract.fingerprint
                assert response.headers["x-vecpact-fingerprint"] == expected.contract.fingerprint
                assert short_response.json()["fingerprint"] == served_embedder.contract.fingerprint


def test_declared_contracts_stay_distinct_when_truncated_on_the_other_side(embedder):
    contracts = [replace(embedder.contract, processor_revision=revision) for revision in ("one", "two")]

    flipped_contracts = [embedder.preprocessor.flip_truncation_side(contract)[1] for contract in contracts]

    assert len({*contracts, *flipped_contracts}) == 4


def test_default_truncation_is_reported_and_a_request_can_override_it(embedder):
    texts = ["hi", tiny_models.make_text(100)]
    with serve_router(embedder, default_truncation="END") as (client, metrics):
        response = post_embeddings(client, input=texts)

        assert post_embeddings(client, input=texts, truncate="NONE").status_code == 400
    assert_tagged(read_vectors(response), embedder.contract, texts, "query")
    assert response.json()["truncated"] == int(response.headers["x-vecpact-truncated"]) == 1
    assert metrics.registry.get_sample_value("vecpact_truncated_texts_total", {"model": "tiny"}) == 1


def test_replaced_model_lookup_selects_the_model_the_role_and_the_dimension(embedder):
    with serve_router(embedder, default_dimension=16) as (client, _):
        response = post_embeddings(client, model="docs-passage", input_type=None)

        assert client.get("contract", params={"model": "docs"}).json()["model"] == "tiny"
        assert client.get("tokenizer", params={"model": "docs"}).json()["exact"]
    assert_tagged(read_vectors(response), embedder.truncate(16).contract, ["hi"])


@pytest.mark.parametrize("dimension", [32, 16])
def test_vectors_are_tagged_under_the_contract_of_the_response(server, embedder, dimension):
    texts = ["red fox", "blue sea"]
    titles = ["cat", ""]

    response = post_embeddings(server, input=texts, titles=titles, input_type="passage", dimensions=dimension)

    assert_tagged(read_vectors(response), embedder.truncate(dimension).contract, texts, titles=titles)


def test_dimensions_truncates_normalizes_and_changes_the_fingerprint(server, bundle):
    truncated_embedder = vecpact.load(bundle, dtype="float32", dim=8)

    response = post_embeddings(server, dimensions=8)

    np.testing.assert_allclose(read_vectors(response), truncated_embedder.embed(["hi"], "query").vectors, atol=1e-6)
    assert response.json()["fingerprint"] == truncated_embedder.contract.fingerprint


def test_2048_texts_are_returned_in_order(server, embedder):
    texts = [tiny_models.make_text(1 + seed % 9, seed) for seed in range(2048)]

    response = post_embeddings(server, input=texts)

    assert [item["index"] for item in response.json()["data"]] == list(range(2048))
    np.testing.assert_allclose(read_vectors(response), embedder.embed(texts, "query").vectors, atol=1e-5)


def test_concurrent_requests_get_the_same_vectors_as_serial_ones(server):
    requests = []
    for seed in range(96):
        text_count = 1 + seed % 3 * 7
        texts = [tiny_models.make_text(1 + (7 * seed + index) % 55, seed) for index in range(text_count)]
        requests.append({"input": texts, "input_type": "passage" if seed % 2 else "query"})

    def fetch_vectors(fields):
        return read_vectors(post_embeddings(server, **fields))

    with ThreadPoolExecutor(16) as pool:
        concurrent_results = list(pool.map(fetch_vectors, requests))

    for fields, vectors in zip(requests, concurrent_results, strict=True):
        np.testing.assert_allclose(vectors, fetch_vectors(fields), atol=1e-5)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_10_mb_body_gives_413_with_the_limit(server, is_chunked):
    body = json.dumps({"input": ["hi"] * 100 + ["x" * 10**7]}).encode()

    response = server.post("embeddings", content=iter([body]) if is_chunked else body, headers=JSON_HEADERS)

    assert response.status_code == 413
    assert "8 MiB" in response.text
    assert server.get("health/ready").status_code == 200


def test_server_describes_its_contract_metrics_routes_and_models(server, embedder):
    post_embeddings(server)

    assert server.get("contract").json()["fingerprint"] == embedder.contract.fingerprint
    assert 'vecpact_request_seconds_count{route="/v1/embeddings",status="200"}' in server.get("metrics").text
    assert "/v1/embeddings" in server.get(server.base_url.join("/openapi.json")).json()["paths"]
    assert post_embeddings(server, model="other").json()["error"]["code"] == "model_not_found"
