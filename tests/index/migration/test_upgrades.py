"""Running and restarted clients across a runtime upgrade and a migration."""

import shlex
import shutil
import time

import numpy as np
import pytest
from qdrant_client import models

import vecpact
from vecpact import Document, Guard, Index, Migration
from vecpact.serving.runtimes.onnxruntime import OnnxCpuRuntime

from helpers import servers, stores, tiny_models
from helpers.fake_embedder import FakeEmbedder, make_sentence

EMBEDDER = FakeEmbedder("a")
DOCUMENTS = [Document(str(number), tiny_models.make_text(3 + number, number)) for number in range(20)]


def run_complete_migration(index, embedder=None, **changes):
    migration = Migration(index)
    migration.run(embedder, **changes)
    migration.cutover(force=True)
    migration.finish()


def simulate_runtime_upgrade(monkeypatch):
    monkeypatch.setattr(OnnxCpuRuntime, "get_installed_revision", classmethod(lambda cls: "onnxruntime-cpu-9.9"))


@stores.collection_stores
@pytest.mark.parametrize("dimension", [None, 16])
def test_running_client_follows_its_server_to_a_certified_runtime(make_location, bundle, embedder, dimension):
    upgraded_embedder = vecpact.load(bundle, "torch", "float32")
    pages = {
        "/v1/contract": {"model": "tiny", **embedder.spec.to_json()},
        "/v1/tokenizer": embedder.preprocessor.to_json(),
    }

    def embed_request(body):
        role = "query" if body["input_type"] == "query" else "document"
        return embedder.embed(body["input"], role).vectors

    with servers.run_mock_server(embed_request, pages) as url:
        remote_embedder = vecpact.load(url)
        with Index.create(make_location("kb"), remote_embedder) as index:
            index.add(DOCUMENTS)
            if dimension:
                run_complete_migration(index, dim=dimension)

            with Index.create(make_location("uncertified"), remote_embedder) as uncertified_index:
                pages["/v1/contract"]["fingerprint"] = upgraded_embedder.contract.fingerprint
                with pytest.raises(vecpact.ContractMismatch, match="vecpact certify"):
                    index.search("red fox")

                vecpact.certify(make_location("kb"), upgraded_embedder)
                assert index.add([Document("late", "moon")]).stored == 1
                assert len(index.search("moon", k=30)) == 21
                with pytest.raises(vecpact.ContractMismatch):
                    uncertified_index.add([Document("late", "moon")])


@pytest.mark.parametrize("change", [["--dim", 16], ["--storage", "float16"]], ids=str)
@pytest.mark.parametrize("is_upgraded_first", [True, False])
def test_migration_works_after_a_certified_upgrade(cli, bundle, monkeypatch, change, is_upgraded_first):
    with Index.create("kb", vecpact.load(bundle, "onnxruntime", "float32")) as index:
        index.add(DOCUMENTS)
    if not is_upgraded_first:
        cli("migrate", "run", "kb", *change)

    simulate_runtime_upgrade(monkeypatch)
    error_message = cli("search", "kb", "fox", status=3).stderr
    _, _, suggested_arguments = error_message.rpartition("vecpact certify")
    cli("certify", *shlex.split(suggested_arguments))

    cli("migrate", "run", "kb", *change)
    cli("migrate", "cutover", "kb", "--max-drop", 1)
    cli("migrate", "finish", "kb", "--yes")
    cli("ingest", "kb", "-", input='{"id": "late", "text": "moon"}')
    cli("verify", bundle, "--against", "kb")
    assert cli("audit", "kb", "--json").json["embedded"] == 21


@stores.collection_stores
def test_application_starts_with_its_original_model_after_dimension_migrations(make_location):
    client = make_location.client
    collection_name = make_location.collection("kb")
    guard = Guard.create(client, collection_name, EMBEDDER)
    (vector,) = guard.documents([make_sentence(0)])
    client.upsert(collection_name, [models.PointStruct(id=0, vector=vector, payload={"text": make_sentence(0)})])
    with Index.open(make_location("kb"), EMBEDDER) as index:
        run_complete_migration(index, dim=24)
        run_complete_migration(index, dim=16)

    text = make_sentence(1)
    full_vector = EMBEDDER.vector(text)
    expected = full_vector[:16] / np.linalg.norm(full_vector[:16])
    for open_guard in (Guard.attach, Guard.create):
        (vectors_by_name,) = open_guard(client, collection_name, EMBEDDER).documents([text])
        (actual,) = vectors_by_name.values()
        np.testing.assert_allclose(actual, expected, atol=3e-5)  # in 16 dimensions, a tag takes 8 bits of each value

    contract_only_guard = Guard.attach(client, collection_name, EMBEDDER.contract)
    (vectors_by_name,) = contract_only_guard.check([full_vector], contract=EMBEDDER.contract)
    (actual,) = vectors_by_name.values()
    np.testing.assert_allclose(actual, expected, atol=1e-6)

    # No vector of this index was derived from dimension 48.
    with pytest.raises(vecpact.ContractMismatch):
        Guard.attach(client, collection_name, FakeEmbedder("a", 48))


@stores.collection_stores
def test_original_create_call_opens_the_index_after_a_migration(make_location):
    with Index.create(make_location("kb"), EMBEDDER) as index:
        index.add(DOCUMENTS)
        run_complete_migration(index, dim=16, storage="float16")

    with Index.create(make_location("kb"), EMBEDDER) as index:
        hits = index.search_vector(EMBEDDER.vector(DOCUMENTS[3].text), contract=EMBEDDER.contract)
    assert hits[0].id == "3"


@stores.parametrize_stores("server")
def test_new_vector_inherits_the_qdrant_settings_of_the_old_one(make_location):
    client = make_location.client
    collection_name = make_location.collection("kb")
    old_parameters = models.VectorParams(
        size=32,
        distance="Cosine",
        on_disk=True,
        hnsw_config={"m": 48},
        quantization_config={"scalar": {"type": "int8"}},
    )
    client.create_collection(collection_name, {"dense": old_parameters})
    point = models.PointStruct(id=0, vector={"dense": EMBEDDER.vector("cat").tolist()}, payload={"text": "cat"})
    client.upsert(collection_name, [point])
    vecpact.adopt(make_location("kb"), EMBEDDER)

    with Index.open(make_location("kb"), EMBEDDER) as index:
        run_complete_migration(index, storage="float16")

    (new_parameters,) = client.get_collection(collection_name).config.params.vectors.values()
    assert new_parameters.datatype == "float16"
    assert new_parameters.on_disk is True
    assert new_parameters.hnsw_config.m == 48
    assert new_parameters.quantization_config == old_parameters.quantization_config


@stores.collection_stores
def test_status_detects_a_rewrite_of_a_point_that_is_already_pending(make_location, monkeypatch):
    with (
        Index.create(make_location("kb"), EMBEDDER) as index,
        Index.open(make_location("kb"), EMBEDDER) as outdated_client,
    ):
        index.add(DOCUMENTS)
        Migration(index).run(FakeEmbedder("b"))
        outdated_client.add([Document("3", "first")])
        assert not Migration(index).status().arriving

        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", lambda _: outdated_client.add([Document("3", "second")]))
            assert Migration(index).status().arriving


@stores.collection_stores
def test_guard_does_not_overwrite_the_recorded_bundle_path(make_location, bundle, tmp_path):
    collection_name = make_location.collection("kb")
    recorded_directory = shutil.copytree(bundle, tmp_path / "on-another-host")
    guard = Guard.create(make_location.client, collection_name, vecpact.load(recorded_directory))
    shutil.rmtree(recorded_directory)

    Guard.attach(make_location.client, collection_name, vecpact.load(bundle))

    assert guard.states.refresh().active.bundle == str(recorded_directory)


@stores.collection_stores
def test_alias_shares_the_lock_of_its_collection(make_location):
    client = make_location.client
    collection_name = make_location.collection("kb")
    alias_name = make_location.collection("live")
    guard = Guard.create(client, collection_name, EMBEDDER)
    alias = models.CreateAlias(collection_name=collection_name, alias_name=alias_name)
    client.update_collection_aliases([models.CreateAliasOperation(create_alias=alias)])

    with Guard.attach(client, alias_name, EMBEDDER).store.lock():
        assert guard.store.unlock()


def test_index_of_an_endpoint_migrates_to_a_smaller_dimension(cli, embedder):
    with servers.run_vecpact_server({"tiny": embedder}) as server:
        with Index.create("kb", vecpact.load(server.url)) as index:
            index.add(DOCUMENTS)
        model_option = ["--model", server.url]

        assert cli("migrate", "run", "kb", "--dim", 16, *model_option, "--json").json["derived"] == 20
        cli("migrate", "cutover", "kb", "--max-drop", 1, *model_option)
        cli("migrate", "finish", "kb", "--yes", *model_option)

        assert cli("audit", "kb", *model_option, "--json").json["embedded"] == 20
        assert cli("info", "kb", "--json").json["contract"]["dimension"] == 16


def test_client_starts_with_the_full_model_after_a_migration_to_its_truncation(tmp_path):
    new_embedder = FakeEmbedder("b", 48)
    with Index.create(tmp_path / "kb", EMBEDDER) as index:
        index.add(DOCUMENTS)
        run_complete_migration(index, new_embedder, dim=24)

    with Index.open(tmp_path / "kb", [EMBEDDER, new_embedder]) as index:
        assert index.search(DOCUMENTS[3].text)[0].id == "3"
