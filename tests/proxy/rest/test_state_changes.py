"""Requests during migrations, after an alias has moved, and with different credentials."""

from dataclasses import replace

import pytest
from qdrant_client import models

import vecpact
from vecpact import Index, Migration
from vecpact.contract.probes import Probe
from vecpact.index.location import Collection
from vecpact.proxy import view_cache

from helpers.fake_embedder import FakeEmbedder
from helpers.proxy import run_proxy
from helpers.qdrant_upstream import needs_binary, record_requests, run_qdrant_binary
from helpers.rest_collection import (
    COSINE_PARAMS,
    DECLARED_HEADERS,
    EMBEDDER,
    FOREIGN_EMBEDDER,
    NEW_EMBEDDER,
    RestCollection,
    embed_sentence,
    get_ids,
    make_document,
    make_point,
    make_untagged_vector,
)


@pytest.fixture
def migration(collection, qdrant):
    with Index.open(Collection(qdrant, collection.name), EMBEDDER) as index:
        yield Migration(index)


@pytest.fixture
def frozen_cache(monkeypatch):
    """Keep every cached view fresh, as it is on a replica that has just read it."""

    class FrozenTime:
        @staticmethod
        def monotonic():
            return 0.0

    monkeypatch.setattr(view_cache, "time", FrozenTime)


def read_vector_lengths(qdrant, collection, point_id):
    (point,) = qdrant.retrieve(collection.name, [point_id], with_vectors=True)
    vectors = point.vector if isinstance(point.vector, dict) else {"": point.vector}
    return sorted(map(len, vectors.values()))


def find_nearest_id(collection, query):
    (point_id,) = get_ids(collection.search({"query": query, "limit": 1}))
    return point_id


def get_shown_size(collection):
    return collection.call("GET")["config"]["params"]["vectors"]["size"]


def move_alias(qdrant, alias, collection_name):
    creation = models.CreateAlias(collection_name=collection_name, alias_name=alias)
    qdrant.update_collection_aliases([models.CreateAliasOperation(create_alias=creation)])


def test_smaller_dimension_changes_nothing_for_a_client(collection, migration, qdrant):
    migration.run(dim=16)
    point = make_point(7)
    call_count = EMBEDDER.calls
    collection.upsert(point)
    assert EMBEDDER.calls == call_count
    assert read_vector_lengths(qdrant, collection, 7) == [16, 32]

    migration.cutover(force=True)
    migration.finish()
    collection.upsert(make_point(8), make_point(9, make_untagged_vector(9)))
    assert read_vector_lengths(qdrant, collection, 8) == [16]
    assert find_nearest_id(collection, embed_sentence(8)) == 8
    assert find_nearest_id(collection, make_document(9)) == 9
    assert get_shown_size(collection) == 32


@pytest.mark.usefixtures("frozen_cache")
def test_model_change_on_a_replica_whose_cached_state_is_outdated(collection, migration, qdrant):
    migration.run(NEW_EMBEDDER)
    collection.upsert(make_point(7))
    assert read_vector_lengths(qdrant, collection, 7) == [32, 48]
    assert get_shown_size(collection) == 32
    (point,) = collection.search({"query": embed_sentence(7), "limit": 1, "with_vector": True})
    assert point["vector"] == pytest.approx(embed_sentence(7))
    collection.assert_refused("POST /points/query", {"query": embed_sentence(7, NEW_EMBEDDER)}, "inactive vector")

    migration.cutover(force=True)
    assert find_nearest_id(collection, embed_sentence(7, NEW_EMBEDDER)) == 7
    assert find_nearest_id(collection, embed_sentence(7)) == 7
    assert get_shown_size(collection) == 48

    migration.finish()
    response = collection.send("POST /points/query", {"query": embed_sentence(7)})
    assert "has replaced" in response.json()["status"]["error"]
    assert "set model to the collection's name" in response.json()["status"]["error"]
    collection.upsert(make_point(8))
    assert read_vector_lengths(qdrant, collection, 8) == [48]
    assert find_nearest_id(collection, embed_sentence(8, NEW_EMBEDDER)) == 8


def test_vector_that_is_dropped_while_the_model_runs_is_not_sent(collection, migration, upstream, monkeypatch):
    migration.run(NEW_EMBEDDER)
    migration.cutover(force=True)
    served_embedder = FakeEmbedder("new", dimension=48)
    embed_batch = served_embedder.backend.embed_batch
    pending_steps = [migration.finish]

    def finish_and_embed(*args, **kwargs):
        if pending_steps:
            pending_steps.pop()()
        return embed_batch(*args, **kwargs)

    with run_proxy(upstream.url, [EMBEDDER, served_embedder]) as proxy:
        monkeypatch.setattr(served_embedder.backend, "embed_batch", finish_and_embed)
        RestCollection(proxy, upstream, collection.name).upsert(make_point(7))

    assert not pending_steps
    (request,) = upstream.list_vector_requests()
    (vector_name,) = request.json()["points"][0]["vector"]
    assert NEW_EMBEDDER.contract.fingerprint in vector_name


def test_rows_of_a_guard_with_both_vectors_stay_visible_after_a_cutover(collection, migration, qdrant):
    migration.run(NEW_EMBEDDER)
    guard = vecpact.Guard.attach(qdrant, collection.name, [EMBEDDER, NEW_EMBEDDER])
    (vectors,) = guard.documents([make_point(7)["payload"]["text"]])
    old_name, new_name = sorted(vectors, key=lambda name: len(vectors[name]))
    migration.cutover(force=True)

    collection.upsert(make_point(7, vectors), make_point(8, {old_name: embed_sentence(8)}))
    assert find_nearest_id(collection, make_document(7)) == 7
    assert find_nearest_id(collection, make_document(8)) == 8
    bad_vectors = {new_name: vectors[new_name], old_name: [0] * 32}
    collection.assert_refused("PUT /points", {"points": [make_point(7, bad_vectors)]}, "all zeros")


def test_proxy_without_the_model_takes_only_tagged_vectors(collection, upstream):
    with run_proxy(upstream.url, [FOREIGN_EMBEDDER]) as proxy:
        other = RestCollection(proxy, upstream, collection.name)
        other.upsert(make_point(7))
        assert find_nearest_id(other, embed_sentence(7)) == 7
        other.assert_refused("POST /points/query", {"query": make_document(7)}, "Start the proxy with old")
        other.assert_refused("PUT /points", {"points": [make_point(8, make_untagged_vector(8))]}, "no declared")


def test_served_model_must_reproduce_the_probes_of_the_collection(new_collection, qdrant):
    original = FakeEmbedder("old", blind=True)  # has the contract of the served model, but other vectors
    (tokenized,) = original.preprocessor.tokenize(["a probe"], "document")
    probe = Probe("a probe", "document", tokenized.token_ids, original.vector("a probe"), is_long=False)
    original.spec = replace(original.spec, probes=(probe,))
    vecpact.Guard.create(qdrant, new_collection.name, original)

    other = new_collection.with_name(f"{new_collection.name}-other")
    other.call("PUT", {"vectors": COSINE_PARAMS})
    other.upsert(make_point(1, make_document(1)))
    new_collection.assert_refused("POST /points/query", {"query": make_document(1)}, "probe")
    new_collection.assert_refused("PUT /points", {"points": [make_point(1, make_document(1))]}, "probe")


@pytest.mark.usefixtures("frozen_cache")
def test_query_follows_an_alias_that_moves_to_another_model(collection, qdrant):
    target = collection.with_name(f"{collection.name}-target")
    target.call("PUT", {"vectors": {"size": 48, "distance": "Cosine"}})
    target.upsert(make_point(7, make_document(7)))
    alias = collection.with_name(f"{collection.name}-alias")
    move_alias(qdrant, alias.name, collection.name)
    assert find_nearest_id(alias, make_document(2)) == 2

    move_alias(qdrant, alias.name, target.name)
    assert find_nearest_id(alias, make_document(7)) == 7


@pytest.mark.usefixtures("frozen_cache")
def test_adopted_vector_is_guarded_and_is_never_cached_through_an_alias(new_collection, qdrant):
    for suffix, embedder in [("first", EMBEDDER), ("second", FOREIGN_EMBEDDER)]:
        name = f"{new_collection.name}-{suffix}"
        qdrant.create_collection(name, models.VectorParams(size=32, distance="Dot"))
        qdrant.upsert(name, [models.PointStruct(**make_point(1, make_untagged_vector(1, embedder)))])
        vecpact.adopt(Collection(qdrant, name), embedder)

    move_alias(qdrant, new_collection.name, f"{new_collection.name}-first")
    new_collection.upsert({"id": 2, "vector": [3 * value for value in embed_sentence(2)]}, headers=DECLARED_HEADERS)
    (point,) = new_collection.search({"query": embed_sentence(2), "limit": 1})
    assert point["score"] == pytest.approx(1, abs=1e-5)

    move_alias(qdrant, new_collection.name, f"{new_collection.name}-second")
    new_collection.assert_refused("POST /points/query", {"query": embed_sentence(2)}, "does not accept")


@pytest.mark.usefixtures("frozen_cache")
def test_view_is_cached_for_each_credential_and_the_cache_is_bounded(collection, monkeypatch):
    monkeypatch.setattr(view_cache, "MAX_CACHED_VIEWS", 2)
    collection.proxy.gateway.forget_views()
    for key in "abacba":
        collection.search({"query": 1}, {"api-key": key})

    reads = [request for request in collection.upstream.requests if request.method == "GET"]
    assert [request.headers["api-key"] for request in reads] == list("abca")


def test_missing_collection_gives_the_error_of_qdrant(new_collection):
    response = new_collection.send("PUT /points", {"points": [make_point(1)]})
    assert response.status_code == 404
    assert new_collection.name in response.json()["status"]["error"]
    assert not response.json()["status"]["error"].startswith("vecpact")


@needs_binary
def test_caller_without_access_gains_nothing_and_costs_no_model_time(tmp_path, monkeypatch):
    monkeypatch.setenv("QDRANT_API_KEY", "write-key")
    writer = {"api-key": "write-key"}
    reader = {"authorization": "Bearer read-key"}
    upsert = {"points": [make_point(1, make_document(1))]}
    query = {"query": make_document(1)}
    with (
        run_qdrant_binary(tmp_path, "write-key", "read-key") as address,
        record_requests(address) as upstream,
        run_proxy(upstream.url, [EMBEDDER]) as proxy,
    ):
        collection = RestCollection(proxy, upstream, "docs")
        collection.call("PUT", {"vectors": COSINE_PARAMS}, writer)
        collection.call("PUT /points", upsert, writer)
        assert get_ids(collection.search(query, reader)) == [1]

        call_count = EMBEDDER.calls
        assert collection.send("PUT /points", upsert, reader).status_code == 403
        assert collection.send("DELETE", None, reader).status_code == 403
        for headers in (None, {"api-key": "wrong"}):
            assert collection.send("PUT /points", upsert, headers).status_code == 401
            assert collection.send("POST /points/query", query, headers).status_code == 401
            assert collection.send("PUT", {"vectors": {"size": 3, "distance": "Dot"}}, headers).status_code == 401
        assert EMBEDDER.calls == call_count
