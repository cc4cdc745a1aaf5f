import numpy as np
import pytest
from grpc import RpcError, StatusCode
from qdrant_client import grpc as pb
from qdrant_client import models

from helpers.fake_embedder import make_sentence
from helpers.grpc_proxy import (
    build_has_vector_filter,
    build_point,
    build_vector,
    expect_refusal,
    expect_status,
    fake_only,
    list_grpc_requests,
    select_ids,
    server_only,
)

Operation = pb.PointsUpdateOperation
NEW_TEXT = {"text": pb.Value(string_value="another text")}
NEW_TAG = {"tag": pb.Value(string_value="red")}


def read_stored_point(qdrant, collection, number):
    return qdrant.retrieve(collection, [number], with_vectors=True)[0]


def test_tagged_vector_is_forwarded_bit_for_bit_without_the_model(
    proxy, upstream, collection, upstream_name, model, texts, vectors
):
    point = build_point(9, texts[0], pb.Vector(data=vectors[0]))
    point.payload["nested"].struct_value.fields["big"].integer_value = 2**62
    request = pb.UpsertPoints(collection_name=collection, wait=True, points=[point], ordering={"type": pb.Strong})
    model.calls = 0
    proxy.points.Upsert(request)

    request.points[0].vectors.vectors.vectors[upstream_name].CopyFrom(build_vector(vectors[0]))
    assert pb.UpsertPoints.FromString(list_grpc_requests(upstream)[-1].body) == request
    assert model.calls == 0


def test_document_and_untagged_vector_are_embedded(client, qdrant, collection, upstream_name, model):
    texts = [make_sentence(10), make_sentence(11)]
    point_id = "5c56c793-69f3-4fbf-87e6-c4bf54c28c26"
    points = [
        models.PointStruct(id=10, vector=models.Document(text=texts[0], model="any"), payload={"text": texts[0]}),
        models.PointStruct(id=point_id, vector=(3 * model.vector(texts[1])).tolist(), payload={"text": texts[1]}),
    ]
    client.upsert(collection, points)
    for point, text in zip(points, texts, strict=True):
        stored_vector = read_stored_point(qdrant, collection, point.id).vector[upstream_name]
        np.testing.assert_allclose(stored_vector, model.vector(text), atol=1e-5)


def test_bad_vector_is_refused_in_each_method_and_encoding(proxy, upstream, collection, next_model, texts, vectors):
    bad_vectors = [
        ([np.nan, *vectors[1][1:]], "NaN"),
        ([*vectors[1][:-1], np.inf], "infinit"),
        ([-np.inf] * 32, "infinit"),
        ([0] * 32, "zero"),
        (vectors[1][:31], "31"),
        ([], "32"),
        (next_model.embed([texts[1]], role="document").vectors[0], "contract"),
        (vectors[2], "text"),
    ]
    good_point = build_point(0, texts[0], build_vector(vectors[0]))
    for values, message in bad_vectors:
        for vector in (build_vector(values), pb.Vector(data=values)):
            points = [good_point, build_point(1, texts[1], vector)]
            updates = [pb.PointVectors(id=point.id, vectors=point.vectors) for point in points]
            with expect_refusal(upstream, message):
                proxy.points.Upsert(pb.UpsertPoints(collection_name=collection, points=points))
            with expect_refusal(upstream, message):
                proxy.points.UpdateVectors(pb.UpdatePointVectors(collection_name=collection, points=updates))
            for operation in (Operation(upsert={"points": points}), Operation(update_vectors={"points": updates})):
                operations = [Operation(delete_points={"points": select_ids(3)}), operation]
                with expect_refusal(upstream, message):
                    proxy.points.UpdateBatch(pb.UpdateBatchPoints(collection_name=collection, operations=operations))


def test_other_kinds_and_names_are_refused_for_the_guarded_vector(proxy, upstream, collection, texts, vectors):
    cases = [
        (pb.Vectors(vector={"data": vectors[0], "vectors_count": 1}), "multivector"),
        (pb.Vectors(vector={"multi_dense": {"vectors": [{"data": vectors[0]}]}}), "multivector"),
        (pb.Vectors(vector={"data": vectors[0], "indices": {"data": range(32)}}), "sparse"),
        (pb.Vectors(vector={"image": {"model": "clip"}}), "image"),
        (pb.Vectors(vectors={"vectors": {"missing": build_vector(vectors[0])}}), "no vector named"),
    ]
    for point_vectors, message in cases:
        point = pb.PointStruct(id={"num": 0}, vectors=point_vectors, payload={"text": {"string_value": texts[0]}})
        with expect_refusal(upstream, message):
            proxy.points.Upsert(pb.UpsertPoints(collection_name=collection, points=[point]))


def test_unknown_field_is_refused(proxy, upstream, collection, texts, vectors):
    point = build_point(0, texts[0], build_vector(vectors[0]))
    point.MergeFromString(b"\xfa\x07\x04\x00\x00\xc0\x7f")  # field 127, with a packed NaN
    with expect_refusal(upstream, "Upgrade qdrant-client"):
        proxy.points.Upsert(pb.UpsertPoints(collection_name=collection, points=[point]))


def test_vector_without_tag_or_text_needs_the_fingerprint_in_the_metadata(proxy, upstream, collection, model):
    point = pb.PointStruct(id={"num": 9}, vectors={"vector": build_vector(model.vector("no text"))})
    request = pb.UpsertPoints(collection_name=collection, wait=True, points=[point])
    with expect_refusal(upstream, "x-vecpact-fingerprint"):
        proxy.points.Upsert(request)
    response = proxy.points.Upsert(request, metadata=[("x-vecpact-fingerprint", model.contract.fingerprint)])
    assert response.result.status == pb.Completed


def test_credentials_are_sent_with_each_request_to_qdrant(proxy, upstream, collection, texts, model):
    upstream.requests.clear()
    point = build_point(0, texts[0], build_vector(model.vector(texts[0])))
    proxy.points.Upsert(pb.UpsertPoints(collection_name=collection, points=[point]), metadata=[("api-key", "secret")])
    assert {request.method for request in upstream.requests} == {"GET", "POST", "GRPC"}
    assert {request.headers.get("api-key") for request in upstream.requests} == {"secret"}


@pytest.mark.parametrize(
    ("method", "request_class", "kind", "fields"),
    [
        ("SetPayload", pb.SetPayloadPoints, "set_payload", {"payload": NEW_TEXT}),
        ("SetPayload", pb.SetPayloadPoints, "set_payload", {"payload": NEW_TAG, "key": "text"}),
        ("OverwritePayload", pb.SetPayloadPoints, "overwrite_payload", {"payload": NEW_TAG}),
        ("OverwritePayload", pb.SetPayloadPoints, "overwrite_payload", {"payload": NEW_TAG, "key": "other"}),
        ("DeletePayload", pb.DeletePayloadPoints, "delete_payload", {"keys": ["text"]}),
        ("ClearPayload", pb.ClearPayloadPoints, "clear_payload", {}),
    ],
)
@fake_only
def test_change_to_the_text_is_refused(proxy, upstream, collection, method, request_class, kind, fields):
    selector_field = "points" if kind == "clear_payload" else "points_selector"
    for selector in (select_ids(1), pb.PointsSelector(filter=pb.Filter())):
        arguments = {selector_field: selector, **fields}
        with expect_refusal(upstream, "Upsert the point"):
            getattr(proxy.points, method)(request_class(collection_name=collection, **arguments))
        with expect_refusal(upstream, "Upsert the point"):
            proxy.points.UpdateBatch(pb.UpdateBatchPoints(collection_name=collection, operations=[{kind: arguments}]))


def test_other_batch_operations_are_refused(proxy, upstream, collection):
    deletion = {"points_selector": select_ids(1), "vectors": {"names": [""]}}
    cases = [
        (Operation(clear_payload_deprecated=select_ids(1)), "Upsert the point", StatusCode.INVALID_ARGUMENT),
        (Operation(delete_vectors=deletion), "Delete the point", StatusCode.PERMISSION_DENIED),
        (Operation(), "is empty", StatusCode.INVALID_ARGUMENT),
    ]
    for operation, message, code in cases:
        with expect_refusal(upstream, message, code):
            proxy.points.UpdateBatch(pb.UpdateBatchPoints(collection_name=collection, operations=[operation]))
    with expect_refusal(upstream, "Delete the point", StatusCode.PERMISSION_DENIED):
        proxy.points.DeleteVectors(pb.DeletePointVectors(collection_name=collection, **deletion))


def test_batch_that_keeps_each_text_is_applied(proxy, qdrant, collection, upstream_name, texts, vectors):
    point = build_point(9, texts[0], build_vector(vectors[0]))
    operations = [
        Operation(delete_points={"points": select_ids(3)}),
        Operation(upsert={"points": [point]}),
        Operation(update_vectors={"points": [{"id": point.id, "vectors": point.vectors}]}),
        Operation(overwrite_payload={"payload": {"text": point.payload["text"]}, "points_selector": select_ids(9)}),
        Operation(set_payload={"payload": NEW_TAG, "points_selector": select_ids(9, 1)}),
        Operation(delete_payload={"keys": ["group"], "points_selector": select_ids(1)}),
    ]
    proxy.points.UpdateBatch(pb.UpdateBatchPoints(collection_name=collection, wait=True, operations=operations))

    assert [record.id for record in qdrant.scroll(collection)[0]] == [0, 1, 2, 9]
    assert read_stored_point(qdrant, collection, 1).payload == {"text": texts[1], "tag": "red"}
    stored_point = read_stored_point(qdrant, collection, 9)
    assert stored_point.payload == {"text": texts[0], "tag": "red"}
    np.testing.assert_allclose(stored_point.vector[upstream_name], vectors[0], atol=1e-6)


def test_conditional_upsert_does_not_vouch_for_a_later_vector_update(proxy, upstream, collection, texts, vectors):
    point = build_point(1, texts[0], build_vector(vectors[0]))
    update = Operation(update_vectors={"points": [{"id": point.id, "vectors": point.vectors}]})
    for condition in ({"update_mode": pb.InsertOnly}, {"update_filter": {}}):
        operations = [Operation(upsert={"points": [point], **condition}), update]
        with expect_refusal(upstream, "conditional"):
            proxy.points.UpdateBatch(pb.UpdateBatchPoints(collection_name=collection, operations=operations))


@fake_only
def test_stored_text_is_read_from_the_selected_shard(proxy, upstream, collection, vectors):
    cases = [
        ({"shard_keys": [{"keyword": "eu"}, {"number": 0}]}, ["eu", 0]),
        ({"shard_keys": [{"keyword": "eu"}], "fallback": {"number": 1}}, {"target": "eu", "fallback": 1}),
    ]
    points = [pb.PointVectors(id={"num": 99}, vectors={"vector": build_vector(vectors[0])})]
    for selector, expected in cases:
        with pytest.raises(RpcError):
            proxy.points.UpdateVectors(
                pb.UpdatePointVectors(collection_name=collection, points=points, shard_key_selector=selector)
            )
        assert upstream.requests[-1].json()["shard_key"] == expected


def test_has_vector_in_a_deletion_uses_the_clients_name(proxy, qdrant, collection):
    selector = pb.PointsSelector(filter=pb.Filter(should=[{"filter": build_has_vector_filter("")}]))
    proxy.points.Delete(pb.DeletePoints(collection_name=collection, wait=True, points=selector))
    assert qdrant.count(collection).count == 0


@server_only
def test_other_vectors_get_only_numeric_checks(client, upstream, collection_name, texts, vectors):
    multivector_config = models.MultiVectorConfig(comparator=models.MultiVectorComparator.MAX_SIM)
    client.create_collection(
        collection_name,
        {
            "dense": models.VectorParams(size=32, distance="Cosine"),
            "tokens": models.VectorParams(size=2, distance="Dot", multivector_config=multivector_config),
        },
        sparse_vectors_config={"words": models.SparseVectorParams()},
    )
    other_vectors = {"tokens": [[1, 2], [3, 4]], "words": models.SparseVector(indices=[3], values=[2])}
    point = models.PointStruct(id=1, vector={"dense": vectors[0].tolist(), **other_vectors}, payload={"text": texts[0]})
    client.upsert(collection_name, [point])
    stored_vectors = read_stored_point(client, collection_name, 1).vector
    np.testing.assert_allclose(stored_vectors.pop("dense"), vectors[0], atol=1e-6)
    assert stored_vectors == other_vectors

    point.vector["tokens"][1][0] = float("nan")
    with expect_refusal(upstream, "NaN"):
        client.upsert(collection_name, [point])
    client.delete_vectors(collection_name, ["tokens", "words"], [1])
    assert read_stored_point(client, collection_name, 1).vector.keys() == {"dense"}


def test_collection_without_a_contract_is_refused_unless_exempt(proxy, upstream, qdrant, collection_name):
    request = pb.UpsertPoints(collection_name=collection_name, points=[build_point(1, "text", pb.Vector(data=[3, 4]))])
    with expect_status(StatusCode.NOT_FOUND):
        proxy.points.Upsert(request)

    for name in (collection_name, f"{collection_name}-exempt"):
        qdrant.create_collection(name, models.VectorParams(size=2, distance="Dot"))
    with expect_refusal(upstream, "vecpact adopt"):
        proxy.points.Upsert(request)

    request.collection_name = f"{collection_name}-exempt"
    proxy.points.Upsert(request)
    assert list_grpc_requests(upstream)[-1].body == request.SerializeToString()


def test_point_without_vectors_is_stored(client, qdrant, collection):
    client.upsert(collection, [models.PointStruct(id=9, vector={}, payload={"note": "no vector"})])
    assert read_stored_point(qdrant, collection, 9).payload == {"note": "no vector"}
