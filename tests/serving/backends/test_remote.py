"""Endpoints as embedders: vecpact's own server, and third-party servers with `like` or `contract`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index
from vecpact.utils import http

from helpers import servers, stores, tiny_models


def assert_same_embeddings(remote, embedder):
    documents = [*tiny_models.TEXTS, ""] * 12
    titles = ["", "", "cat", "", "sea", "moon"] * 12
    for arguments in ((documents, "document", titles), (tiny_models.TEXTS, "query")):
        actual = remote.embed(*arguments)
        expected = embedder.embed(*arguments)
        np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-5)
        assert actual.truncated == expected.truncated > 0


def test_vecpact_server_is_equivalent_to_its_local_embedder(cli, embedder, bundle, other_bundle):
    with servers.run_vecpact_server({"tiny": embedder, "other": vecpact.load(other_bundle)}) as server:
        url = f"{server.url}#tiny"
        assert_same_embeddings(vecpact.load(url), embedder)
        assert vecpact.load(url, dim=8).contract == replace(embedder.contract, dimension=8)

        cli("ingest", "kb", "-", "--model", url, input='{"id": "a", "text": "hi"}')
        assert "127.0.0.1" not in Path("kb/vecpact-index.json").read_text()
        assert "Pass --model" in cli("search", "kb", "hi", status=1).stderr
        assert cli("search", "kb", "hi", "--model", bundle, "--json").json[0]["id"] == "a"

        assert cli("verify", url, "--against", bundle, "--json").json["passed"]
        assert "model_revision" in cli("verify", f"{server.url}#other", "--against", bundle, status=3).stderr
        cli("info", url, "--like", other_bundle, status=3)
        assert "has tiny, other" in cli("info", server.url, status=1).stderr


def test_like_detects_which_side_adds_the_prompts(encode_request, bundle, embedder):
    def handle_request_like_nim(body):
        if "input_type" not in body:
            return 400
        return encode_request(body, f"{body['input_type']}: ")

    for handle_request in (encode_request, handle_request_like_nim):
        with servers.run_mock_server(handle_request) as url:
            remote = vecpact.load(url, like=bundle)
            assert_same_embeddings(remote, embedder)
    assert [difference.field for difference in embedder.spec.diff(remote.spec)] == ["runtime_revision", "dtype"]


def test_probes_detect_another_model_behind_a_matching_fingerprint(index, embedder, other_bundle):
    other = vecpact.load(other_bundle)
    pages = {
        "/v1/contract": {"model": "tiny", **embedder.spec.to_json()},
        "/v1/tokenizer": embedder.preprocessor.to_json(),
    }
    with servers.run_mock_server(lambda body: other.embed(body["input"]).vectors, pages) as url:
        remote = vecpact.load(url)
        assert remote.contract == index.contract
        with pytest.raises(vecpact.ParityError, match="changed although its contract did not"):
            index.attach(remote)


def test_unnormalized_vectors_are_normalized_and_reported(cli, encode_request, bundle, embedder):
    with servers.run_mock_server(lambda body: 14 * encode_request(body)) as url:
        assert_same_embeddings(vecpact.load(url, like=bundle), embedder)
        assert "does not normalize its vectors (one had norm 14)" in cli("verify", url, "--against", bundle).stdout


def test_model_replaced_during_ingest_stores_no_vector(encode_request, bundle, other_bundle, embedder, tmp_path):
    other_model = tiny_models.load_reference_model(other_bundle.with_name("model"))
    texts_before_replacement = 2700
    received_texts = []

    def handle_request(body):
        received_texts.extend(body["input"])
        if len(received_texts) < texts_before_replacement:
            return encode_request(body)
        return other_model.encode(body["input"], prompt="")

    documents = [Document(str(number), f"{tiny_models.make_text(2, number)} {number}") for number in range(4000)]
    with (
        servers.run_mock_server(handle_request) as url,
        Index.create(tmp_path / "kb", vecpact.load(url, like=bundle)) as index,
    ):
        with pytest.raises(vecpact.ParityError):
            index.add(documents)
        points = stores.read_chunks(index)

    assert 0 < len(points) < texts_before_replacement
    expected = embedder.embed([point.payload["text"] for point in points]).vectors
    assert tiny_models.compute_min_cosine(expected, np.array([point.vector for point in points])) > 0.9999


def test_lower_token_limit_is_detected_at_the_first_long_text(encode_request, bundle):
    def handle_request_with_truncation(body):
        return encode_request({"input": [" ".join(text.split()[:9]) for text in body["input"]]})

    with servers.run_mock_server(handle_request_with_truncation) as url:
        remote = vecpact.load(url, like=bundle)
        with pytest.raises(vecpact.ParityError):
            remote.embed([tiny_models.make_text(55)])


def test_retries_are_bounded_and_large_requests_are_split(encode_request, bundle, embedder, monkeypatch):
    monkeypatch.setattr(http, "MIN_ATTEMPTS", 3)
    monkeypatch.setattr(http, "MODEL_RETRY_SECONDS", 0)
    error_statuses = [503, 429]

    def handle_request(body):
        if error_statuses:
            return error_statuses.pop()
        return 413 if len(body["input"]) > 4 else encode_request(body)

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        assert_same_embeddings(remote, embedder)

        error_statuses.extend([503] * 4)
        with pytest.raises(vecpact.VecpactError, match="answered 503"):
            remote.embed(["hi"])
        assert len(error_statuses) == 1


@pytest.mark.parametrize(
    "corrupt",
    [lambda rows: rows[1:], lambda rows: rows * np.nan, lambda rows: rows[:, 1:]],
    ids=["missing row", "NaN", "wrong dimension"],
)
def test_malformed_response_is_refused(encode_request, bundle, corrupt):
    is_corrupt = False

    def handle_request(body):
        rows = encode_request(body)
        return corrupt(rows) if is_corrupt else rows

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        is_corrupt = True
        with pytest.raises(vecpact.InvalidVector):
            remote.embed(["hi"])


def test_first_responses_become_the_probes_of_a_declared_contract(cli, encode_request, contract, other_bundle):
    declared = {
        **replace(contract, dimension=tiny_models.DIMENSION).to_json(),
        "prompts": "client",
        "query_prompt": "query: ",
        "max_tokens": 60,
    }
    Path("contract.json").write_text(json.dumps(declared))
    record = json.dumps({"id": "a", "text": tiny_models.make_text(50)})

    with servers.run_mock_server(encode_request) as url:
        model_options = ["--model", url, "--contract", "contract.json"]
        report = cli("ingest", "kb", "-", *model_options, "--json", input=record).json
        assert report["embedded"] > 1
        assert report["truncated"] == 0

        (hit,) = cli("search", "kb", "fox", *model_options, "--json").json
        query_vector, document_vector = encode_request({"input": ["query: fox", hit["text"]]})
        assert hit["score"] == pytest.approx(np.dot(query_vector, document_vector), abs=1e-5)

    other_model = tiny_models.load_reference_model(other_bundle.with_name("model"))
    with servers.run_mock_server(lambda body: other_model.encode(body["input"], prompt="")) as url:
        cli("search", "kb", "fox", "--model", url, "--contract", "contract.json", status=3)


def test_key_in_the_url_is_refused_and_not_printed(cli):
    assert "secret" not in cli("info", "http://me:secret@127.0.0.1/v1", status=1).output
