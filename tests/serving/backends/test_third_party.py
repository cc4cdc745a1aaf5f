"""Third-party endpoints as they behave in production: noisy, quantized, rate-limited and strict about lengths."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest
import torch

import vecpact
from vecpact.serving.backends.scheduler import SchedulerBackend

from helpers import servers, tiny_models


@pytest.fixture
def retry_delays(monkeypatch):
    """The seconds of each sleep between retries. The sleeps return immediately."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


def rotate_rows(rows, cosine):
    """Return unit vectors that have this cosine similarity to `rows`."""
    orthogonal = np.stack([-rows[:, 1::2], rows[:, ::2]], axis=2).reshape(rows.shape)
    return cosine * rows + (1 - cosine**2) ** 0.5 * orthogonal


def contains_word(body, word):
    return any(word in text for text in body["input"])


def assert_same_vectors(remote, embedder, texts=("red fox", "blue sea")):
    np.testing.assert_allclose(remote.embed(texts).vectors, embedder.embed(texts).vectors, atol=1e-5)


def test_unit_vectors_at_cosine_0_95_are_refused(cli, encode_request, bundle):
    with servers.run_mock_server(lambda body: rotate_rows(encode_request(body), 0.95)) as url:
        assert "cosine similarity 0.95" in cli("verify", url, "--against", bundle, status=3).stderr
        assert "--like" in cli("info", url, status=1).stderr


def test_one_response_below_the_threshold_is_discarded_and_repeated(encode_request, bundle, embedder):
    pending_cosines = []

    def handle_request(body):
        cosine = pending_cosines.pop() if pending_cosines else 1
        return rotate_rows(encode_request(body), cosine)

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        pending_cosines.append(0.9988)
        assert_same_vectors(remote, embedder)
        assert not pending_cosines


@pytest.mark.parametrize(("cosine", "dtype", "stricter_dtype"), [(0.99, "float8", "auto"), (0.96, "int4", "int8")])
def test_quantized_server_needs_a_declared_dtype(encode_request, bundle, cosine, dtype, stricter_dtype):
    with servers.run_mock_server(lambda body: rotate_rows(encode_request(body), cosine)) as url:
        with pytest.raises(vecpact.ParityError, match='`dtype="int8"`, float8 or int4'):
            vecpact.load(url, like=bundle, dtype=stricter_dtype)
        assert vecpact.load(url, like=bundle, dtype=dtype).embed(["red fox"]).contract.dtype == dtype


@pytest.mark.parametrize("retry_after", [None, "30.5", "date"])
def test_retries_outlast_a_rate_limit_of_one_minute(encode_request, bundle, embedder, retry_delays, retry_after):
    is_limited = False

    def handle_request(body):
        if not is_limited or sum(retry_delays) >= 60:
            return encode_request(body)
        value = formatdate(time.time() + 32, usegmt=True) if retry_after == "date" else retry_after
        return servers.Failure(429, headers={"retry-after": value} if value else {})

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        is_limited = True
        assert_same_vectors(remote, embedder)
    if retry_after is not None:
        assert len(retry_delays) == 2


def test_retries_stop_after_two_minutes(encode_request, bundle, retry_delays):
    is_unavailable = False
    with servers.run_mock_server(lambda body: 503 if is_unavailable else encode_request(body)) as url:
        remote = vecpact.load(url, like=bundle)
        is_unavailable = True
        with pytest.raises(vecpact.VecpactError, match="answered 503"):
            remote.embed(["red fox"])
    assert 120 <= sum(retry_delays) <= 130


@pytest.mark.parametrize("status", [400, 500])
def test_server_that_rejects_the_long_probe_embeds_shorter_texts(
    encode_request, bundle, embedder, retry_delays, status
):
    failure = servers.Failure(status, "input (63 tokens) is too large to process. increase the physical batch size")

    def handle_request(body):
        max_token_count = max(embedder.preprocessor.count_tokens(body["input"]))
        return failure if max_token_count > 50 else encode_request(body)

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        assert_same_vectors(remote, embedder, [tiny_models.make_text(40)])
        with pytest.raises(vecpact.InputError, match="too large"):
            remote.embed([tiny_models.make_text(55)])
    assert not retry_delays


def test_one_rejected_text_fails_no_other_caller_of_the_scheduler(encode_request, bundle, embedder):
    def handle_request(body):
        time.sleep(0.05)  # so that requests wait in the queue and share a batch
        return 400 if contains_word(body, "moon") else encode_request(body)

    texts = [f"cat {number}" for number in range(40)]
    texts[20] = "moon 20"
    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        scheduler = SchedulerBackend(remote.backend, remote.contract.dimension, max_queue=1000)
        scheduled = remote.with_backend(scheduler)
        with closing(scheduler), ThreadPoolExecutor(len(texts)) as pool:
            futures = [pool.submit(scheduled.embed, [text]) for text in texts]
            assert [number for number, future in enumerate(futures) if future.exception()] == [20]
    np.testing.assert_allclose(futures[21].result().vectors, embedder.embed([texts[21]]).vectors, atol=1e-5)


def test_batch_size_recovers_after_a_temporary_limit(encode_request, bundle):
    max_size = 100
    request_sizes = []

    def handle_request(body):
        request_sizes.append(len(body["input"]))
        return 413 if len(body["input"]) > max_size else encode_request(body)

    texts = [f"cat {number}" for number in range(31 * 20)]
    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        max_size = 5
        remote.embed(texts[:124])

        max_size = 100
        for _ in range(3):
            request_sizes.clear()
            remote.embed(texts)
    assert max(request_sizes) == 32


def test_server_with_another_tokenizer_receives_token_ids(checkpoint, encode_request, bundle, embedder):
    model = tiny_models.load_reference_model(checkpoint)

    def embed_token_ids(token_ids):
        input_ids = torch.tensor([token_ids])
        features = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        return model(features)["sentence_embedding"][0].detach()

    def handle_request(body):
        if isinstance(body["input"][0], str):
            return encode_request({"input": [text.replace("é", "ü ") for text in body["input"]]})
        return [embed_token_ids(token_ids) for token_ids in body["input"]]

    with servers.run_mock_server(handle_request) as url:
        assert_same_vectors(vecpact.load(url, like=bundle), embedder, ["Café", tiny_models.make_text(200)])


def test_text_that_the_server_tokenizes_differently_is_refused(encode_request, bundle, embedder):
    def handle_request(body):
        texts = [text.replace("’", " ? ? ? ") for text in body["input"]]  # no probe has this character
        rows = encode_request({"input": texts})
        return {
            "data": [{"index": index, "embedding": row.tolist()} for index, row in enumerate(rows)],
            "usage": {"prompt_tokens": sum(embedder.preprocessor.count_tokens(texts))},
        }

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        assert_same_vectors(remote, embedder, ["red fox", tiny_models.make_text(200)])
        with pytest.raises(vecpact.InputError, match=r"tokens where the model reads.*the fox’s cat"):
            remote.embed(["red fox", "the fox’s cat", "blue sea"])


def test_silent_truncation_is_detected_under_a_declared_contract(encode_request, contract, tmp_path):
    declared = {**replace(contract, dimension=tiny_models.DIMENSION).to_json(), "prompts": "client"}
    contract_path = tmp_path / "contract.json"
    contract_path.write_text(json.dumps(declared))

    with servers.run_mock_server(encode_request) as url:  # it truncates at 64 tokens
        remote = vecpact.load(url, contract=contract_path)
        texts = [tiny_models.make_text(50)]
        np.testing.assert_allclose(remote.embed(texts).vectors, encode_request({"input": texts}), atol=1e-5)
        with pytest.raises(vecpact.ParityError, match="ignores the end of a text"):
            remote.embed(["red fox", tiny_models.make_text(100)])


def test_other_batches_stop_retrying_once_a_call_has_failed(encode_request, bundle, monkeypatch):
    call_has_failed = threading.Event()
    monkeypatch.setattr(time, "sleep", lambda _: call_has_failed.wait(30))
    error_statuses = []

    def handle_request(body):
        if not contains_word(body, "cat"):
            return encode_request(body)
        status = 401 if contains_word(body, "moon") else 503
        error_statuses.append(status)
        return status

    with servers.run_mock_server(handle_request) as url:
        remote = vecpact.load(url, like=bundle)
        with pytest.raises(vecpact.VecpactError, match="answered 401"):
            remote.embed(["cat moon " * 3, *(f"cat {number}" for number in range(100))])
        call_has_failed.set()
        remote.close()  # waits for the batches that are still running
    assert 2 <= len(error_statuses) <= 2 * remote.backend.max_concurrent_batches
