"""The creation, description and update of collections."""

import pytest

from vecpact import Guard, Index
from vecpact.index.handle import read_state
from vecpact.index.location import Collection

from helpers.fake_embedder import make_sentence
from helpers.rest_collection import (
    COSINE_PARAMS,
    EMBEDDER,
    FOREIGN_EMBEDDER,
    NEW_EMBEDDER,
    embed_sentence,
    get_ids,
    make_document,
    make_point,
)
from helpers.stores import needs_server

NO_MODEL = "fits a served model"


def test_creation_pins_the_contract_and_info_shows_the_request(new_collection, qdrant):
    params = {"size": 48, "distance": "Dot", "on_disk": True, "datatype": "float16"}
    params["quantization_config"] = {"scalar": {"type": "int8"}}
    params["hnsw_config"] = {"m": 8}
    new_collection.call("PUT", {"vectors": {"dense": params}, "metadata": {"owner": "search"}})

    state = read_state(Collection(qdrant, new_collection.name))
    assert state.active.contract == NEW_EMBEDDER.contract
    assert state.active.storage == "float16"
    assert new_collection.get_forwarded_json()["vectors"] == {state.active.name: params | {"distance": "Cosine"}}

    config = new_collection.call("GET")["config"]
    assert config["metadata"] == {"owner": "search"}
    assert config["params"]["vectors"].keys() == {"dense"}
    shown_params = config["params"]["vectors"]["dense"]
    assert (shown_params["size"], shown_params["distance"], shown_params["hnsw_config"]["m"]) == (48, "Dot", 8)


def test_unnamed_vector_stays_unnamed(collection):
    assert COSINE_PARAMS.items() <= collection.call("GET")["config"]["params"]["vectors"].items()
    assert collection.send("PUT", {"vectors": COSINE_PARAMS}).status_code == 409


def test_creation_without_exactly_one_fitting_vector_is_refused(new_collection):
    for vectors, message in [
        ({"size": 33, "distance": "Cosine"}, "old has 32, new has 48"),
        (COSINE_PARAMS | {"distance": "Euclid"}, NO_MODEL),
        (COSINE_PARAMS | {"datatype": "uint8"}, NO_MODEL),
        (COSINE_PARAMS | {"multivector_config": {"comparator": "max_sim"}}, NO_MODEL),
        ({"title": COSINE_PARAMS, "body": COSINE_PARAMS}, "'title' and 'body' each fit"),
        ([32, "Cosine"], "must be an object"),
    ]:
        new_collection.assert_refused("PUT", {"vectors": vectors}, message)
    new_collection.assert_refused("PUT", {"vectors": {"a": COSINE_PARAMS}, "sparse_vectors": {"a": {}}}, "both named")
    new_collection.call("PUT", {"sparse_vectors": {"words": {}}})


def test_declared_contract_selects_the_vector_and_the_model(new_collection, qdrant):
    body = {"vectors": {"a": COSINE_PARAMS, "b": {"size": 48, "distance": "Cosine"}}}
    foreign_headers = {"x-vecpact-fingerprint": FOREIGN_EMBEDDER.contract.fingerprint}
    new_collection.assert_refused("PUT", body, "with the fingerprint", headers=foreign_headers)

    contract = NEW_EMBEDDER.truncate(32).contract
    new_collection.call("PUT", body, {"x-vecpact-fingerprint": contract.fingerprint})
    state = read_state(Collection(qdrant, new_collection.name))
    assert (state.client_vector.name, state.active.contract) == ("a", contract)


def test_metadata_and_vectors_of_vecpact_cannot_be_changed(collection, qdrant):
    (upstream_name,) = qdrant.get_collection(collection.name).config.params.vectors
    other = collection.with_name(f"{collection.name}-other")
    other.assert_refused("PUT", {"metadata": {"vecpact": "{}"}}, "belongs to vecpact", 403)
    other.assert_refused("PUT", {"vectors": {upstream_name: COSINE_PARAMS}}, "reserved", 403)
    collection.assert_refused("PATCH", {"metadata": {"vecpact": None}}, "belongs to vecpact", 403)
    collection.assert_refused("PATCH", {"metadata": {"vecpact-certificate a b": "{}"}}, "belongs to vecpact", 403)
    collection.assert_refused(f"DELETE /vectors/{upstream_name}", None, "reserved", 403)

    other.call("PUT", {"vectors": {"dense": COSINE_PARAMS}})
    other.assert_refused("PUT /vectors/dense", {"dense": COSINE_PARAMS}, "under a contract", 403)
    other.assert_refused("DELETE /vectors/%64ense", None, "under a contract", 403)
    other.call("PUT /vectors/image", {"dense": COSINE_PARAMS})
    other.call("PATCH", {"metadata": {"owner": "search"}})
    config = other.call("GET")["config"]
    assert config["params"]["vectors"].keys() == {"dense", "image"}
    assert config["metadata"] == {"owner": "search"}


@pytest.mark.parametrize("upstream", [pytest.param("server", marks=needs_server)], indirect=True)
def test_vector_settings_are_updated_under_the_client_name(collection):
    collection.call("PATCH", {"vectors": {"": {"hnsw_config": {"m": 4}}}})
    assert collection.call("GET")["config"]["params"]["vectors"]["hnsw_config"] == {"m": 4}


def test_collection_of_a_guard_keeps_its_names_and_accepts_the_unnamed_vector(new_collection, qdrant):
    guard = Guard.create(qdrant, new_collection.name, EMBEDDER)
    (vectors,) = guard.documents([make_sentence(1)])
    new_collection.upsert(make_point(1, vectors), make_point(2))

    using, vector = guard.query(make_sentence(2))
    (point,) = new_collection.search({"query": vector, "using": using, "limit": 1, "with_vector": True})
    assert (point["id"], list(point["vector"])) == (2, [using])
    assert get_ids(new_collection.search({"query": make_document(1), "limit": 1})) == [1]
    assert "vecpact" in new_collection.call("GET")["config"]["metadata"]


def test_title_is_part_of_the_content_in_an_index_that_vecpact_manages(new_collection, qdrant):
    Index.create(Collection(qdrant, new_collection.name), EMBEDDER).close()
    vector = EMBEDDER.embed([make_sentence(1)], titles=["a title"]).vectors[0].tolist()
    payload = {"title": "a title", "text": make_sentence(1)}
    new_collection.upsert({"id": 1, "vector": vector, "payload": payload})

    untitled_point = {"id": 1, "vector": embed_sentence(1), "payload": payload}
    media_point = {"id": 1, "vector": vector, "payload": payload | {"media": {"path": "a.png"}}}
    new_collection.assert_refused("PUT /points", {"points": [untitled_point]}, "another text")
    new_collection.assert_refused("PUT /points", {"points": [media_point]}, "describes media")
    new_collection.assert_refused("POST /points/payload", {"points": [1], "payload": {"title": "b"}}, "would change")
