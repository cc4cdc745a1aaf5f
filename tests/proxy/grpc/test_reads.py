from contextlib import suppress

import numpy as np
from grpc import RpcError
from qdrant_client import grpc as pb
from qdrant_client import models

from helpers.grpc_proxy import (
    build_has_vector_filter,
    build_input,
    build_vector,
    expect_refusal,
    fake_only,
    list_grpc_requests,
    server_only,
)

GROUPING = {"group_by": "group", "group_size": 1}
WITH_VECTORS = {"with_vectors": {"enable": True}}


def build_query_variants(values):
    """Return a query for each position in which the Query protocol takes a vector."""
    vector = build_input(values)
    point = pb.VectorInput(id={"num": 3})
    strategy = {"naive": {"a": 1, "b": 1, "c": 1}}
    return [
        pb.Query(nearest=vector),
        pb.Query(nearest_with_mmr={"nearest": vector, "mmr": {}}),
        pb.Query(recommend={"positive": [point, vector]}),
        pb.Query(recommend={"positive": [point], "negative": [vector]}),
        pb.Query(discover={"target": vector, "context": {"pairs": [{"positive": point, "negative": point}]}}),
        pb.Query(discover={"target": point, "context": {"pairs": [{"positive": point, "negative": vector}]}}),
        pb.Query(context={"pairs": [{"positive": vector, "negative": point}]}),
        pb.Query(relevance_feedback={"target": vector, "feedback": [{"example": point}], "strategy": strategy}),
        pb.Query(relevance_feedback={"target": point, "feedback": [{"example": vector}], "strategy": strategy}),
    ]


def build_requests(collection, values):
    """Return a (method, request) pair for each method that takes a query vector. All select the stored vectors."""
    common = {"collection_name": collection, "limit": 1, **WITH_VECTORS}
    query = {"nearest": build_input(values)}
    nested_prefetch = [{"prefetch": [{"query": query, "limit": 1}], "query": {"fusion": pb.RRF}}]
    fusion = pb.QueryPoints(prefetch=nested_prefetch, query={"fusion": pb.RRF}, **common)
    search = pb.SearchPoints(vector=values, **common)
    recommend = pb.RecommendPoints(positive_vectors=[pb.Vector(data=values)], **common)
    discover = pb.DiscoverPoints(target={"single": {"vector": build_vector(values)}}, **common)
    return [
        ("Query", fusion),
        ("QueryBatch", pb.QueryBatchPoints(collection_name=collection, query_points=[fusion])),
        ("QueryGroups", pb.QueryPointGroups(query=query, **GROUPING, **common)),
        ("Search", search),
        ("SearchBatch", pb.SearchBatchPoints(collection_name=collection, search_points=[search])),
        ("SearchGroups", pb.SearchPointGroups(vector=values, **GROUPING, **common)),
        ("Recommend", recommend),
        ("RecommendBatch", pb.RecommendBatchPoints(collection_name=collection, recommend_points=[recommend])),
        ("RecommendGroups", pb.RecommendPointGroups(positive_vectors=[build_vector(values)], **GROUPING, **common)),
        ("Discover", discover),
        ("DiscoverBatch", pb.DiscoverBatchPoints(collection_name=collection, discover_points=[discover])),
    ]


def get_first_hit(method, response):
    if method.endswith("Batch"):
        return response.result[0].result[0]
    if method.endswith("Groups"):
        return response.result.groups[0].hits[0]
    return response.result[0]


def test_client_searches_with_a_vector_a_document_and_an_id(client, collection, model, texts):
    query_vector = model.embed([texts[2]], role="query").vectors[0]
    for query in (query_vector.tolist(), models.Document(text=texts[2], model="any")):
        hit = client.query_points(collection, query, limit=1, with_vectors=True).points[0]
        assert (hit.id, hit.payload["text"]) == (2, texts[2])
        np.testing.assert_allclose(hit.vector, model.vector(texts[2]), atol=1e-5)
    assert {hit.id for hit in client.query_points(collection, 2).points} == {0, 1, 3}


@fake_only
def test_bad_vector_is_refused_in_each_method_and_position(
    proxy, upstream, collection, model, next_model, texts, vectors
):
    bad_vectors = [
        ([np.nan, *vectors[0][1:]], "NaN"),
        ([*vectors[0][:-1], np.inf], "infinit"),
        ([0] * 32, "zero"),
        (vectors[0][:31], "31"),
        (next_model.embed([texts[0]], role="query").vectors[0], "contract"),
        (model.vector(texts[0]), "x-vecpact-fingerprint"),
    ]
    good_query = pb.Query(nearest=build_input(vectors[0]))
    for values, message in bad_vectors:
        requests = build_requests(collection, values)
        for query in build_query_variants(values):
            prefetch = [{"query": good_query}, {"prefetch": [{"prefetch": [{"query": query}]}], "query": good_query}]
            requests.append(("Query", pb.QueryPoints(collection_name=collection, prefetch=prefetch, query=good_query)))
        negative = pb.RecommendPoints(positive=[{"num": 1}], negative_vectors=[build_vector(values)])
        requests.append(
            ("RecommendBatch", pb.RecommendBatchPoints(collection_name=collection, recommend_points=[negative]))
        )
        pair = {"positive": {"id": {"num": 1}}, "negative": {"vector": build_vector(values)}}
        requests.append(("Discover", pb.DiscoverPoints(collection_name=collection, context=[pair])))

        for method, request in requests:
            with expect_refusal(upstream, message):
                getattr(proxy.points, method)(request)


@fake_only
def test_each_method_forwards_the_normalized_vector_under_qdrants_name(
    proxy, upstream, collection, upstream_name, model
):
    metadata = [("x-vecpact-fingerprint", model.contract.fingerprint)]
    unit_vector = np.float32([0.5] * 4 + [0] * 28)
    for method, request in build_requests(collection, 3 * unit_vector):
        with suppress(RpcError):  # the fake does not implement the deprecated methods
            getattr(proxy.points, method)(request, metadata=metadata)
        forwarded = list_grpc_requests(upstream)[-1]
        assert forwarded.path == f"/qdrant.Points/{method}"
        assert forwarded.body.count(upstream_name.encode()) == 1
        assert unit_vector.tobytes() in forwarded.body
        assert (3 * unit_vector).tobytes() not in forwarded.body


@server_only
def test_each_method_returns_the_nearest_point_with_the_clients_vector(proxy, collection, vectors):
    for method, request in build_requests(collection, vectors[2]):
        hit = get_first_hit(method, getattr(proxy.points, method)(request))
        assert hit.id.num == 2, method
        assert np.float32(hit.vectors.vector.dense.data).tobytes() == vectors[2].tobytes(), method

    for query in build_query_variants(vectors[2]):
        assert proxy.points.Query(pb.QueryPoints(collection_name=collection, query=query)).result


@server_only
def test_methods_that_take_point_ids_use_the_guarded_vector(proxy, client, collection):
    recommend = pb.RecommendPoints(collection_name=collection, positive=[{"num": 1}], limit=9)
    discover = pb.DiscoverPoints(collection_name=collection, target={"single": {"id": {"num": 1}}}, limit=9)
    assert len(proxy.points.Recommend(recommend).result) == 3
    assert len(proxy.points.Discover(discover).result) == 3
    assert len(client.search_matrix_pairs(collection, sample=4, limit=1).pairs) == 4
    assert len(client.search_matrix_offsets(collection, sample=4, limit=1).ids) == 4


@fake_only
def test_recommend_looks_up_the_unnamed_vector_by_default(proxy, client, upstream, collection, upstream_name):
    searched_name = f"{collection}-named"
    client.create_collection(searched_name, {"dense": models.VectorParams(size=32, distance="Cosine")})
    request = pb.RecommendPoints(
        collection_name=searched_name, using="dense", positive=[{"num": 1}], lookup_from={"collection_name": collection}
    )
    with suppress(RpcError):  # the fake does not implement the deprecated methods
        proxy.points.Recommend(request)
    assert pb.RecommendPoints.FromString(list_grpc_requests(upstream)[-1].body).lookup_from.vector_name == upstream_name


@server_only
def test_batch_searches_its_own_collection_whatever_a_query_names(proxy, qdrant, collection, vectors):
    other_name = f"{collection}-exempt"
    qdrant.create_collection(other_name, models.VectorParams(size=32, distance="Cosine"))
    for method, request in build_requests(collection, vectors[2]):
        if method.endswith("Batch"):
            request.collection_name = other_name
            assert not getattr(proxy.points, method)(request).result[0].result, method


def test_get_scroll_and_count_use_the_clients_name(client, collection, vectors):
    has_vector = models.Filter(must=[models.HasVectorCondition(has_vector="")])
    assert client.count(collection, has_vector).count == 4
    for selector in (True, [""]):
        scrolled = client.scroll(collection, has_vector, with_vectors=selector)[0]
        retrieved = client.retrieve(collection, [0, 1, 2, 3], with_vectors=selector)
        for records in (scrolled, retrieved):
            np.testing.assert_allclose([record.vector for record in records], vectors, atol=1e-6)
    assert client.retrieve(collection, [0])[0].vector is None


@fake_only
def test_has_vector_is_translated_in_prefetches_and_formulas(proxy, upstream, collection, upstream_name, vectors):
    def build_request(name):
        has_vector = build_has_vector_filter(name)
        prefetch = pb.PrefetchQuery(query={"nearest": build_input(vectors[0])}, using=name, filter=has_vector)
        expression = {"sum": {"sum": [{"condition": has_vector.must[0]}]}}
        return pb.QueryPoints(
            collection_name=collection, prefetch=[prefetch], query={"formula": {"expression": expression}}
        )

    proxy.points.Query(build_request(""))
    assert pb.QueryPoints.FromString(list_grpc_requests(upstream)[-1].body) == build_request(upstream_name)


@fake_only
def test_text_query_keeps_a_payload_field_with_the_name_of_the_vector(proxy, client, upstream, collection_name):
    client.create_collection(collection_name, {"text": models.VectorParams(size=32, distance="Cosine")})
    request = pb.QueryPoints(collection_name=collection_name, query={"text": {"query": "word"}}, using="text")
    with suppress(RpcError):  # the collection has no text index
        proxy.points.Query(request)
    assert pb.QueryPoints.FromString(list_grpc_requests(upstream)[-1].body) == request


@server_only
def test_lookups_use_the_names_of_their_own_collection(client, collection, texts, vectors):
    lookup_name = f"{collection}-lookup"
    client.create_collection(lookup_name, {"dense": models.VectorParams(size=32, distance="Cosine")})
    client.upsert(lookup_name, [models.PointStruct(id=0, vector={"dense": vectors[3]}, payload={"text": texts[3]})])

    location = models.LookupLocation(collection=lookup_name, vector="dense")
    assert client.query_points(collection, 0, lookup_from=location).points[0].id == 3

    with_lookup = models.WithLookup(collection=lookup_name, with_vectors=["dense"])
    result = client.query_points_groups(
        collection, query=vectors[2].tolist(), with_vectors=True, with_lookup=with_lookup, **GROUPING
    )
    np.testing.assert_allclose(result.groups[0].hits[0].vector, vectors[2], atol=1e-6)
    np.testing.assert_allclose(result.groups[0].lookup.vector["dense"], vectors[3], atol=1e-6)


def test_lookup_from_another_contract_is_refused(proxy, client, upstream, collection, next_model):
    lookup_name = f"{collection}-lookup"
    request = pb.CreateCollection(
        collection_name=lookup_name, vectors_config={"params": {"size": 32, "distance": pb.Cosine}}
    )
    proxy.collections.Create(request, metadata=[("x-vecpact-fingerprint", next_model.contract.fingerprint)])
    with expect_refusal(upstream, "same contract"):
        client.query_points(collection, 0, lookup_from=models.LookupLocation(collection=lookup_name))
