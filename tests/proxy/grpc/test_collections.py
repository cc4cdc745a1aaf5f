import numpy as np
import pytest
from grpc import StatusCode
from qdrant_client import grpc as pb
from qdrant_client import models

from vecpact import Collection, Document, Index, Migration, adopt
from vecpact.proxy.grpc.upstream import GrpcUpstream

from helpers.fake_embedder import make_sentence
from helpers.grpc_proxy import (
    build_point,
    build_vector,
    expect_refusal,
    expect_status,
    list_grpc_requests,
    run_grpc_proxy,
    server_only,
)
from helpers.qdrant_upstream import needs_binary, run_qdrant_binary


@pytest.mark.parametrize("vector_name", ["", "dense"])
def test_create_pins_the_contract_and_get_shows_what_was_requested(client, qdrant, collection_name, model, vector_name):
    params = models.VectorParams(size=32, distance="Dot", datatype="float16", hnsw_config=models.HnswConfigDiff(m=8))
    vectors_config = {vector_name: params} if vector_name else params
    client.create_collection(collection_name, vectors_config, metadata={"owner": "search"})

    config = client.get_collection(collection_name).config
    assert config.params.vectors == vectors_config
    assert config.metadata == {"owner": "search"}

    with Index.open(Collection(qdrant, collection_name), model) as index:
        active_vector = index.states.refresh().active
    assert active_vector.contract == model.contract
    stored_config = qdrant.get_collection(collection_name).config.params.vectors
    assert stored_config == {active_vector.name: params.model_copy(update={"distance": models.Distance.COSINE})}


def test_create_without_a_contract_is_refused(proxy, upstream, collection_name):
    cases = [
        ({"size": 31, "distance": pb.Cosine}, "fits a served model"),
        ({"size": 32, "distance": pb.Euclid}, "fits a served model"),
        ({"size": 32, "distance": pb.Cosine, "datatype": pb.Uint8}, "fits a served model"),
        ({"size": 32, "distance": pb.Cosine, "multivector_config": {}}, "fits a served model"),
        ({"size": 32, "distance": 99}, "unknown distance"),
    ]
    for params, message in cases:
        request = pb.CreateCollection(collection_name=collection_name, vectors_config={"params": params})
        with expect_refusal(upstream, message):
            proxy.collections.Create(request)


def test_changes_to_vecpacts_metadata_and_vectors_are_refused(proxy, upstream, collection, upstream_name):
    metadata = {"vecpact": pb.Value(string_value="{}")}
    with expect_refusal(upstream, "belongs to vecpact", StatusCode.PERMISSION_DENIED):
        proxy.collections.Update(pb.UpdateCollection(collection_name=collection, metadata=metadata))
    with expect_refusal(upstream, "belongs to vecpact", StatusCode.PERMISSION_DENIED):
        proxy.collections.Create(pb.CreateCollection(collection_name=f"{collection}-new", metadata=metadata))

    for name, message in (("", "under a contract"), (upstream_name, "reserved")):
        with expect_refusal(upstream, message, StatusCode.PERMISSION_DENIED):
            proxy.points.DeleteVectorName(pb.DeleteVectorNameRequest(collection_name=collection, vector_name=name))
        with expect_refusal(upstream, message, StatusCode.PERMISSION_DENIED):
            proxy.points.CreateVectorName(pb.CreateVectorNameRequest(collection_name=collection, vector_name=name))


@server_only
def test_other_named_vectors_can_be_created_and_deleted(proxy, client, collection):
    names = {"collection_name": collection, "vector_name": "image", "wait": True}
    proxy.points.CreateVectorName(pb.CreateVectorNameRequest(dense_config={"size": 4, "distance": pb.Dot}, **names))
    assert client.get_collection(collection).config.params.vectors.keys() == {"", "image"}
    proxy.points.DeleteVectorName(pb.DeleteVectorNameRequest(**names))
    assert client.get_collection(collection).config.params.vectors.size == 32


def test_update_applies_the_settings_of_the_clients_vector(proxy, upstream, collection, upstream_name):
    diff = pb.VectorParamsDiff(hnsw_config={"m": 24})
    proxy.collections.Update(pb.UpdateCollection(collection_name=collection, vectors_config={"params": diff}))
    forwarded = pb.UpdateCollection.FromString(list_grpc_requests(upstream)[-1].body)
    assert dict(forwarded.vectors_config.params_map.map) == {upstream_name: diff}


def test_read_is_repeated_if_the_cached_state_is_outdated(
    client, qdrant, proxy, collection_name, next_model, monkeypatch
):
    monkeypatch.setattr("vecpact.index.state.REFRESH_SECONDS", 3600)
    client.create_collection(collection_name, models.VectorParams(size=32, distance="Cosine"))
    document = models.Document(text="word", model="any")
    assert client.query_points(collection_name, document).points == []

    qdrant.delete_collection(collection_name)
    with Index.create(Collection(qdrant, collection_name), next_model) as index:
        index.add([Document("only", "word")])
    assert client.query_points(collection_name, document).points[0].score == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("change", ["dimension", "model"])
def test_client_sees_no_change_during_a_migration(client, qdrant, collection, model, next_model, change):
    point_ids = iter(range(10, 20))

    def write_and_search(embedder):
        number = next(point_ids)
        text = make_sentence(number)
        vector = embedder.embed([text], role="document").vectors[0].tolist()
        client.upsert(collection, [models.PointStruct(id=number, vector=vector, payload={"text": text})])

        hit = client.query_points(collection, vector, limit=1, with_vectors=True).points[0]
        assert hit.id == number
        assert isinstance(hit.vector, list)
        params = client.get_collection(collection).config.params.vectors
        assert params.model_dump(exclude={"datatype"}, exclude_none=True) == {"size": 32, "distance": "Dot"}
        return qdrant.retrieve(collection, [number], with_vectors=True)[0].vector

    with Index.open(Collection(qdrant, collection), [model, next_model]) as index:
        migration = Migration(index)
        if change == "model":
            migration.run(next_model)
        else:
            migration.run(dim=16)
        assert len(write_and_search(model)) == 2
        migration.cutover(force=True)
        assert len(write_and_search(model)) == 2
        migration.finish()

    (stored_vector,) = write_and_search(next_model if change == "model" else model).values()
    assert len(stored_vector) == (32 if change == "model" else 16)
    assert np.linalg.norm(stored_vector) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("vector_name", ["", "dense"])
def test_adopted_collection_keeps_its_vector_name(client, qdrant, upstream, collection_name, model, texts, vector_name):
    params = models.VectorParams(size=32, distance="Cosine")
    qdrant.create_collection(collection_name, {vector_name: params} if vector_name else params)
    points = []
    for number, text in enumerate(texts):
        vector = model.vector(text).tolist()
        points.append(
            models.PointStruct(
                id=number, vector={vector_name: vector} if vector_name else vector, payload={"text": text}
            )
        )
    qdrant.upsert(collection_name, points[:3])
    adopt(Collection(qdrant, collection_name), model)

    client.upsert(collection_name, points[3:])
    document = models.Document(text=texts[3], model="any")
    hit = client.query_points(collection_name, document, using=vector_name or None, with_vectors=True).points[0]
    assert hit.id == 3
    np.testing.assert_allclose(
        hit.vector[vector_name] if vector_name else hit.vector, model.vector(texts[3]), atol=1e-5
    )

    points[0].payload = points[1].payload
    with expect_refusal(upstream, "text"):
        client.upsert(collection_name, points[:1])


@needs_binary
def test_caller_without_write_access_costs_no_model_time(tmp_path, model):
    point = build_point(1, "word", pb.Vector(document={"text": "word", "model": "any"}))
    upsert = pb.UpsertPoints(collection_name="docs", wait=True, points=[point])
    tagged_point = build_point(2, "word", build_vector(model.embed(["word"], role="document").vectors[0]))
    tagged_upsert = pb.UpsertPoints(collection_name="docs", points=[tagged_point])
    query = pb.QueryPoints(collection_name="docs", query={"nearest": {"document": point.vectors.vector.document}})
    create = pb.CreateCollection(collection_name="docs", vectors_config={"params": {"size": 32, "distance": pb.Cosine}})

    with (
        run_qdrant_binary(tmp_path, api_key="write", read_only_api_key="read") as address,
        run_grpc_proxy(address.url, GrpcUpstream(f"127.0.0.1:{address.grpc_port}"), [model]) as proxy,
    ):
        proxy.collections.Create(create, metadata=[("api-key", "write")])
        proxy.points.Upsert(upsert, metadata=[("authorization", "Bearer write")])
        assert len(proxy.points.Query(query, metadata=[("api-key", "read")]).result) == 1

        model.calls = 0
        for metadata in ([], [("api-key", "wrong")]):
            with expect_status(StatusCode.UNAUTHENTICATED):
                proxy.points.Upsert(upsert, metadata=metadata)
            with expect_status(StatusCode.UNAUTHENTICATED):
                proxy.points.Query(query, metadata=metadata)
        for request in (upsert, tagged_upsert):
            with expect_status(StatusCode.PERMISSION_DENIED):
                proxy.points.Upsert(request, metadata=[("api-key", "read")])
        assert model.calls == 0
