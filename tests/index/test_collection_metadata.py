import json

import pytest
from qdrant_client import models

import vecpact
from vecpact import Index
from vecpact.index.client_vector import ClientVector
from vecpact.index.collection_metadata import (
    build_vector_params,
    check_vector_params,
    create_client_state,
    encode_state_metadata,
    get_dense_vectors,
    parse_collection_state,
)
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState

from helpers import stores
from helpers.fake_embedder import FakeEmbedder

EMBEDDER = FakeEmbedder("a")


@stores.parametrize_stores("local", "server")
def test_created_state_is_parsed_from_the_description_and_opens_as_an_index(make_location):
    client = make_location.client
    collection_name = make_location.collection("kb")
    state = create_client_state(EMBEDDER, ClientVector("", 32, "Dot"))
    vector_params = {state.active.name: models.VectorParams(**build_vector_params(state.active))}
    client.create_collection(collection_name, vector_params, metadata={"owner": "a", **encode_state_metadata(state)})

    description = client.get_collection(collection_name).model_dump(mode="json")
    parsed_state = parse_collection_state(description, "kb")

    assert parsed_state.to_json() == state.to_json()
    assert parsed_state.get_client_vector() == ClientVector("", 32, "Dot")
    assert parsed_state.refresh_seconds > 0
    assert get_dense_vectors(description)[state.active.name]["distance"] == "Cosine"
    with Index.open(make_location("kb"), EMBEDDER) as index:
        assert index.states.state.text_field == "auto"


@pytest.mark.parametrize("metadata", [None, {"owner": "a"}])
def test_collection_without_a_contract_has_no_state(metadata):
    assert parse_collection_state({"config": {"metadata": metadata}}, "kb") is None


@pytest.mark.parametrize("value", ["{", '{"format": 1}', 5])
def test_damaged_state_is_refused(value):
    with pytest.raises(vecpact.InputError, match="the contract of kb is damaged"):
        parse_collection_state({"config": {"metadata": {"vecpact": value}}}, "kb")


@pytest.mark.parametrize(
    ("client_vector", "text_field", "message"),
    [
        (ClientVector("", 32, "Euclid"), "text", "Use Cosine or Dot"),
        (ClientVector("", 16), "text", "has size 16"),
        (ClientVector("", 32), "{text", "unmatched brace"),
    ],
)
def test_invalid_client_state_is_refused(client_vector, text_field, message):
    with pytest.raises(vecpact.InputError, match=message):
        create_client_state(EMBEDDER, client_vector, text_field)


def test_vector_that_vecpact_created_must_have_cosine_distance():
    named_vector = NamedVector.create(EMBEDDER)
    with pytest.raises(vecpact.ContractMismatch, match="has the distance Dot"):
        check_vector_params(named_vector, {named_vector.name: {"size": 32, "distance": "Dot"}}, "kb")


def test_empty_optional_keys_are_not_stored():
    stored_state = json.loads(encode_state_metadata(IndexState(NamedVector.create(EMBEDDER)))["vecpact"])
    assert stored_state.keys().isdisjoint({"client_vector", "previous_models"})
