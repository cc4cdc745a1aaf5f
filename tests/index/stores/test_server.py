"""Behavior that is specific to a collection on a server."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from qdrant_client import models

import vecpact
from vecpact import Document, Guard, Index, Migration
from vecpact.index.points import Point
from vecpact.index.stores.transports import Transport

from helpers import stores
from helpers.fake_embedder import FakeEmbedder

EMBEDDER_A = FakeEmbedder("a")
EMBEDDER_B = FakeEmbedder("b")
TESTS_DIRECTORY = Path(stores.__file__).parents[1]

# It prints a line once it has imported everything, and starts when its stdin is closed.
CONCURRENT_CREATE_PROGRAM = """
import sys, vecpact
import vecpact.index.stores.server
from helpers.fake_embedder import FakeEmbedder
url, model_name, id_prefix = sys.argv[1:]
print(flush=True)
sys.stdin.readline()
try:
    with vecpact.Index.create(url, FakeEmbedder(model_name)) as index:
        index.add([vecpact.Document(f"{id_prefix}-{number}", f"w{number}") for number in range(20)])
except vecpact.ContractMismatch:
    sys.exit(3)
"""


@pytest.fixture
def single_retry(monkeypatch):
    monkeypatch.setattr("vecpact.utils.http.MIN_ATTEMPTS", 2)


def read_collection_metadata(make_location):
    return make_location.client.get_collection(make_location.collection("kb")).config.metadata


def set_live_alias(make_location, name):
    create_alias = models.CreateAlias(
        collection_name=make_location.collection(name), alias_name=make_location.collection("live")
    )
    make_location.client.update_collection_aliases([models.CreateAliasOperation(create_alias=create_alias)])


@stores.all_stores
def test_payloads_are_read_back_unchanged(make_location):
    metadata = {"a": [1, 2.5, None, True, [], {}, {"b": "é\0"}], "low": -(2**63), "empty": "", "float": 2.0, "n": 1}
    with Index.create(
        make_location("kb"), EMBEDDER_A, storage="float16", quantization="scalar", payload_indexes={"n": "integer"}
    ) as index:
        index.add([Document("x", "red fox", metadata=metadata), Document("y", "red", metadata={"n": 2})])

        (hit,) = index.search("red", where={"n": 1})
        assert json.dumps(hit.metadata, sort_keys=True) == json.dumps(metadata, sort_keys=True)
        stores.assert_embedded(index, EMBEDDER_A)


@stores.parametrize_stores("server")
def test_collection_options_reach_the_server(make_location, cli, bundle):
    url = make_location("kb")
    options = ["--storage", "float16", "--quantization", "binary", "--shards", 2, "--payload-index", "year=integer"]
    cli("ingest", url, "-", "--model", bundle, *options, input='{"id": "a", "text": "red fox", "year": 2020}')
    assert cli("search", url, "fox", "--where", "year=2020", "--json").json[0]["id"] == "a"
    assert cli("info", url, "--json").json["documents"] == 1

    info = make_location.client.get_collection(make_location.collection("kb"))
    (vector_params,) = info.config.params.vectors.values()
    assert vector_params.datatype == "float16"
    assert info.config.params.shard_number == 2
    assert info.config.quantization_config.binary is not None
    assert len(info.payload_schema) == 3


@stores.collection_stores
def test_large_records_are_batched_by_size_and_an_oversized_one_is_refused_by_id(make_location, monkeypatch):
    batch_sizes = []
    split_into_batches = Transport.split_into_batches

    def record_batch_sizes(transport, points):
        for batch in split_into_batches(transport, points):
            batch_sizes.append(len(batch))
            yield batch

    monkeypatch.setattr(Transport, "split_into_batches", record_batch_sizes)
    contract = EMBEDDER_A.contract
    ids = [str(number) for number in range(64)]
    vectors = np.ones((64, 32))
    large_text = "é" * 2**19 + "\1" * 2**19

    with Index.create(make_location("kb"), contract) as index:
        index.add_vectors(ids, vectors, contract=contract, texts=[large_text] * 64)
        with pytest.raises(vecpact.InputError, match="document 'huge'"):
            index.add_vectors(["ok", "huge"], vectors[:2], contract=contract, texts=["", "x" * 40 * 2**20])
        assert index.count() == sum(batch_sizes) == 64
        assert max(batch_sizes) <= 4


@stores.parametrize_stores("local")
@pytest.mark.parametrize("status", ["acknowledged", "completed"])
def test_write_that_is_acknowledged_but_not_applied_fails(make_location, monkeypatch, single_retry, status):
    with Index.create(make_location("kb"), EMBEDDER_A) as index:
        index.add([Document("a", "first")])
        monkeypatch.setattr(make_location.client, "upsert", lambda *_, **__: models.UpdateResult(status=status))

        with pytest.raises(vecpact.VecpactError, match="did not apply it"):
            index.add([Document("a", "second")])


@stores.collection_stores
def test_exact_count_equals_the_reported_count_as_soon_as_ingest_returns(make_location):
    document_count = 300 if make_location.kind == "local" else 3000
    with Index.create(make_location("kb"), EMBEDDER_A) as index:
        report = index.add([Document(str(number), f"w{number}") for number in range(document_count)])

        exact_count = make_location.client.count(make_location.collection("kb"), exact=True).count
        assert exact_count == report.stored == index.count()


@stores.parametrize_stores("server")
def test_one_contract_wins_when_eight_processes_create_the_same_collection(make_location):
    processes = []
    for number, model_name in enumerate("abababab"):
        command = [sys.executable, "-c", CONCURRENT_CREATE_PROGRAM, make_location("kb"), model_name, str(number)]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=TESTS_DIRECTORY))
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    exit_statuses = [process.wait() for process in processes]

    with Index.open(make_location("kb")) as index:
        winner = EMBEDDER_A if index.contract == EMBEDDER_A.contract else EMBEDDER_B
        assert exit_statuses == ([0, 3] if winner is EMBEDDER_A else [3, 0]) * 4
        assert index.count() == 80
        stores.assert_embedded(index, winner)


@stores.collection_stores
def test_creator_that_loses_the_race_opens_the_index_or_is_refused(make_location, monkeypatch):
    Index.create(make_location("kb"), EMBEDDER_A).close()
    monkeypatch.setattr(type(make_location.client), "collection_exists", lambda *_: False)

    with Index.create(make_location("kb"), EMBEDDER_A) as index:
        index.add([Document("a", "hi")])
    for embedder_or_contract in (EMBEDDER_B, EMBEDDER_B.contract):
        with pytest.raises(vecpact.ContractMismatch, match="model_revision"):
            Index.create(make_location("kb"), embedder_or_contract)
    with pytest.raises(vecpact.InputError, match="chunk_tokens=512"):
        Index.create(make_location("kb"), EMBEDDER_A, chunk_tokens=None)


@stores.collection_stores
def test_state_is_replaced_entirely_and_the_users_metadata_is_kept(make_location):
    client = make_location.client
    collection_name = make_location.collection("kb")
    with Index.create(make_location("kb"), EMBEDDER_A) as index:
        client.update_collection(collection_name, metadata={"owner": {"team": "search"}})
        index.add([Document("a", "hi")])
        Migration(index).run(EMBEDDER_B)
        assert EMBEDDER_B.contract.fingerprint in read_collection_metadata(make_location)["vecpact"]
        Migration(index).finish()

    metadata = read_collection_metadata(make_location)
    assert EMBEDDER_B.contract.fingerprint not in json.dumps(metadata)
    assert {key for key, value in metadata.items() if value} == {"owner", "vecpact"}
    assert metadata["owner"] == {"team": "search"}

    edited_state = metadata["vecpact"].replace('"dtype": "float32"', '"dtype": "float16"')
    client.update_collection(collection_name, metadata={"vecpact": edited_state})
    with pytest.raises(vecpact.InputError, match="does not match its fingerprint"):
        Index.open(make_location("kb"))


@stores.collection_stores
def test_when_an_alias_moves_an_index_keeps_its_collection_and_a_guard_is_refused(make_location, embedder, other):
    with (
        Index.create(make_location("first"), embedder) as first_index,
        Index.create(make_location("second"), other) as second_index,
    ):
        set_live_alias(make_location, "first")
        guard = Guard.attach(make_location.client, make_location.collection("live"), embedder)
        with Index.open(make_location("live"), embedder) as live_index:
            set_live_alias(make_location, "second")
            live_index.add([Document("a", "hi")])
        assert first_index.count() == 1
        assert second_index.count() == 0

    with pytest.raises(vecpact.ContractMismatch):
        guard.documents(["hi"])


@stores.collection_stores
def test_stale_lock_names_its_holder_and_the_command_that_clears_it(make_location, cli, single_retry):
    with Index.create(make_location("kb"), EMBEDDER_A) as index, index.store.lock():
        with pytest.raises(vecpact.VecpactError, match=r"locked by process \d+ on .* vecpact unlock"):
            Migration(index).run(EMBEDDER_B)

        if make_location.kind == "server":
            assert cli("unlock", make_location("kb"), "--json").json["unlocked"]
        else:
            assert index.store.unlock()
        Migration(index).run(EMBEDDER_B)


@stores.parametrize_stores("local")
def test_error_for_an_old_server_names_both_versions(make_location, monkeypatch):
    Index.create(make_location("kb"), EMBEDDER_A).close()

    monkeypatch.setattr(make_location.client, "info", lambda: SimpleNamespace(version="1.17.1"))
    with (
        Index.open(make_location("kb")) as index,
        pytest.raises(vecpact.Refused, match=r"needs Qdrant 1.18.*runs 1.17.1"),
    ):
        Migration(index).run(EMBEDDER_B)

    monkeypatch.setattr(make_location.client, "info", lambda: SimpleNamespace(version="1.15.5"))
    with pytest.raises(vecpact.VecpactError, match=r"needs Qdrant 1.16.*runs 1.15.5"):
        Index.create(make_location("new"), EMBEDDER_A)
    assert not make_location.client.collection_exists(make_location.collection("new"))


def test_unreachable_server_fails_verify_with_status_1_and_no_key_is_printed(cli, bundle, single_retry, monkeypatch):
    monkeypatch.delenv("QDRANT_GRPC_PORT", raising=False)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # it reserves the port without listening, so connections are refused
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"

        assert "cannot be reached" in cli("verify", bundle, "--against", f"http://{address}/kb", status=1).stderr
        for url in (f"http://me:secret@{address}/kb", f"http://{address}/kb?api-key=secret"):
            assert "secret" not in cli("search", url, "hi", status=1).stderr


@stores.all_stores
def test_upsert_with_an_unknown_vector_name_is_never_sent(make_location, monkeypatch):
    with Index.create(make_location("kb"), EMBEDDER_A) as index:
        index.add([Document("a", "good")])
        (chunk,) = stores.read_chunks(index)
        monkeypatch.setattr(index.store, "upsert_points", lambda points: pytest.fail("the upsert was sent"))

        with pytest.raises(vecpact.VecpactError, match="changed during a write"):
            index.handle.upsert_points([Point(chunk.id, chunk.payload, {"dropped": chunk.vector})])


@stores.parametrize_stores("server")
def test_search_command_does_not_import_qdrant_client(make_location, embedder):
    with Index.create(make_location("kb"), embedder) as index:
        index.add([Document("a", "red fox")])

    command = [sys.executable, "-X", "importtime", "-m", "vecpact", "search", make_location("kb"), "fox", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)[0]["id"] == "a"
    assert "tokenizers" in result.stderr
    assert "qdrant_client" not in result.stderr
