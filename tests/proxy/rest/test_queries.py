"""Searches and other reads."""

import pytest

from helpers.rest_collection import (
    COSINE_PARAMS,
    DECLARED_HEADERS,
    EMBEDDER,
    FOREIGN_EMBEDDER,
    NEW_EMBEDDER,
    SPARSE_VECTOR,
    embed_sentence,
    get_ids,
    make_document,
    make_point,
    make_untagged_vector,
)
from helpers.stores import needs_server

on_server = pytest.mark.parametrize("upstream", [pytest.param("server", marks=needs_server)], indirect=True)

NAIVE_STRATEGY = {"naive": {"a": 1, "b": 1, "c": 1}}
GROUPING = {"group_by": "group", "group_size": 1, "limit": 2}


def list_queries(vector):
    """Return a request for each position that a vector can have in a query. With point 2's vector, that ranks first."""
    pair = {"positive": vector, "negative": 0}
    feedback = [{"example": vector, "score": 1}, {"example": 0, "score": 0}]
    return [
        {"query": vector},
        {"query": {"nearest": vector, "mmr": {"diversity": 0.1}}},
        {"query": {"recommend": {"positive": [vector], "negative": [0]}}},
        {"query": {"discover": {"target": vector, "context": [pair]}}},
        {"query": {"discover": {"target": 1, "context": pair}}, "filter": {"must": [{"has_id": [2]}]}},
        {"query": {"context": [pair]}, "filter": {"must": [{"has_id": [2]}]}},
        {"query": {"relevance_feedback": {"target": vector, "feedback": feedback, "strategy": NAIVE_STRATEGY}}},
        {"prefetch": {"query": vector, "limit": 1}, "query": {"fusion": "rrf"}},
        {"prefetch": [{"prefetch": [{"query": vector, "limit": 1}], "query": 0}], "query": {"rrf": {"k": 2}}},
    ]


def list_legacy_requests(vector):
    """Return the route and the body for each position that a vector can have in a deprecated search."""
    return [
        ("POST /points/search", {"vector": vector, "limit": 1}),
        ("POST /points/search", {"vector": {"name": "", "vector": vector}, "top": 1}),
        ("POST /points/recommend", {"positive": [vector], "negative": [0], "limit": 1}),
        ("POST /points/discover", {"target": vector, "context": [{"positive": vector, "negative": 0}], "limit": 1}),
    ]


def test_every_kind_of_query_takes_a_tagged_vector_or_a_document(collection):
    for vector in (embed_sentence(2, role="query"), make_document(2)):
        for query in list_queries(vector):
            assert get_ids(collection.search(query))[0] == 2, query


def test_bad_vector_is_refused_in_every_position_of_a_query(collection):
    for vector, message in [
        (embed_sentence(2, FOREIGN_EMBEDDER), "does not accept"),
        (make_untagged_vector(2), "x-vecpact-fingerprint"),
        ([0] * 32, "all zeros"),
        ([1e39] * 32, "position 0"),
        ([1, 2], "has 2 values"),
    ]:
        for query in list_queries(vector):
            collection.assert_refused("POST /points/query", query, message)
        collection.assert_refused("POST /points/query/groups", {"query": vector, **GROUPING}, message)
        for route, body in list_legacy_requests(vector):
            collection.assert_refused(route, body, message)
            collection.assert_refused(f"{route}/batch", {"searches": [body]}, message)


def test_refused_batch_costs_no_model_time(collection):
    searches = [{"query": make_document(1)}, {"query": embed_sentence(2, FOREIGN_EMBEDDER)}]
    call_count = EMBEDDER.calls
    collection.assert_refused("POST /points/query/batch", {"searches": searches}, "does not accept")
    assert EMBEDDER.calls == call_count


def test_empty_document_and_unknown_name_are_refused(collection):
    collection.assert_refused("POST /points/query", {"query": {"text": " ", "model": "any"}}, "the query is empty")
    collection.assert_refused("POST /points/query", {"query": embed_sentence(1), "using": "dense"}, "no vector named")


def test_untagged_query_with_a_declared_contract_is_normalized(collection):
    vector = [5 * value for value in make_untagged_vector(2)]
    assert get_ids(collection.search({"query": vector, "limit": 1}, DECLARED_HEADERS)) == [2]
    assert collection.get_forwarded_json()["query"] == pytest.approx(embed_sentence(2), abs=1e-4)


def test_hybrid_query_leaves_the_sparse_stage_as_it_is(collection):
    collection.upsert(make_point(9, {"": embed_sentence(9), "words": SPARSE_VECTOR}))
    sparse_prefetch = {"query": SPARSE_VECTOR, "using": "words"}
    query = {"prefetch": [{"query": embed_sentence(2), "limit": 1}, sparse_prefetch], "query": {"fusion": "rrf"}}

    assert sorted(get_ids(collection.search(query))) == [2, 9]
    assert collection.get_forwarded_json()["prefetch"][1] == sparse_prefetch


def test_responses_and_conditions_use_the_client_name(new_collection):
    collection = new_collection
    collection.call("PUT", {"vectors": {"dense": COSINE_PARAMS}})
    collection.upsert(make_point(1, {"dense": embed_sentence(1)}), make_point(2, {}))
    selection = {"filter": {"must": [{"should": [{"has_vector": "dense"}]}]}, "with_vector": ["dense"]}
    query = {"query": embed_sentence(1), "using": "dense", **selection}

    (group,) = collection.call("POST /points/query/groups", query | GROUPING)["groups"]
    for points in [
        collection.search(query),
        collection.call("POST /points/query/batch", {"searches": [query]})[0]["points"],
        collection.call("POST /points/scroll", selection)["points"],
        collection.call("POST /points", {"ids": [1], "with_vector": True}),
        group["hits"],
    ]:
        assert get_ids(points) == [1]
        assert points[0]["vector"] == {"dense": pytest.approx(embed_sentence(1))}
    assert collection.call("POST /points/count", {"filter": selection["filter"]})["count"] == 1


def test_lookup_needs_the_same_contract(collection):
    same_model = collection.with_name(f"{collection.name}-same")
    same_model.call("PUT", {"vectors": {"dense": COSINE_PARAMS}})
    same_model.upsert(make_point(2, {"dense": embed_sentence(2)}) | {"id": 50})
    lookup = {"collection": same_model.name, "vector": "dense"}
    assert get_ids(collection.search({"query": 50, "lookup_from": lookup, "limit": 1})) == [2]

    other_model = collection.with_name(f"{collection.name}-other")
    other_model.call("PUT", {"vectors": {"size": NEW_EMBEDDER.contract.dimension, "distance": "Cosine"}})
    query = {"query": 50, "lookup_from": {"collection": other_model.name}}
    collection.assert_refused("POST /points/query", {"prefetch": query}, "does not have the contract")


@on_server
def test_deprecated_searches(collection):
    for route, body in list_legacy_requests(embed_sentence(2)):
        (point,) = collection.call(route, body | {"with_vector": [""]})
        assert point["vector"] == pytest.approx(embed_sentence(2))
        assert get_ids(collection.call(f"{route}/batch", {"searches": [body]})[0]) == [2]

    for route, body in [("search", {"vector": embed_sentence(2)}), ("recommend", {"positive": [embed_sentence(2)]})]:
        groups = collection.call(f"POST /points/{route}/groups", body | GROUPING | {"with_vectors": True})["groups"]
        assert groups[0]["hits"][0]["vector"] == pytest.approx(embed_sentence(2))


@on_server
def test_matrix_formula_facet_and_single_point(collection):
    assert len(collection.call("POST /points/search/matrix/pairs", {"sample": 4, "limit": 1})["pairs"]) == 4
    assert collection.call("GET /points/1")["vector"] == pytest.approx(embed_sentence(1))

    formula = {"formula": {"mult": [7, {"has_vector": ""}]}}
    assert collection.search({"prefetch": {"query": 1}, "query": formula})[0]["score"] == 7

    collection.call("PUT /index", {"field_name": "group", "field_schema": "integer"})
    facet = collection.call("POST /facet", {"key": "group", "filter": {"must": [{"has_vector": ""}]}})
    assert [hit["count"] for hit in facet["hits"]] == [2, 2]


@on_server
def test_group_lookup_uses_the_names_of_the_other_collection(collection):
    other = collection.with_name(f"{collection.name}-other")
    other.call("PUT", {"vectors": {"dense": COSINE_PARAMS}})
    other.upsert(make_point(0, {"dense": embed_sentence(0)}))

    lookup = {"collection": other.name, "with_vectors": ["dense"]}
    query = {"query": embed_sentence(2), "with_lookup": lookup, "with_vector": True, **GROUPING}
    group = collection.call("POST /points/query/groups", query)["groups"][0]
    assert group["lookup"]["vector"] == {"dense": pytest.approx(embed_sentence(0))}
    assert group["hits"][0]["vector"] == pytest.approx(embed_sentence(2))


@on_server
def test_bm25_document_is_left_to_qdrant(collection):
    document = {"text": "sourdough starter", "model": "qdrant/bm25"}
    collection.upsert(make_point(9, {"": make_document(9), "words": document}))
    assert get_ids(collection.search({"query": document, "using": "words"})) == [9]
