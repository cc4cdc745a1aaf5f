"""Requests to generated repositories on a real Triton server."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vecpact
from vecpact.exporter.triton_repository import write_repository
from vecpact.serving.bundle import MANIFEST_FILE, WEIGHTS_FILE, Bundle

from helpers.tags import assert_tagged
from helpers.tiny_models import compute_reference_vectors, edit_json, get_token_ids, make_text


@pytest.fixture(scope="module")
def triton(run_triton_server, bundle, other_bundle, prompt_length_bundle, tmp_path_factory):
    """The HTTP client of one server with the models of several repositories, because a start takes seconds."""
    directory = tmp_path_factory.mktemp("repositories")
    merged_repository = directory / "merged"
    for name, source_bundle, max_batch_size in (
        ("embed", bundle, 128),
        ("batch-of-four", prompt_length_bundle, 4),
        ("unbatched", prompt_length_bundle, 0),
        ("wrong-weights", bundle, 8),
    ):
        repository = directory / name
        write_repository(
            Bundle.open(source_bundle), repository, name=name, dtype="float32", max_batch_size=max_batch_size
        )
        shutil.copytree(repository, merged_repository, dirs_exist_ok=True)
    replace_weights(merged_repository / "wrong-weights_encoder/1", other_bundle)

    with run_triton_server(merged_repository) as client:
        yield client


def replace_weights(target_bundle, source_bundle):
    """Copy another model's weights together with their hash, so that only the probes can detect the change."""
    shutil.copy(source_bundle / WEIGHTS_FILE, target_bundle)
    weights_hash = Bundle.open(source_bundle).manifest.file_hashes[WEIGHTS_FILE]
    edit_json(target_bundle / MANIFEST_FILE, lambda manifest: manifest["files"].update({WEIGHTS_FILE: weights_hash}))


def post_inference(triton, model="embed", **string_inputs):
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": [len(values), 1], "data": values}
        for name, values in string_inputs.items()
    ]
    return triton.post(f"models/{model}/infer", content=json.dumps({"inputs": inputs}))


def parse_outputs(response):
    assert response.status_code == 200, response.text
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in response.json()["outputs"]}


def count_encoder_executions(triton):
    return triton.get("models/embed_encoder/stats").json()["model_stats"][0]["execution_count"]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_ingest_and_search_match_the_local_embedder(triton, cli, bundle, protocol):
    url = f"{triton.urls[protocol]}/embed"
    documents = [
        {"id": number, "title": "cat" if number % 2 else "", "text": make_text(number + 1, number)}
        for number in range(200)
    ]
    json_lines = "\n".join(map(json.dumps, documents))

    cli("ingest", "remote", "-", "--model", url, input=json_lines)
    cli("ingest", "local", "-", "--model", bundle, "--dtype", "float32", input=json_lines)
    cli("diff", "remote", "local")

    remote_hits = cli("search", "remote", "--model", url, "red fox", "--json").json
    local_hits = cli("search", "local", "red fox", "--json").json
    assert [hit["score"] for hit in remote_hits] == pytest.approx([hit["score"] for hit in local_hits], abs=1e-5)
    assert remote_hits[0]["text"] == local_hits[0]["text"]
    assert cli("verify", url, "--against", bundle, "--json").json["passed"]


def test_each_role_gets_its_prompt_once_and_the_response_has_the_fingerprint(triton, checkpoint, embedder):
    for role, prompt in (("query", "query: "), ("document", "passage: ")):
        outputs = parse_outputs(post_inference(triton, text=["red fox"], role=[role]))
        expected = compute_reference_vectors(checkpoint, ["red fox"], prompt)
        np.testing.assert_allclose(outputs["embeddings"], expected, atol=1e-5)
        assert outputs["fingerprint"].item() == embedder.contract.fingerprint
        assert_tagged(outputs["embeddings"], embedder.contract, ["red fox"], role)

    outputs = parse_outputs(post_inference(triton, text=["hi", "fox"], title=["cat", ""], role=["document"] * 2))
    assert_tagged(outputs["embeddings"], embedder.contract, ["hi", "fox"], titles=["cat", ""])
    assert "send query or document" in post_inference(triton, text=["red fox"]).text


def test_concurrent_requests_of_different_lengths_are_batched(triton, embedder):
    texts = [make_text(1 + 7 * index // 4, index) for index in range(32)]
    barrier = threading.Barrier(len(texts))

    def embed_query(text):
        barrier.wait()
        return parse_outputs(post_inference(triton, text=[text], role=["query"]))["embeddings"][0]

    post_inference(triton, text=["warm"], role=["query"])  # the first request runs the probes
    initial_execution_count = count_encoder_executions(triton)
    with ThreadPoolExecutor(len(texts) + 1) as pool:
        # A tiny model finishes before the next request arrives, so a long text keeps the front model busy.
        slow_request = pool.submit(post_inference, triton, text=[" " * 4_000_000], role=["query"])
        actual = list(pool.map(embed_query, texts))
        assert slow_request.result().status_code == 200

    assert count_encoder_executions(triton) - initial_execution_count <= 8
    expected = [embedder.embed([text], "query").vectors[0] for text in texts]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_text_arrives_unchanged_in_json_and_binary_requests(triton, embedder):
    texts = ["it’s", "你好", "🦊 fox", "cat\0", "\0"]
    expected = embedder.embed(texts).vectors

    outputs = parse_outputs(post_inference(triton, text=texts, role=["document"] * len(texts)))
    assert outputs["token_count"].ravel().tolist() == [len(row) for row in get_token_ids(embedder, texts)]
    np.testing.assert_allclose(outputs["embeddings"], expected, atol=1e-5)

    for url in triton.urls.values():
        np.testing.assert_allclose(vecpact.load(f"{url}/embed").embed(texts).vectors, expected, atol=1e-5)


def test_lone_surrogate_and_huge_text_do_not_affect_other_requests(triton, embedder):
    assert post_inference(triton, text=["\ud83d"], role=["query"]).status_code >= 400

    texts = ["hi"] * 100 + ["red fox " * 1_250_000]
    embeddings = vecpact.load(f"{triton.urls['grpc']}/embed").embed(texts)

    np.testing.assert_allclose(embeddings.vectors, embedder.embed(texts).vectors, atol=1e-5)
    assert embeddings.truncated == 1
    assert triton.get("health/ready").status_code == 200


@pytest.mark.parametrize("model", ["batch-of-four", "unbatched"])
@pytest.mark.parametrize("text_count", [1, 4, 5, 9])
def test_client_splits_at_max_batch_size_and_preserves_order(triton, prompt_length_bundle, model, text_count):
    token_counts = (1, 100, 7)
    texts = [make_text(token_counts[index % len(token_counts)], index) for index in range(text_count)]
    remote_embedder = vecpact.load(f"{triton.urls['grpc']}/{model}")
    local_embedder = vecpact.load(prompt_length_bundle, dtype="float32")

    for role in ("query", "document"):
        expected = local_embedder.embed(texts, role).vectors
        np.testing.assert_allclose(remote_embedder.embed(texts, role).vectors, expected, atol=1e-5)


def test_encoder_that_fails_the_probes_returns_no_vector(triton, cli):
    assert "fails parity" in post_inference(triton, "wrong-weights", text=["hi"], role=["query"]).text
    cli("info", f"{triton.urls['grpc']}/wrong-weights", status=3)


def test_client_refuses_the_url_of_an_encoder_model(triton, cli):
    assert "not a front model" in cli("info", f"{triton.urls['http']}/embed_encoder", status=1).stderr
