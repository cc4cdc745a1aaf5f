"""What a migration records and guarantees for clients that know neither its vectors nor its phase."""

from dataclasses import replace

import pytest
from qdrant_client import models

import vecpact
from vecpact import Guard, Index, Migration
from vecpact.index.client_vector import ClientVector
from vecpact.index.migration import migration as migration_module
from vecpact.index.named_vector import NamedVector
from vecpact.index.previous_models import MAX_PREVIOUS_MODELS, PreviousModel, extend_previous_models

from helpers import stores
from helpers.fake_embedder import FakeEmbedder, make_sentence

OLD_EMBEDDER = FakeEmbedder("old")
NEW_EMBEDDER = FakeEmbedder("new", dimension=48)

on_local_store = stores.parametrize_stores("local")


@pytest.fixture
def index(make_location):
    collection_name = make_location.collection("kb")
    guard = Guard.create(make_location.client, collection_name, OLD_EMBEDDER)
    (vectors,) = guard.documents([make_sentence(0)])
    point = models.PointStruct(id=0, vector=vectors, payload={"text": make_sentence(0)})
    make_location.client.upsert(collection_name, [point])
    with Index.open(make_location("kb"), OLD_EMBEDDER) as index:
        yield index


def complete_migration(index, embedder=None, **arguments):
    migration = Migration(index)
    migration.run(embedder, **arguments)
    migration.cutover(force=True)
    migration.finish()
    return index.states.refresh()


@on_local_store
def test_client_vector_and_replaced_models_are_kept_through_migrations(index):
    client_vector = ClientVector(index.states.state.active.name, 32)
    assert index.states.state.get_client_vector() == client_vector

    assert complete_migration(index, storage="float16").previous_models == ()

    state = complete_migration(index, dim=16)
    assert state.previous_models == (PreviousModel(OLD_EMBEDDER.contract, "old"),)

    state = complete_migration(index, NEW_EMBEDDER)
    truncated_contract = OLD_EMBEDDER.truncate(16).contract
    assert state.previous_contracts == [OLD_EMBEDDER.contract, truncated_contract]

    state = complete_migration(index, OLD_EMBEDDER)
    assert state.previous_contracts == [truncated_contract, NEW_EMBEDDER.contract]
    assert state.client_vector == client_vector


@on_local_store
@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_abandoned_model_is_not_recorded(index, is_rolled_back):
    migration = Migration(index)
    migration.run(NEW_EMBEDDER)
    assert index.states.state.client_vector == ClientVector(index.states.state.active.name, 32)
    if is_rolled_back:
        migration.cutover(force=True)
        migration.rollback()

    migration.finish()
    assert index.states.refresh().previous_models == ()


@on_local_store
def test_migration_that_an_earlier_release_started_records_the_original_vector(index):
    client_vector = ClientVector(index.states.state.active.name, 32)
    migration = Migration(index)
    migration.run(NEW_EMBEDDER)
    index.states.update_state(lambda state: replace(state, client_vector=None))

    migration.cutover(force=True)
    assert index.states.refresh().get_client_vector() == client_vector
    migration.finish()
    assert index.states.refresh().client_vector == client_vector


@on_local_store
def test_interrupted_finish_has_already_recorded_the_replaced_model(index, monkeypatch):
    migration = Migration(index)
    migration.run(NEW_EMBEDDER)
    migration.cutover(force=True)

    def fail_to_drop(vector_name):
        raise vecpact.VecpactError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(index.store, "drop_vector", fail_to_drop)
        with pytest.raises(vecpact.VecpactError, match="killed"):
            migration.finish()
    assert index.states.refresh().previous_contracts == [OLD_EMBEDDER.contract]

    migration.finish()
    assert index.states.refresh().previous_contracts == [OLD_EMBEDDER.contract]


@on_local_store
def test_every_vector_of_a_cached_state_exists_for_its_refresh_interval(index, monkeypatch):
    """A replica may use a state until `refresh_seconds` after it was replaced. Only `sleep` advances the clock here."""
    unexpired_states = [index.states.refresh()]
    write_metadata = index.store.write_metadata
    drop_vector = index.store.drop_vector

    def assert_vectors_exist():
        existing_names = index.store.admin.read_dense_vectors().keys()
        assert all(set(state.vector_names) <= existing_names for state in unexpired_states)

    def write_and_check(changes):
        write_metadata(changes)
        unexpired_states.append(index.states.refresh())
        assert_vectors_exist()

    def drop_and_check(vector_name):
        drop_vector(vector_name)
        assert_vectors_exist()

    class FakeTime:
        @staticmethod
        def sleep(seconds):
            if seconds >= unexpired_states[-1].refresh_seconds:
                del unexpired_states[:-1]

    monkeypatch.setattr(index.store, "write_metadata", write_and_check)
    monkeypatch.setattr(index.store, "drop_vector", drop_and_check)
    monkeypatch.setattr(migration_module, "time", FakeTime)

    assert complete_migration(index, NEW_EMBEDDER).active.contract == NEW_EMBEDDER.contract
    assert len(index.store.admin.read_dense_vectors()) == 1


def test_only_the_most_recent_previous_models_are_kept():
    dropped_vector = replace(NamedVector.create(OLD_EMBEDDER), bundle="/models/old")
    entries = [
        PreviousModel(replace(OLD_EMBEDDER.contract, model_revision=f"r{number}"), None)
        for number in range(MAX_PREVIOUS_MODELS)
    ]

    extended_entries = extend_previous_models(entries, dropped_vector, NamedVector.create(NEW_EMBEDDER))
    assert extended_entries == (*entries[1:], PreviousModel(OLD_EMBEDDER.contract, "old", "/models/old"))
    assert PreviousModel.from_json(extended_entries[-1].to_json()) == extended_entries[-1]
