"""Embedding of texts: input validation, batching, threads, and the lifetime of an embedder."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vecpact
from vecpact.contract.probes import ROLES
from vecpact.serving.backends.local import LocalBackend

from helpers import tiny_models
from helpers.fake_embedder import FakeEmbedder
from helpers.tags import assert_tagged


@pytest.mark.parametrize("runtime", tiny_models.CPU)
def test_threads_share_an_embedder(bundle, runtime):
    embedder = vecpact.load(bundle, runtime, "float32")
    assert embedder.contract.runtime_revision.startswith(f"{runtime}-cpu-")

    def run_job(job_number):
        text_count = 1 + job_number % 4 * 9
        texts = [tiny_models.make_text(1 + (7 * job_number + index) % 70, job_number) for index in range(text_count)]
        return embedder.embed(texts, role=ROLES[job_number % 2]).vectors

    with ThreadPoolExecutor(16) as pool:
        concurrent_results = list(pool.map(run_job, range(64)))
    for job_number, vectors in enumerate(concurrent_results):
        np.testing.assert_allclose(vectors, run_job(job_number), atol=1e-5)


@pytest.mark.parametrize("dimension", [32, 16])
def test_each_vector_is_tagged_with_its_contract_role_and_complete_text(embedder, dimension):
    embedder = embedder.truncate(dimension)
    texts = ["red fox", tiny_models.make_text(100), "red fox", "red fox"]
    titles = ["", "", "cat", ""]

    assert_tagged(embedder.embed(texts, titles=titles).vectors, embedder.contract, texts, titles=titles)
    assert_tagged(embedder.embed(texts[:1], "query").vectors, embedder.contract, texts[:1], "query")


def test_single_text_of_any_length_matches_with_an_odd_position_limit(tmp_path):
    checkpoint = tiny_models.save_checkpoint(tmp_path / "odd", max_tokens=21, max_position_embeddings=21)
    embedder = vecpact.load(vecpact.export(checkpoint, tmp_path / "bundle").path, "openvino", "float32")
    texts = [tiny_models.make_text(token_count) for token_count in range(1, 23)]

    actual = np.concatenate([embedder.embed([text]).vectors for text in texts])
    np.testing.assert_allclose(actual, tiny_models.compute_reference_vectors(checkpoint, texts), atol=1e-5)


def test_frequent_length_gets_a_compiled_model_with_the_same_vectors(tmp_path):
    # Without the prompt in pooling, the graph has a third input, whose shape differs from the other two.
    checkpoint = tiny_models.save_checkpoint(tmp_path / "model", include_prompt=False, prompts={"query": "query: "})
    embedder = vecpact.load(tiny_models.export_checkpoint(checkpoint), "openvino", "float32")
    texts = [tiny_models.make_text(1 + index % 20, index) for index in range(160)]
    expected = tiny_models.compute_reference_vectors(checkpoint, texts, "query: ")
    initial_threads = set(threading.enumerate())

    for _ in range(2):
        actual = np.concatenate([embedder.embed([text], role="query").vectors for text in texts])
        assert tiny_models.compute_min_cosine(expected, actual) > 0.99999
        for compiler_thread in set(threading.enumerate()) - initial_threads:
            compiler_thread.join()

    idle_requests = embedder.backend.runtime._idle_requests
    assert {16, 32} <= {key.static_length for key, requests in idle_requests.items() if requests}


def test_first_search_runs_only_low_latency_batches(index, monkeypatch):
    index.close()
    embed_batch = LocalBackend.embed_batch
    low_latency_flags = []

    def record_batch(backend, texts, role, *, low_latency):
        low_latency_flags.append(low_latency)
        return embed_batch(backend, texts, role, low_latency=low_latency)

    monkeypatch.setattr(LocalBackend, "embed_batch", record_batch)
    with vecpact.Index.open(index.store.directory) as reopened:
        reopened.search("red fox")
    assert len(low_latency_flags) > 1
    assert all(low_latency_flags)


def test_rows_keep_their_order_across_blocks(checkpoint, embedder):
    texts = [tiny_models.make_text(1 + index % 50, index // 50) for index in range(2100)]
    actual = embedder.embed(iter(texts)).vectors
    expected = tiny_models.compute_reference_vectors(checkpoint, texts[::41], "passage: ")
    assert tiny_models.compute_min_cosine(expected, actual[::41]) > 0.9999


def test_huge_text_is_truncated_like_the_reference(checkpoint, embedder):
    texts = ["red fox " * 100_000, " " * 50_000 + "blue sea"]
    embeddings = embedder.embed(texts)
    expected = tiny_models.compute_reference_vectors(checkpoint, texts, "passage: ")
    assert embeddings.truncated == 1
    assert tiny_models.compute_min_cosine(expected, embeddings.vectors) > 0.9999


def test_empty_input_gives_no_rows(embedder):
    assert embedder.embed([]).vectors.shape == (0, tiny_models.DIMENSION)


@pytest.mark.parametrize(
    ("texts", "role", "message"),
    [
        ("hi", "query", "one string"),
        (["a", None], "query", "text 1"),
        (["\ud83d"], "query", "lone surrogate"),
        (["a"], "passage", "role"),
    ],
)
def test_invalid_arguments_are_refused(embedder, texts, role, message):
    with pytest.raises(vecpact.InputError, match=message):
        embedder.embed(texts, role=role)


@pytest.mark.parametrize("value", [0, np.nan])
def test_invalid_row_from_the_runtime_raises(embedder, monkeypatch, value):
    run = embedder.backend.runtime.run

    def corrupt_seven_token_rows(batch, **options):
        token_counts = batch["attention_mask"].sum(axis=1, keepdims=True)
        return np.where(token_counts == 7, value, run(batch, **options))

    monkeypatch.setattr(embedder.backend.runtime, "run", corrupt_seven_token_rows)
    with pytest.raises(vecpact.InvalidVector, match="row 2"):
        embedder.embed([tiny_models.make_text(token_count) for token_count in (1, 2, 3, 4)])


def test_repeated_text_is_embedded_once():
    embedder = FakeEmbedder("fake", max_tokens=2)
    long_text = "a b c"
    embeddings = embedder.embed([long_text, "b", long_text, "b"], titles=["", "", "", "t"])

    assert embedder.calls == 3
    assert embeddings.truncated == 2
    expected = [embedder.vector(text) for text in (long_text, "b", long_text, "t b")]
    np.testing.assert_allclose(embeddings.vectors, expected, atol=1e-6)


def test_closing_a_truncated_embedder_leaves_its_source_usable(bundle):
    texts = [tiny_models.make_text(40, start) for start in range(50)]  # enough for the thread pool
    with vecpact.load(bundle, dtype="float32") as source:
        with source.truncate(8) as truncated:
            actual = truncated.embed(texts).vectors
        expected = source.embed(texts).vectors[:, :8]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5)


def test_closed_embedder_and_those_derived_from_it_refuse_to_embed():
    with FakeEmbedder("fake") as source:
        truncated = source.truncate(8)
    for embedder in (source, truncated):
        with pytest.raises(vecpact.VecpactError, match="is closed"):
            embedder.embed(["hi"])
