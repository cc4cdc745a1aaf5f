"""Provenance tags survive each store, and `Index` and `Guard` verify them."""

import asyncio

import numpy as np
import pytest
from qdrant_client import AsyncQdrantClient, models

from vecpact import AsyncGuard, ContractMismatch, Document, Guard, Index, InputError, InvalidVector, Migration
from vecpact.contract.provenance import compute_text_ids, normalize_and_tag

from helpers import stores
from helpers.fake_embedder import FakeEmbedder, make_sentence
from helpers.servers import wait_until
from helpers.tags import assert_chunks_tagged, assert_tagged, remove_tags

TEXTS = [make_sentence(number) for number in range(3)]
IDS = ["a", "b", "c"]

# qdrant-client's in-process mode normalizes every vector again, which can remove a tag.
qdrant_stores = pytest.mark.parametrize(
    "make_location",
    ["directory", pytest.param("server", marks=stores.needs_server), pytest.param("rest", marks=stores.needs_server)],
    indirect=True,
)


@qdrant_stores
@pytest.mark.parametrize("dimension", [16, 384])
def test_tags_survive_storage_and_segment_optimization(make_location, dimension, monkeypatch):
    monkeypatch.setattr("vecpact.index.stores.edge_files.HNSW_MIN_POINTS", 100)
    contract = FakeEmbedder("model", dimension).contract
    ids = [f"{number:03}" for number in range(300)]
    raw_vectors = np.random.default_rng(0).normal(size=(len(ids), dimension)).astype(np.float32)
    raw_vectors[::2, :4] = 0  # their tag bits make subnormal values
    vectors = normalize_and_tag(raw_vectors, contract, "document", compute_text_ids(ids))

    with Index.create(make_location("kb"), contract) as index:
        index.add_vectors(ids, vectors, texts=ids)
        if make_location.client:
            make_location.client.update_collection(
                make_location.collection("kb"), optimizers_config=models.OptimizersConfigDiff(indexing_threshold=1)
            )
        else:
            index.store.optimize(wait=True)
        wait_until(index.store.count_indexed_vectors)

        assert np.stack([chunk.vector for chunk in stores.read_chunks(index)]).tobytes() == vectors.tobytes()


@qdrant_stores
def test_ingest_tags_each_chunk_and_a_reused_vector_keeps_its_tag(make_location):
    embedder = FakeEmbedder("model", 128)
    paragraphs = [make_sentence(number, length=30) for number in range(3)]
    with Index.create(make_location("kb"), embedder, chunk_tokens=40) as index:
        index.add([Document("a", "\n\n".join(paragraphs), title="A title")])
        report = index.add([Document("a", "\n\n".join([*paragraphs[:2], make_sentence(9, 30)]), title="A title")])

        chunks = stores.read_chunks(index)
        assert (len(chunks), report.embedded) == (3, 1)
        assert_chunks_tagged(chunks, embedder.contract)


def test_both_vectors_of_a_dimension_change_are_tagged(tmp_path):
    embedder = FakeEmbedder("model", 256)
    with Index.create(tmp_path / "kb", embedder) as index:
        index.add([Document("backfilled", TEXTS[0])])
        Migration(index).run(dim=128)
        index.add([Document("ingested", TEXTS[1])])
        index.add_vectors(["external"], embedder.embed(TEXTS[2:]).vectors, texts=TEXTS[2:])
        assert_chunks_tagged(stores.read_chunks(index), embedder.contract)

        Migration(index).cutover(force=True)
        assert_chunks_tagged(stores.read_chunks(index), embedder.truncate(128).contract)


def test_add_vectors_and_search_vector_verify_instead_of_trusting_the_contract(tmp_path):
    embedder = FakeEmbedder("model", 128)
    vectors = embedder.embed(TEXTS).vectors
    foreign_vectors = FakeEmbedder("other", 128).embed(TEXTS).vectors
    with Index.create(tmp_path / "kb", embedder) as index:
        with pytest.raises(ContractMismatch, match=r"row 0 \(id 'a'\) is refused"):
            index.add_vectors(IDS, foreign_vectors, contract=embedder.contract)
        with pytest.raises(InvalidVector, match="not the embedding of its text"):
            index.add_vectors(IDS, remove_tags(foreign_vectors), contract=embedder.contract, texts=TEXTS)
        with pytest.raises(InputError, match="no provenance tag"):
            index.add_vectors(IDS, remove_tags(vectors))
        assert index.count() == 0

        index.add_vectors(IDS, remove_tags(vectors), texts=TEXTS)

        assert_chunks_tagged(stores.read_chunks(index), embedder.contract)
        assert index.search_vector(vectors[1], k=1)[0].id == "b"
        with pytest.raises(ContractMismatch, match="provenance tag"):
            index.search_vector(foreign_vectors[1], contract=embedder.contract)


@stores.parametrize_stores("local")
def test_guard_issues_and_verifies_tags(make_location):
    embedder = FakeEmbedder("model", 128)
    guard = Guard.create(make_location.client, make_location.collection("kb"), embedder)
    vector_name, query_vector = guard.query("fox")
    rows = guard.documents(TEXTS)
    vectors = [row[vector_name] for row in rows]
    assert_tagged([query_vector], embedder.contract, ["fox"], "query")
    assert_tagged(vectors, embedder.contract, TEXTS)

    embedder.calls = 0
    assert guard.check(vectors, texts=TEXTS) == rows
    assert embedder.calls == 0
    assert guard.check(remove_tags(vectors), texts=TEXTS) == rows
    with pytest.raises(InvalidVector, match="row 0 was computed from another text"):
        guard.check(vectors, contract=embedder.contract, texts=TEXTS[::-1])


def test_async_guard_verifies_texts():
    embedder = FakeEmbedder("model", 128)

    async def check_vectors():
        guard = await AsyncGuard.create(AsyncQdrantClient(":memory:"), "kb", embedder)
        await guard.check(embedder.embed(TEXTS).vectors, texts=TEXTS[::-1])

    with pytest.raises(InvalidVector, match="another text"):
        asyncio.run(check_vectors())
