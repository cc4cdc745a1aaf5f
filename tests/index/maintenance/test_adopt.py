import numpy as np
import pytest
from langchain_core.embeddings import Embeddings
from langchain_qdrant import QdrantVectorStore
from qdrant_client import models

import vecpact
from vecpact import Document, Guard, Index, Migration
from vecpact.index.client_vector import ClientVector

from helpers import stores
from helpers.fake_embedder import FakeEmbedder, make_sentence

pytestmark = stores.collection_stores

EMBEDDER = FakeEmbedder("a")
OTHER_EMBEDDER = FakeEmbedder("b")
TEXT_FIELD = "doc.body"
APPLICATION_METADATA = {"owner": "application"}
VECTOR_PARAMETERS = models.VectorParams(size=32, distance="Cosine")


class ZeroEmbedder:
    def vector(self, text):
        return np.zeros(32)


class LangChainEmbeddings(Embeddings):
    def embed_documents(self, texts):
        return [EMBEDDER.vector(text).tolist() for text in texts]

    def embed_query(self, text):
        return EMBEDDER.vector(text).tolist()


@pytest.fixture
def client(make_location):
    return make_location.client


@pytest.fixture
def collection_name(make_location):
    return make_location.collection("kb")


@pytest.fixture
def location(make_location):
    return make_location("kb")


def create_collection(client, collection_name, point_count=30, faulty_ids=(), faulty_embedder=OTHER_EMBEDDER):
    """Create an application's collection whose vectors are from EMBEDDER, except those of `faulty_ids`."""
    client.create_collection(collection_name, VECTOR_PARAMETERS, metadata=dict(APPLICATION_METADATA))
    points = []
    for point_id in range(point_count):
        text = make_sentence(point_id)
        embedder = faulty_embedder if point_id in faulty_ids else EMBEDDER
        payload = {"doc": {"body": text}, "n": point_id}
        points.append(models.PointStruct(id=point_id, vector=embedder.vector(text), payload=payload))
    client.upsert(collection_name, points)


def read_points(client, collection_name):
    points, _ = client.scroll(collection_name, limit=9999, with_vectors=True)
    return points


def read_metadata(client, collection_name):
    return client.get_collection(collection_name).config.metadata


def test_unnamed_vector_is_adopted_unchanged_and_can_migrate(make_location, client, collection_name, location):
    create_collection(client, collection_name)
    initial_points = read_points(client, collection_name)
    with pytest.raises(vecpact.InputError, match="vecpact adopt"):
        Index.open(location)

    assert vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD, dry_run=True).sampled == 30
    assert read_metadata(client, collection_name) == APPLICATION_METADATA

    assert vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD).vector == ""
    assert read_points(client, collection_name) == initial_points
    assert read_metadata(client, collection_name)["owner"] == "application"

    vector_name, query_vector = Guard.attach(client, collection_name, EMBEDDER).query(make_sentence(4))
    assert client.query_points(collection_name, query_vector, using=vector_name).points[0].id == 4

    with Index.open(location, EMBEDDER) as index:
        with pytest.raises(vecpact.InputError, match="Guard"):
            index.add([Document("4", "hi")])
        assert index.delete(["5", "x"]) == 1
        assert index.count() == 29

        migration = Migration(index)
        assert migration.run(OTHER_EMBEDDER).embedded == 29
        # An existing reader, which passes no vector name, still works.
        assert client.query_points(collection_name, query_vector).points[0].id == 4

        migration.cutover(force=True)
        if make_location.kind == "rest":
            with pytest.raises(vecpact.VecpactError, match="only over gRPC"):
                migration.finish()
        else:
            migration.finish()

        (hit,) = index.search(make_sentence(4), where={"n": 7})
        expected_score = OTHER_EMBEDDER.vector(make_sentence(4)) @ OTHER_EMBEDDER.vector(make_sentence(7))
        assert hit.id == "7"
        assert hit.text == make_sentence(7)
        assert hit.score == pytest.approx(expected_score, abs=1e-5)

    with pytest.raises(vecpact.InputError, match="already has a contract"):
        vecpact.adopt(location, OTHER_EMBEDDER)


@pytest.mark.parametrize("foreign_ids", [range(1000), range(900, 1000)], ids=["all", "the last tenth"])
def test_vectors_of_another_model_with_the_same_dimension_are_refused(client, collection_name, location, foreign_ids):
    create_collection(client, collection_name, 1000, foreign_ids)

    with pytest.raises(vecpact.ContractMismatch, match="of 256 sampled points were not embedded by a"):
        vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD)
    assert read_metadata(client, collection_name) == APPLICATION_METADATA


@pytest.mark.parametrize(("parameter", "value"), [("distance", "Euclid"), ("datatype", "uint8"), ("size", 16)])
def test_distance_datatype_and_size_are_checked(client, collection_name, location, parameter, value):
    parameters = {"size": 32, "distance": "Cosine", parameter: value}
    client.create_collection(collection_name, models.VectorParams(**parameters))

    with pytest.raises(vecpact.ContractMismatch, match=str(value)):
        vecpact.adopt(location, EMBEDDER, text_field="text")


def create_dot_collection(client, collection_name, norms):
    client.create_collection(collection_name, {"dense": models.VectorParams(size=32, distance="Dot")})
    points = []
    for point_id, norm in enumerate(norms):
        text = make_sentence(point_id)
        vectors = {"dense": (norm * EMBEDDER.vector(text)).tolist()}
        points.append(models.PointStruct(id=point_id, vector=vectors, payload={"text": text}))
    client.upsert(collection_name, points)


def test_dot_collection_of_unit_vectors_is_guarded_audited_and_migrated(client, collection_name, location):
    create_dot_collection(client, collection_name, [1] * 10)
    vecpact.adopt(location, EMBEDDER)

    vector_name, query_vector = Guard.attach(client, collection_name, EMBEDDER).query(make_sentence(4))
    assert client.query_points(collection_name, query_vector, using=vector_name).points[0].id == 4

    long_vector = 3 * EMBEDDER.vector(make_sentence(2))
    client.update_vectors(collection_name, [models.PointVectors(id=2, vector={"dense": long_vector.tolist()})])
    with Index.open(location, EMBEDDER) as index:
        assert [(fault.document, fault.kind) for fault in vecpact.audit(index, repair=True).faults] == [
            ("2", "foreign")
        ]
        assert vecpact.audit(index).left == 0

        migration = Migration(index)
        assert migration.run(dim=16).derived == 10
        migration.cutover(force=True)
        migration.finish()
        assert index.search(make_sentence(4))[0].score == pytest.approx(1, abs=1e-5)
        assert index.states.state.client_vector == ClientVector("dense", 32, "Dot")


@pytest.mark.parametrize("repair", [False, True])
def test_dot_collection_of_unnormalized_vectors_is_refused(client, collection_name, location, repair):
    create_dot_collection(client, collection_name, [2.5] * 10)
    initial_points = read_points(client, collection_name)

    with pytest.raises(vecpact.ContractMismatch, match=r"10 of 10 .* \(one has length 2.5\).* Normalize the stored"):
        vecpact.adopt(location, EMBEDDER, repair=repair)
    assert read_points(client, collection_name) == initial_points
    assert not read_metadata(client, collection_name)


def test_dot_collection_with_one_unnormalized_vector_needs_repair(client, collection_name, location):
    create_dot_collection(client, collection_name, [1] * 9 + [2.5])

    with pytest.raises(vecpact.ContractMismatch, match=r"1 foreign.* not normalized.*repair=True"):
        vecpact.adopt(location, EMBEDDER)
    assert vecpact.adopt(location, EMBEDDER, repair=True).faulty == 1


def test_text_of_several_fields_is_adopted_with_the_suggested_template(client, collection_name, location):
    """The payloads and the texts are those of Haystack with `meta_fields_to_embed=["title"]`."""
    client.create_collection(collection_name, VECTOR_PARAMETERS)
    points = []
    for point_id in range(9):
        content = make_sentence(point_id)
        meta = {"title": f"title{point_id}"} if point_id else {}
        vector = EMBEDDER.vector("\n".join([*meta.values(), content]))
        points.append(models.PointStruct(id=point_id, vector=vector, payload={"content": content, "meta": meta}))
    client.upsert(collection_name, points)

    with pytest.raises(vecpact.ContractMismatch, match="meta_fields_to_embed") as error:
        vecpact.adopt(location, EMBEDDER)
    template = str(error.value).partition("a template such as '")[2].partition("'")[0]

    assert vecpact.adopt(location, EMBEDDER, text_field=template).sampled == 9
    with Index.open(location, EMBEDDER) as index:
        assert index.search(make_sentence(4))[0].text == f"title4\n{make_sentence(4)}"


def test_tagged_vectors_are_adopted_only_under_their_own_contract(client, collection_name, location):
    client.create_collection(collection_name, VECTOR_PARAMETERS)
    texts = [make_sentence(number) for number in range(300)]
    payloads = [{"text": text} for text in texts]
    vectors = EMBEDDER.embed(texts).vectors.tolist()
    client.upsert(collection_name, models.Batch(ids=list(range(300)), vectors=vectors, payloads=payloads))

    with pytest.raises(vecpact.ContractMismatch, match="Check the model"):
        vecpact.adopt(location, OTHER_EMBEDDER)
    with pytest.raises(vecpact.ContractMismatch, match="another runtime or dtype"):
        vecpact.adopt(location, FakeEmbedder("a", dtype="bfloat16"))
    assert vecpact.adopt(location, EMBEDDER).tagged > 0


def test_langchain_collection_is_adopted(client, collection_name, location):
    client.create_collection(collection_name, VECTOR_PARAMETERS)
    vector_store = QdrantVectorStore(client, collection_name, LangChainEmbeddings())
    vector_store.add_texts([make_sentence(number) for number in range(9)], [{"n": number} for number in range(9)])

    assert vecpact.adopt(location, EMBEDDER).text_field == "page_content"

    assert vector_store.similarity_search(make_sentence(2), k=1)[0].metadata["n"] == 2
    with Index.open(location, EMBEDDER) as index:
        assert [hit.text for hit in index.search("hi", where={"metadata.n": 2})] == [make_sentence(2)]


def test_llamaindex_collection_is_adopted_with_its_metadata_in_the_embedded_text(client, collection_name, location):
    from llama_index.core.schema import MetadataMode, TextNode
    from llama_index.vector_stores.qdrant import QdrantVectorStore

    nodes = []
    for number in range(9):
        metadata = {"file": f"f{number}", "size": number, "secret": "no"} if number else {}
        node = TextNode(text=make_sentence(number), metadata=metadata, excluded_embed_metadata_keys=["secret"])
        node.embedding = EMBEDDER.vector(node.get_content(MetadataMode.EMBED)).tolist()
        nodes.append(node)
    QdrantVectorStore(collection_name, client).add(nodes)

    result = vecpact.adopt(location, EMBEDDER)
    assert result.sampled == 9
    assert result.worst == pytest.approx(1)

    with Index.open(location, EMBEDDER) as index:
        Migration(index).run(OTHER_EMBEDDER)
        new_vector_name = index.states.state.inactive.name
    (point,) = client.retrieve(collection_name, [nodes[3].id_], with_vectors=True)
    expected = OTHER_EMBEDDER.vector(nodes[3].get_content(MetadataMode.EMBED))
    np.testing.assert_allclose(point.vector[new_vector_name], expected, atol=1e-6)


def test_texts_that_are_swapped_during_a_backfill_get_no_stale_vector(client, collection_name, location, monkeypatch):
    create_collection(client, collection_name, point_count=2)
    vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD)
    swapped_points = [
        models.PointStruct(id=point_id, vector={"": EMBEDDER.vector(text)}, payload={"doc": {"body": text}})
        for point_id, text in enumerate([make_sentence(1), make_sentence(0)])
    ]

    with Index.open(location, EMBEDDER) as index:
        update_vectors = index.store.update_vectors

        def swap_texts_then_update(points, condition):
            monkeypatch.setattr(index.store, "update_vectors", update_vectors)
            client.upsert(collection_name, swapped_points)
            update_vectors(points, condition)

        monkeypatch.setattr(index.store, "update_vectors", swap_texts_then_update)

        assert Migration(index).run(OTHER_EMBEDDER).left == 0
        assert vecpact.audit(index).left == 0


@pytest.mark.parametrize(
    ("point_count", "faulty_ids", "faulty_embedder"),
    [(250, range(5), OTHER_EMBEDDER), (1500, [777], OTHER_EMBEDDER), (250, range(225), ZeroEmbedder())],
    ids=["2% foreign", "one foreign beyond the sample", "90% zero"],
)
def test_collection_with_faulty_vectors_is_adopted_only_with_repair(
    client, collection_name, location, point_count, faulty_ids, faulty_embedder
):
    create_collection(client, collection_name, point_count, faulty_ids, faulty_embedder)
    initial_points = read_points(client, collection_name)

    with pytest.raises(vecpact.ContractMismatch, match="repair=True"):
        vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD)
    dry_run_result = vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD, repair=True, dry_run=True)
    assert dry_run_result.faulty == len(faulty_ids)
    assert read_points(client, collection_name) == initial_points
    assert read_metadata(client, collection_name) == APPLICATION_METADATA

    assert vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD, repair=True).faulty == len(faulty_ids)
    for point, initial_point in zip(read_points(client, collection_name), initial_points, strict=True):
        np.testing.assert_allclose(point.vector, EMBEDDER.vector(make_sentence(point.id)), atol=1e-6)
        assert point.payload == initial_point.payload


def test_repair_never_overwrites_the_collection_of_another_model(client, collection_name, location):
    create_collection(client, collection_name, 30, faulty_ids=range(30))
    initial_points = read_points(client, collection_name)

    with pytest.raises(vecpact.ContractMismatch, match="Check the model"):
        vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD, repair=True)
    assert read_points(client, collection_name) == initial_points


def test_vectors_without_text_are_adopted_only_on_a_sample(client, collection_name, location):
    create_collection(client, collection_name)
    client.upsert(collection_name, [models.PointStruct(id=99, vector=OTHER_EMBEDDER.vector("cat"), payload={})])

    with pytest.raises(vecpact.ContractMismatch, match="1 vectors have no text"):
        vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD)
    assert vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD, sample=10).points == 31


def test_collection_with_custom_shard_keys_is_refused(make_location, client, collection_name, location):
    if make_location.kind == "local":
        pytest.skip("qdrant-client's local mode has no shards")
    client.create_collection(collection_name, VECTOR_PARAMETERS, sharding_method=models.ShardingMethod.CUSTOM)

    with pytest.raises(vecpact.InputError, match="custom shard keys"):
        vecpact.adopt(location, EMBEDDER, text_field="text")


def test_audit_with_the_wrong_text_field_fails_until_it_is_corrected(client, collection_name, location):
    vector_name = Guard.create(client, collection_name, EMBEDDER).states.state.active.name
    points = []
    for point_id in range(50):
        text = make_sentence(point_id)
        vectors = {vector_name: OTHER_EMBEDDER.vector(text)}
        points.append(models.PointStruct(id=point_id, vector=vectors, payload={"body": text, "tag": "x"}))
    client.upsert(collection_name, points)

    with Index.open(location, EMBEDDER) as index:
        result = vecpact.audit(index)
        assert result.left == 50
        assert result.unchecked == 50
        assert vecpact.audit(index, sample=5).left == 50

        with pytest.raises(vecpact.InputError, match="has text in 'bdoy'"):
            vecpact.audit(index, text_field="bdoy")
        assert vecpact.audit(index, text_field="body").counts["foreign"] == 50
        assert vecpact.audit(index, repair=True).repaired == 50

        with pytest.raises(vecpact.Refused, match="was not changed"):
            vecpact.audit(index, text_field="tag", repair=True)
        assert vecpact.audit(index).left == 0
        assert index.states.state.text_field == "body"


def test_filters_migration_and_delete_add_no_payload_index(client, collection_name, location):
    create_collection(client, collection_name, point_count=300)
    vecpact.adopt(location, EMBEDDER, text_field=TEXT_FIELD)

    with Index.open(location, EMBEDDER) as index:
        assert {hit.id for hit in index.search(make_sentence(4), where={"n": [7, 250]})} == {"7", "250"}
        assert Migration(index).plan(OTHER_EMBEDDER).points == 300
        assert Migration(index).run(OTHER_EMBEDDER).embedded == 300
        assert index.delete(["7"]) == 1

    assert not client.get_collection(collection_name).payload_schema
