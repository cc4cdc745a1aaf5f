"""Audits that use provenance tags. qdrant-client's local mode is left out, because it does not preserve every tag."""

import numpy as np
import pytest
from qdrant_client import models

import vecpact
from vecpact import Document, Guard, Index, Migration
from vecpact.contract.provenance import MEDIA_TEXT_ID, compute_text_ids, normalize_and_tag
from vecpact.index.filters import all_of, has_id
from vecpact.index.maintenance.stored_tags import TAG_SAMPLE_SIZE
from vecpact.index.points import Point

from helpers import stores
from helpers.fake_embedder import FakeEmbedder, make_sentence

POINT_COUNT = 100
DIMENSION = 160
OTHER_EMBEDDER = FakeEmbedder("b", DIMENSION)

tag_preserving_stores = stores.parametrize_stores("directory", "server", "rest")
server_stores = stores.parametrize_stores("server")


@pytest.fixture
def embedder():
    return FakeEmbedder("a", DIMENSION, max_tokens=2000)


@pytest.fixture
def index(make_location, embedder):
    with Index.create(make_location("kb"), embedder) as index:
        titles = ["", "title"]
        index.add(
            [Document(f"{number:03}", make_sentence(number), titles[number % 2]) for number in range(POINT_COUNT)]
        )
        embedder.calls = 0
        yield index


def replace_vectors(index, chunks, vectors):
    vector_name = index.states.state.active.name
    points = [Point(chunk.id, {}, {vector_name: vector}) for chunk, vector in zip(chunks, vectors, strict=True)]
    index.store.update_vectors(points, all_of(has_id(chunk.id for chunk in chunks)))


def remove_tag(vector):
    return (vector.view(np.uint32) & np.uint32(0xFFFFFFFE)).view(np.float32)


def build_mistagged_vectors(embedder, chunks):
    """Return another model's vectors with the tags that `embedder` would write, as a faulty runtime would."""
    texts = [chunk.payload["text"] for chunk in chunks]
    text_ids = compute_text_ids(texts, [chunk.payload["title"] for chunk in chunks])
    vectors = np.stack([OTHER_EMBEDDER.vector(text) for text in texts])
    return normalize_and_tag(vectors, embedder.contract, "document", text_ids)


def get_fault_kinds(result):
    return {fault.document: fault.kind for fault in result.faults}


def create_application_collection(make_location, embedder, texts):
    collection_name = make_location.collection("kb")
    guard = Guard.create(make_location.client, collection_name, embedder)
    points = [
        models.PointStruct(id=point_id, vector=vectors, payload={"text": texts[point_id]})
        for point_id, vectors in enumerate(guard.documents(texts))
    ]
    make_location.client.upsert(collection_name, points)
    return collection_name


@tag_preserving_stores
def test_only_a_sample_and_the_untagged_points_are_embedded(index, embedder):
    chunks = stores.read_chunks(index)[:5]
    replace_vectors(index, chunks, [remove_tag(chunk.vector) for chunk in chunks])

    result = vecpact.audit(index)
    assert result.left == 0
    assert embedder.calls == result.embedded == TAG_SAMPLE_SIZE + 5
    assert result.to_json()["tagged"] == POINT_COUNT - result.embedded

    embedder.calls = 0
    result = vecpact.audit(index, reembed=True)
    assert embedder.calls == result.embedded == POINT_COUNT
    assert result.tagged == 0


def test_tag_of_another_contract_is_foreign_without_a_model(index, embedder):
    chunk = stores.read_chunks(index)[0]
    other_dtype_embedder = FakeEmbedder("a", DIMENSION, max_tokens=2000, dtype="bfloat16")
    replace_vectors(index, [chunk], other_dtype_embedder.embed([chunk.payload["text"]]).vectors)

    assert get_fault_kinds(vecpact.audit(index, sample=0)) == {"000": "foreign"}
    assert embedder.calls == 0
    assert get_fault_kinds(vecpact.audit(index, reembed=True)) == {"000": "foreign"}


@tag_preserving_stores
def test_repair_stores_tagged_vectors(index):
    chunks = stores.read_chunks(index)
    replace_vectors(index, chunks[:2], [chunks[1].vector, OTHER_EMBEDDER.vector("cat")])

    assert get_fault_kinds(vecpact.audit(index, repair=True)) == {"000": "stale", "001": "foreign"}
    result = vecpact.audit(index)
    assert result.left == 0
    assert result.embedded == TAG_SAMPLE_SIZE


def test_wrong_vector_in_the_sample_makes_the_audit_embed_every_text(index, embedder):
    wrong_chunks = stores.read_chunks(index)[TAG_SAMPLE_SIZE - 1 :]  # every possible sample contains one
    replace_vectors(index, wrong_chunks, build_mistagged_vectors(embedder, wrong_chunks))

    result = vecpact.audit(index)
    assert result.counts["foreign"] == len(wrong_chunks)
    assert result.embedded == POINT_COUNT
    assert result.tagged == 0


def test_sampled_audit_passes_no_tag_after_finding_a_wrong_vector(index, embedder):
    assert vecpact.audit(index, sample=50).tagged > 0
    chunks = stores.read_chunks(index)
    replace_vectors(index, chunks, build_mistagged_vectors(embedder, chunks))

    result = vecpact.audit(index, sample=50, repair=True)
    assert result.tagged == 0
    assert 0 < result.left == result.unchecked == POINT_COUNT - result.repaired


def test_sampled_audit_embeds_a_bounded_number_of_mismatched_texts(index, embedder, monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0.999)  # no point is in the random sample
    chunks = stores.read_chunks(index)
    replace_vectors(index, chunks[:20], [chunk.vector for chunk in chunks[20:40]])

    result = vecpact.audit(index, sample=5)
    assert embedder.calls == result.counts["stale"] == 5
    assert result.tagged == POINT_COUNT - 20


def test_reembed_and_sample_exclude_each_other(index):
    with pytest.raises(vecpact.InputError, match="`reembed=True` embeds every text"):
        vecpact.audit(index, reembed=True, sample=5)


def test_index_without_a_model_is_verified_by_its_tags(tmp_path, embedder):
    with Index.create(tmp_path / "kb", embedder.contract) as index:
        vectors = embedder.embed(["red fox", "blue sea"]).vectors
        index.add_vectors(["a", "b"], vectors, contract=embedder.contract, texts=["red fox", "blue sea"])
        assert vecpact.audit(index).tagged == 2
        assert vecpact.audit(index).left == 0
        assert vecpact.audit(index, reembed=True).unchecked == 2

        replace_vectors(index, stores.read_chunks(index)[1:], vectors[:1])
        assert get_fault_kinds(vecpact.audit(index)) == {"b": "stale"}


def test_ingested_point_whose_text_was_removed_is_stale(index):
    chunk = stores.read_chunks(index)[0]
    vectors = {index.states.state.active.name: chunk.vector}
    index.store.upsert_points([Point(chunk.id, chunk.payload | {"text": ""}, vectors)])

    assert get_fault_kinds(vecpact.audit(index)) == {"000": "stale"}


@server_stores
def test_edited_text_in_an_applications_payload_is_stale(make_location, embedder):
    long_text = make_sentence(0, 1500)
    texts = [long_text, *map(make_sentence, range(1, POINT_COUNT))]
    collection_name = create_application_collection(make_location, embedder, texts)
    edited_texts = [f"{long_text} edit", "another text", texts[2].replace(" ", "\n")]  # the model ignores whitespace
    assert 0.999 < embedder.vector(edited_texts[0]) @ embedder.vector(long_text) < 0.9999
    for point_id, text in enumerate(edited_texts):
        make_location.client.set_payload(collection_name, {"text": text}, [point_id])

    with Index.open(make_location("kb"), embedder) as index:
        result = vecpact.audit(index, repair=True)
        assert get_fault_kinds(result) == {"0": "stale", "1": "stale"}
        assert result.embedded == TAG_SAMPLE_SIZE + 3
        assert vecpact.audit(index).left == 0


@server_stores
def test_tagged_vector_without_stored_content_counts_as_checked(make_location, embedder):
    collection_name = create_application_collection(make_location, embedder, ["red fox"])
    make_location.client.clear_payload(collection_name, [0])

    with Index.open(make_location("kb"), embedder) as index:
        vector_name = index.states.state.active.name
        untagged_vector = embedder.vector("pixels")
        media_ids = np.array([MEDIA_TEXT_ID], np.uint64)
        (image_vector,) = normalize_and_tag(untagged_vector[None], embedder.contract, "document", media_ids)
        points = [
            models.PointStruct(id=1, vector={vector_name: image_vector.tolist()}, payload={"text": "a caption"}),
            models.PointStruct(id=2, vector={vector_name: untagged_vector.tolist()}),
        ]
        make_location.client.upsert(collection_name, points)

        result = vecpact.audit(index, repair=True)
        assert (result.tagged, result.unchecked, result.fault_count) == (2, 1, 0)


@tag_preserving_stores
@pytest.mark.parametrize("dimension", [128, 24])
def test_derived_vectors_keep_their_tags_and_gain_none(index, dimension):
    chunk = stores.read_chunks(index)[0]
    replace_vectors(index, [chunk], [remove_tag(chunk.vector)])

    migration = Migration(index)
    assert migration.run(dim=dimension).derived == POINT_COUNT
    migration.cutover(force=True)
    migration.finish()

    result = vecpact.audit(index)
    assert result.left == 0
    assert result.embedded == TAG_SAMPLE_SIZE + 1


def test_float16_storage_has_no_tags_so_every_text_is_embedded(tmp_path, index, embedder):
    vecpact.copy(index, tmp_path / "copy", storage="float16")

    with Index.open(tmp_path / "copy", embedder) as copied_index:
        result = vecpact.audit(copied_index)
    assert result.left == 0
    assert result.embedded == POINT_COUNT


@tag_preserving_stores
def test_copy_keeps_tagged_vectors_bit_for_bit(make_location, index, embedder):
    vecpact.copy(index, make_location("copy"))

    with Index.open(make_location("copy"), embedder) as copied_index:
        copied_bytes = [chunk.vector.tobytes() for chunk in stores.read_chunks(copied_index)]
        assert copied_bytes == [chunk.vector.tobytes() for chunk in stores.read_chunks(index)]
        assert vecpact.audit(copied_index).tagged == POINT_COUNT - TAG_SAMPLE_SIZE
