"""Writes of points, vectors and payloads."""

import math
import uuid

import numpy as np
from qdrant_client import models

from vecpact.proxy.options import ProxyOptions

from helpers.fake_embedder import make_sentence
from helpers.proxy import run_proxy
from helpers.rest_collection import (
    COSINE_PARAMS,
    DECLARED_HEADERS,
    EMBEDDER,
    FOREIGN_EMBEDDER,
    SPARSE_VECTOR,
    RestCollection,
    embed_sentence,
    make_document,
    make_point,
    make_untagged_vector,
)
from helpers.tags import assert_tagged

WRONG_TEXT = "another text"
CHANGES_TEXT = "change the embedded text"


def read_point(collection, point_id):
    (point,) = collection.call("POST /points", {"ids": [point_id], "with_vector": True, "with_payload": True})
    return point


def test_tagged_vector_is_stored_bit_for_bit_without_the_model(collection):
    point = make_point(9)
    call_count = EMBEDDER.calls
    collection.upsert(point)

    assert EMBEDDER.calls == call_count
    assert [request.method for request in collection.upstream.requests] == ["GET", "PUT"]
    np.testing.assert_array_equal(np.float32(read_point(collection, 9)["vector"]), np.float32(point["vector"]))


def test_untagged_vector_and_document_are_stored_as_tagged_vectors(collection):
    scaled_vector = [3 * value for value in make_untagged_vector(8)]
    collection.upsert(make_point(7), make_point(8, scaled_vector), make_point(9, make_document(9)))

    vectors = [read_point(collection, number)["vector"] for number in (7, 8, 9)]
    assert_tagged(vectors, EMBEDDER.contract, [make_sentence(number) for number in (7, 8, 9)])


def test_one_bad_row_refuses_every_form_of_write(collection):
    vector = embed_sentence(1)
    for bad_vector, message in [
        ([math.nan, *vector[1:]], "no NaN"),
        ([math.inf, *vector[1:]], "no infinity"),
        ([1e39, *vector[1:]], "position 0"),
        ([None, *vector[1:]], "not a real number"),
        ([True, *vector[1:]], "not a real number"),
        (["0.5", *vector[1:]], "not a real number"),
        ([0] * 32, "all zeros"),
        (vector[:31], "has 31 values"),
        ([], "has 0 values"),
        ([vector], "is a multivector"),
        (embed_sentence(1, FOREIGN_EMBEDDER), "does not accept"),
        (make_untagged_vector(1, FOREIGN_EMBEDDER), "not the embedding of its text"),
        (embed_sentence(2), WRONG_TEXT),
        (make_document(2), WRONG_TEXT),
        ({"image": "a.png", "model": "clip"}, "an image"),
    ]:
        points = [make_point(0), make_point(1, bad_vector)]
        batch = {
            "ids": [0, 1],
            "vectors": [point["vector"] for point in points],
            "payloads": [point["payload"] for point in points],
        }
        operations = [{"delete": {"points": [3]}}, {"upsert": {"points": points}}]
        collection.assert_refused("PUT /points", {"points": points}, message)
        collection.assert_refused("PUT /points", {"batch": batch}, message)
        collection.assert_refused("PUT /points/vectors", {"points": [{"id": 1, "vector": bad_vector}]}, message)
        collection.assert_refused("POST /points/batch", {"operations": operations}, message)


def test_batch_form_keeps_payloads_and_sparse_vectors(collection):
    vectors = {"": [embed_sentence(8), embed_sentence(9)], "words": [SPARSE_VECTOR, SPARSE_VECTOR]}
    batch = {"ids": [8, 9], "vectors": vectors, "payloads": [{"text": make_sentence(8)}, None]}
    collection.call("PUT /points", {"batch": batch})

    point = read_point(collection, 8)
    assert point["payload"] == {"text": make_sentence(8)}
    assert point["vector"].keys() == {"", "words"}
    assert point["vector"]["words"] == SPARSE_VECTOR
    collection.assert_refused("PUT /points", {"batch": batch | {"ids": [8]}}, "1 ids and 2 vectors")


def test_unknown_vector_name_or_wrong_kind_never_reaches_qdrant(collection):
    vector = embed_sentence(1)
    for vectors, message in [
        ({"": vector, "dense": vector}, "no vector named 'dense'. Its vectors are: '', 'words'"),
        ({"other": SPARSE_VECTOR}, "no vector named 'other'"),
        ({"words": vector}, "must be a sparse vector"),
        ({"": SPARSE_VECTOR}, "is a sparse vector"),
    ]:
        collection.assert_refused("PUT /points", {"points": [make_point(1, vectors)]}, message)
    collection.assert_refused("POST /points/vectors/delete", {"points": [1], "vector": ["other"]}, "no vector named")


def test_other_dense_vectors_get_only_numeric_checks(new_collection):
    other_vectors = {
        "image": {"size": 2, "distance": "Dot"},
        "position": {"size": 2, "distance": "Euclid"},
        "tokens": {"size": 2, "distance": "Dot", "multivector_config": {"comparator": "max_sim"}},
    }
    new_collection.call("PUT", {"vectors": {"dense": COSINE_PARAMS, **other_vectors}})
    values = {"image": [3.0, 4.0], "position": [0.0, 0.0], "tokens": [[1.0, 2.0], [3.0, 4.0]]}
    new_collection.upsert(make_point(1, {"dense": embed_sentence(1), **values}))
    assert values.items() <= read_point(new_collection, 1)["vector"].items()

    for vectors, message in [
        ({"image": [0, 0]}, "(id '1') has a vector 'image' that is all zeros"),
        ({"image": [[1, 2]]}, "is a multivector"),
        ({"position": [0]}, "has 1 values"),
        ({"tokens": [[1, 2], [1, 1e39]]}, "position 1"),
    ]:
        new_collection.assert_refused("PUT /points", {"points": [make_point(1, vectors)]}, message)


def test_untagged_vector_without_text_needs_a_declared_contract(collection, upstream):
    point = {"id": 9, "vector": make_untagged_vector(9)}
    foreign_fingerprint = FOREIGN_EMBEDDER.contract.fingerprint
    foreign_headers = {"x-vecpact-fingerprint": foreign_fingerprint}
    collection.assert_refused("PUT /points", {"points": [point]}, "x-vecpact-fingerprint")
    collection.assert_refused("PUT /points", {"points": [point]}, "expects", headers=foreign_headers)
    collection.upsert(point, headers=DECLARED_HEADERS)

    options = ProxyOptions(assumed_fingerprint=EMBEDDER.contract.fingerprint)
    with run_proxy(upstream.url, [EMBEDDER], options) as proxy:
        assuming_collection = RestCollection(proxy, upstream, collection.name)
        assuming_collection.upsert(point)
        foreign_point = point | {"vector": embed_sentence(9, FOREIGN_EMBEDDER)}
        assuming_collection.assert_refused("PUT /points", {"points": [foreign_point]}, "does not accept")


def test_vector_update_is_checked_against_the_text_after_earlier_operations(collection):
    point_id = uuid.uuid4()
    collection.upsert(make_point(1) | {"id": str(point_id)})
    collection.call("PUT /points/vectors", {"points": [{"id": 1, "vector": make_untagged_vector(1)}]})
    collection.assert_refused("PUT /points/vectors", {"points": [make_point(9)]}, "no point with the id 9", status=404)

    upsert = {"points": [make_point(9) | {"id": str(point_id)}]}
    stale_update = {"update_vectors": {"points": [{"id": point_id.hex.upper(), "vector": embed_sentence(1)}]}}
    update = {"update_vectors": {"points": [{"id": str(point_id), "vector": embed_sentence(9)}]}}
    conditional_upsert = {"upsert": upsert | {"update_mode": "insert_only"}}
    collection.assert_refused("POST /points/batch", {"operations": [{"upsert": upsert}, stale_update]}, WRONG_TEXT)
    collection.assert_refused("POST /points/batch", {"operations": [conditional_upsert, update]}, "is conditional")
    collection.call("POST /points/batch", {"operations": [{"upsert": upsert}, update]})


def test_payload_operation_that_could_change_the_text_is_refused(collection):
    by_id = {"points": [1]}
    by_filter = {"filter": {"must": [{"has_id": [1]}]}}
    same_text = {"text": make_sentence(1)}
    for route, body in [
        ("POST /points/payload", by_id | {"payload": {"text": "new"}}),
        ("POST /points/payload", by_id | {"payload": {"text": None}}),
        ("POST /points/payload", by_id | {"payload": {"page_content": "has precedence over text"}}),
        ("POST /points/payload", {"points": [1, 2], "payload": same_text}),
        ("POST /points/payload", by_filter | {"payload": same_text}),
        ("POST /points/payload", by_filter | {"points": [], "payload": {"text": "new"}}),
        ("POST /points/payload", by_id | {"payload": {"a": 1}, "key": "text"}),
        ("POST /points/payload", by_id | {"payload": {}, "key": '"text"[0].a'}),
        ("PUT /points/payload", by_id | {"payload": {"group": 5}}),
        ("PUT /points/payload", by_id | {"payload": {"group": 5}, "key": "other"}),
        ("PUT /points/payload", by_filter | {"payload": same_text}),
        ("POST /points/payload/delete", by_id | {"keys": ["group", '"text"']}),
        ("POST /points/payload/delete", by_filter | {"keys": ["text"]}),
        ("POST /points/payload/clear", by_id),
        ("POST /points/payload/clear", by_filter),
    ]:
        collection.assert_refused(route, body, CHANGES_TEXT)

    # Each of these alone leaves the text as it is.
    collection.call("POST /points/payload", by_id | {"payload": {"body": make_sentence(1)}})
    operations = [{"set_payload": by_id | {"payload": {"body": "new"}}}, {"delete_payload": by_id | {"keys": ["text"]}}]
    collection.assert_refused("POST /points/batch", {"operations": operations}, CHANGES_TEXT)


def test_payload_operation_that_keeps_the_text_is_forwarded(collection):
    text = make_sentence(1)
    collection.call("PUT /points/payload", {"points": [1], "payload": {"text": text, "a": 1, "meta": {}}})
    collection.call("POST /points/payload", {"points": [1], "payload": {"text": text, "b": 2}})

    collection.upstream.requests.clear()
    collection.call("POST /points/payload", {"filter": {"must": [{"has_id": [1]}]}, "payload": {"c": 3}})
    collection.call("POST /points/payload", {"points": [1], "payload": {"text": "nested"}, "key": "meta"})
    collection.call("POST /points/payload/delete", {"points": [1], "keys": ["a"]})

    assert not any(request.path.endswith("/points") for request in collection.upstream.requests)
    assert read_point(collection, 1)["payload"] == {"text": text, "b": 2, "c": 3, "meta": {"text": "nested"}}


def test_every_field_of_a_text_template_is_protected(upstream, collection_name):
    with run_proxy(upstream.url, [EMBEDDER], ProxyOptions(text_field="{meta.title} {content}")) as proxy:
        collection = RestCollection(proxy, upstream, collection_name)
        collection.call("PUT", {"vectors": COSINE_PARAMS})
        vector = EMBEDDER.embed(["a b"]).vectors[0].tolist()
        collection.upsert({"id": 1, "vector": vector, "payload": {"meta": {"title": "a"}, "content": "b"}})

        collection.call("POST /points/payload", {"points": [1], "payload": {"meta": {"title": "a", "year": 1}}})
        collection.call("POST /points/payload", {"points": [1], "payload": {"year": 2}, "key": "meta"})
        for change in [{"payload": {"meta": {}}}, {"payload": {"title": "c"}, "key": "meta"}]:
            collection.assert_refused("POST /points/payload", {"points": [1], **change}, CHANGES_TEXT)
        for key in ["meta", "meta.title", "meta[0].year"]:
            collection.assert_refused("POST /points/payload/delete", {"points": [1], "keys": [key]}, CHANGES_TEXT)


def test_guarded_vector_cannot_be_deleted(collection, qdrant):
    (upstream_name,) = qdrant.get_collection(collection.name).config.params.vectors
    for selector in [{"vector": [""]}, {"vectors": ["words", upstream_name]}]:
        collection.assert_refused("POST /points/vectors/delete", {"points": [1], **selector}, "Delete the point", 403)

    collection.upsert(make_point(1, {"": embed_sentence(1), "words": SPARSE_VECTOR}))
    collection.call("POST /points/vectors/delete", {"points": [1], "vector": ["words"]})
    assert len(read_point(collection, 1)["vector"]) == 32


def test_deletion_by_a_missing_vector_uses_the_client_name(collection):
    collection.upsert(make_point(9, {}))
    collection.call("POST /points/delete", {"filter": {"must_not": [{"has_vector": ""}]}})
    assert collection.call("POST /points/count", {})["count"] == 4


def test_collection_without_a_contract_takes_vectors_only_if_it_is_exempt(new_collection, upstream, qdrant):
    name = new_collection.name
    qdrant.create_collection(name, models.VectorParams(**COSINE_PARAMS))
    new_collection.assert_refused("PUT /points", {"points": [make_point(1)]}, "vecpact adopt")
    new_collection.assert_refused("POST /points/query", {"query": embed_sentence(1)}, "vecpact adopt")
    guarded_name = f"{name}-guarded"
    new_collection.with_name(guarded_name).call("PUT", {"vectors": COSINE_PARAMS})

    with run_proxy(upstream.url, [EMBEDDER], ProxyOptions(allow_unguarded=(f"{name}*",))) as proxy:
        collection = RestCollection(proxy, upstream, name)
        foreign_point = make_point(1, embed_sentence(1, FOREIGN_EMBEDDER))
        collection.upsert(foreign_point)
        assert len(collection.search({"query": foreign_point["vector"]})) == 1
        collection.with_name(f"{name}-new").call("PUT", {"vectors": {"size": 3, "distance": "Euclid"}})
        collection.with_name(guarded_name).assert_refused("PUT /points", {"points": [foreign_point]}, "not accept")

    assert new_collection.call("POST /points/count", {})["count"] == 1
    new_collection.call("POST /points/payload/clear", {"points": [1]})
