"""Guard and AsyncGuard in an application that keeps its own Qdrant client."""

import asyncio
import difflib
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from langchain_qdrant import QdrantVectorStore
from qdrant_client import AsyncQdrantClient, models

import vecpact
from vecpact import AsyncGuard, Guard, Index, Migration
from vecpact.langchain import GuardedEmbeddings

from helpers import servers, stores, tiny_models
from helpers.fake_embedder import FakeEmbedder, make_sentence

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "app"
OLD_EMBEDDER = FakeEmbedder("a", dimension=32)
NEW_EMBEDDER = FakeEmbedder("b", dimension=16)

PROGRAM_WITHOUT_EXTRAS = """
import asyncio
import sys

for module_name in ("torch", "openvino", "onnxruntime", "transformers", "fastapi", "onnx"):
    sys.modules[module_name] = None  # makes its import fail

import qdrant_client
import vecpact


async def main():
    client = qdrant_client.AsyncQdrantClient(":memory:")
    guard = await vecpact.AsyncGuard.create(client, "kb", vecpact.load(sys.argv[1]))
    vector_name, query_vector = await guard.query("hi")
    point_vectors = await guard.documents(["hi"])
    print(len(query_vector), len(point_vectors[0][vector_name]))


asyncio.run(main())
"""


def upsert_texts(client, collection, guard, text_by_id):
    point_vectors = guard.documents(text_by_id.values())
    points = [
        models.PointStruct(id=point_id, vector=vectors, payload={"text": text})
        for (point_id, text), vectors in zip(text_by_id.items(), point_vectors, strict=True)
    ]
    client.upsert(collection, points)


def find_nearest_id(client, collection, guard, query):
    vector_name, vector = guard.query(query)
    return client.query_points(collection, vector, using=vector_name, limit=1).points[0].id


def read_payloads_and_keywords(client, collection):
    points, _ = client.scroll(collection, limit=99, with_vectors=True)
    return {point.id: (point.payload, point.vector["keywords"]) for point in points}


async def start_example(file_name, client, collection, bundle):
    application = runpy.run_path(EXAMPLE_DIRECTORY / file_name)["Notes"]()
    await application.start(client, collection, str(bundle))
    return application


def test_example_adds_the_guard_in_at_most_five_lines():
    lines_before = (EXAMPLE_DIRECTORY / "before.py").read_text().splitlines()
    lines_after = (EXAMPLE_DIRECTORY / "after.py").read_text().splitlines()
    opcodes = difflib.SequenceMatcher(None, lines_before, lines_after).get_opcodes()

    changed_line_count = 0
    for operation, old_start, old_end, new_start, new_end in opcodes:
        if operation != "equal":
            changed_line_count += max(old_end - old_start, new_end - new_start)

    assert 0 < changed_line_count <= 5


@stores.collection_stores
def test_example_keeps_its_payloads_filter_and_sparse_vectors_through_adoption_and_migration(
    make_location, bundle, other_bundle
):
    async_client = stores.create_client(make_location.kind, AsyncQdrantClient)
    if make_location.kind == "local":  # Share the data, as two clients of one server do.
        async_client._client.collections = make_location.client._client.collections
    collection = make_location.collection("notes")
    notes = {number: f"{tiny_models.make_text(5, number)} {number}" for number in range(20)}

    async def assert_tenants_find_their_notes(application):
        assert [point.id for point in await application.find("tenant-b", notes[3])] == [50]
        assert (await application.find("tenant-a", notes[3]))[0].id in notes

    async def run_scenario():
        unguarded_application = await start_example("before.py", async_client, collection, bundle)
        await unguarded_application.save("tenant-a", notes)
        vecpact.adopt(make_location("notes"), vecpact.load(bundle))

        with pytest.raises(vecpact.ContractMismatch):
            await start_example("after.py", async_client, collection, other_bundle)
        application = await start_example("after.py", async_client, collection, bundle)
        await application.save("tenant-b", {50: notes[3]})
        points_before_migration = read_payloads_and_keywords(make_location.client, collection)

        with Index.open(make_location("notes")) as index:
            Migration(index).run(vecpact.load(other_bundle))
            await assert_tenants_find_their_notes(application)
            Migration(index).cutover(force=True)
            await assert_tenants_find_their_notes(application)
            Migration(index).finish()
            await assert_tenants_find_their_notes(application)

            assert read_payloads_and_keywords(make_location.client, collection) == points_before_migration
            await application.save("tenant-b", {51: "moon"})
            assert vecpact.audit(index).left == 0
        await async_client.close()

    asyncio.run(run_scenario())


@stores.collection_stores
def test_guard_matches_the_reference_model_and_refuses_invalid_input(make_location, embedder, other, checkpoint):
    client = make_location.client
    collection = make_location.collection("kb")
    sparse_vectors = {"words": models.SparseVectorParams()}
    guard = Guard.create(client, collection, embedder, sparse_vectors_config=sparse_vectors, metadata={"a": 1})

    config = client.get_collection(collection).config
    assert list(config.params.sparse_vectors) == ["words"]
    assert config.metadata["a"] == 1

    (point_vectors,) = guard.documents(["red fox"])
    vector_name, query_vector = guard.query("red fox")
    document_vector = point_vectors[vector_name]
    expected_document_vector = tiny_models.compute_reference_vectors(checkpoint, ["red fox"], "passage: ")[0]
    expected_query_vector = tiny_models.compute_reference_vectors(checkpoint, ["red fox"], "query: ")[0]
    np.testing.assert_allclose(document_vector, expected_document_vector, atol=1e-5)
    np.testing.assert_allclose(query_vector, expected_query_vector, atol=1e-5)

    (checked_vectors,) = guard.check([np.float64(document_vector) * 1e39], contract=embedder.contract)
    np.testing.assert_allclose(checked_vectors[vector_name], document_vector, atol=1e-6)

    with pytest.raises(vecpact.InvalidVector, match="row 1"):
        guard.check([document_vector, [np.nan] * tiny_models.DIMENSION], contract=embedder.contract)
    with pytest.raises(vecpact.ContractMismatch, match="model_revision"):
        guard.check([document_vector], contract=other.contract)
    with pytest.raises(vecpact.ContractMismatch, match="model_revision"):
        Guard.attach(client, collection, other)
    with pytest.raises(vecpact.ContractMismatch, match="model_revision"):
        Guard.create(client, collection, other)
    with pytest.raises(vecpact.InputError, match=r"use vecpact\.Guard"):
        asyncio.run(AsyncGuard.attach(client, collection, embedder))


@stores.collection_stores
def test_guard_follows_a_migration_only_if_it_has_both_embedders(make_location):
    client = make_location.client
    collection = make_location.collection("kb")
    updated_guard = Guard.create(client, collection, [OLD_EMBEDDER, NEW_EMBEDDER])
    old_guard = Guard.attach(client, collection, OLD_EMBEDDER)
    upsert_texts(client, collection, old_guard, {number: make_sentence(number) for number in range(10)})

    with Index.open(make_location("kb"), OLD_EMBEDDER) as index:
        migration = Migration(index)
        migration.run(NEW_EMBEDDER)
        assert len(old_guard.documents(["hi"])[0]) == 1
        assert len(updated_guard.documents(["hi"])[0]) == 2

        migration.cutover(force=True)
        assert len(old_guard.query("hi")[1]) == 32
        assert len(updated_guard.query("hi")[1]) == 16
        upsert_texts(client, collection, updated_guard, {10: make_sentence(10)})
        assert find_nearest_id(client, collection, old_guard, make_sentence(10)) == 10
        assert find_nearest_id(client, collection, updated_guard, make_sentence(10)) == 10
        with pytest.raises(vecpact.ContractMismatch, match="both models"):
            old_guard.documents(["hi"])

        migration.finish()

    assert find_nearest_id(client, collection, updated_guard, make_sentence(3)) == 3
    with pytest.raises(vecpact.ContractMismatch):
        old_guard.query("hi")


@stores.collection_stores
def test_langchain_writes_and_searches_through_the_guard(make_location):
    client = make_location.client
    collection = make_location.collection("kb")
    guard = Guard.create(client, collection, [OLD_EMBEDDER, NEW_EMBEDDER], text_field="page_content")
    embeddings = GuardedEmbeddings(guard)
    vector_store = QdrantVectorStore(client, collection, embeddings, vector_name=embeddings.vector_name)
    vector_store.add_texts([make_sentence(number) for number in range(5)])

    with Index.open(make_location("kb"), OLD_EMBEDDER) as index:
        Migration(index).run(NEW_EMBEDDER)
        Migration(index).cutover(force=True)

    assert vector_store.similarity_search("w3x0 w3x1 w3x2", k=1)[0].page_content == make_sentence(3)
    with pytest.raises(vecpact.ContractMismatch, match="has switched"):
        vector_store.add_texts(["hi"])


def test_guard_with_a_remote_embedder_needs_no_inference_runtime(embedder):
    with servers.run_vecpact_server({"tiny": embedder}) as server:
        command = [sys.executable, "-c", PROGRAM_WITHOUT_EXTRAS, server.url]
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.split() == [str(tiny_models.DIMENSION)] * 2, process.stderr


@stores.parametrize_stores("server")
def test_adopt_command_reports_how_many_points_were_verified(make_location, cli, embedder, bundle, other_bundle):
    client = make_location.client
    collection = make_location.collection("kb")
    location = make_location("kb")
    texts = [tiny_models.make_text(4, number) for number in range(10)]
    client.create_collection(collection, models.VectorParams(size=tiny_models.DIMENSION, distance="Cosine"))
    client.upload_collection(collection, embedder.embed(texts).vectors, [{"text": text} for text in texts], wait=True)

    cli("adopt", location, "--model", other_bundle, status=3)
    assert "Only a sample" in cli("adopt", location, "--model", bundle, "--sample", 5, "--dry-run").stdout
    assert "10 of 10 points were compared" in cli("adopt", location, "--model", bundle).stdout
    cli("audit", location)
