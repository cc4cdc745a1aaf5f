import grpc
import numpy as np
import pytest

import vecpact
from vecpact import Document, Index
from vecpact.index.points import Point
from vecpact.index.stores.transports import GrpcTransport, LocalTransport

from helpers import stores, tiny_models


def insert_corrupt_point(make_location, index, chunk, vector, **payload_changes):
    """Overwrite a chunk without any validation, as another program could. A `vector` of None removes the vector."""
    vector_name = index.states.state.active.name
    vectors = {} if vector is None else {vector_name: vector}
    point = Point(chunk.id, chunk.payload | payload_changes, vectors)
    if make_location.kind == "directory":
        index.store.upsert_points([point])
        return

    client = make_location.client
    collection_name = make_location.collection("kb")
    if vector is None:
        LocalTransport(client, collection_name).upsert([point])
    elif make_location.kind == "local":
        # qdrant-client's local mode refuses NaN, so the vector is written into its array afterwards.
        finite_point = point._replace(vectors={vector_name: np.nan_to_num(vector, nan=1)})
        LocalTransport(client, collection_name).upsert([finite_point])
        collection = client._client.collections[collection_name]
        collection.vectors[vector_name][collection.ids[chunk.id]] = vector
    else:
        GrpcTransport(client, collection_name).upsert([point])  # JSON cannot represent NaN


def try_insert_nan(make_location, index, chunk):
    """Return whether the store accepted a NaN vector. Qdrant 1.19 does over gRPC, and Qdrant 1.21 does not."""
    try:
        insert_corrupt_point(make_location, index, chunk, np.full(tiny_models.DIMENSION, np.nan, np.float32))
    except grpc.RpcError as error:
        if "must be finite" not in error.details():
            raise
        return False
    return True


@stores.all_stores
def test_every_kind_of_fault_is_found_and_repaired(make_location, index, embedder, other):
    documents = []
    for number in range(300):
        title = "sea" if number % 2 else ""
        documents.append(Document(f"{number:03}", f"{tiny_models.make_text(4, number)} {number}", title))
    index.add(documents)
    initial_result = vecpact.audit(index)
    assert initial_result.left == 0
    assert initial_result.embedded + initial_result.tagged == 300
    assert vecpact.audit(index, reembed=True).embedded == 300

    chunks = stores.read_chunks(index)
    edited_text = "x" + chunks[4].payload["text"][1:-1] + "x"
    foreign_vector = other.embed([chunks[298].payload["text"]]).vectors[0].round(4)  # rounding removes the tag
    insert_corrupt_point(make_location, index, chunks[2], np.zeros(tiny_models.DIMENSION, np.float32))
    insert_corrupt_point(make_location, index, chunks[3], None)
    insert_corrupt_point(make_location, index, chunks[4], chunks[4].vector, text=edited_text)
    insert_corrupt_point(make_location, index, chunks[298], foreign_vector)
    expected_faults = {"002": "zero", "003": "missing", "004": "stale", "298": "foreign"}
    if try_insert_nan(make_location, index, chunks[1]):
        expected_faults["001"] = "nan"

    assert {fault.document: fault.kind for fault in vecpact.audit(index).faults} == expected_faults
    kinds_without_model = set(expected_faults.values()) - {"stale", "foreign"}
    assert {fault.kind for fault in vecpact.audit(index, sample=0).faults} == kinds_without_model
    if "001" in expected_faults and make_location.kind != "rest":
        assert "001" not in [hit.id for hit in index.search("red fox")]

    payloads = [chunk.payload for chunk in stores.read_chunks(index)]
    assert vecpact.audit(index, repair=True).repaired == len(expected_faults)
    assert vecpact.audit(index).left == 0
    assert [chunk.payload for chunk in stores.read_chunks(index)] == payloads
    stores.assert_embedded(index, embedder)


def test_audit_command_exits_with_3_while_faults_remain(cli, embedder):
    with Index.create("kb", embedder.contract) as index:  # without a model, it accepts the declared contract
        index.add_vectors(["a", "b"], np.ones((2, tiny_models.DIMENSION)), contract=index.contract, texts=["hi", ""])
    Index.open("kb", embedder).close()

    assert cli("audit", "kb", "--json", status=3).json["counts"]["foreign"] == 1
    assert "1 repaired" in cli("audit", "kb", "--repair").stdout
    cli("audit", "kb")


def test_audit_command_embeds_every_text_only_with_reembed(cli, embedder):
    with Index.create("kb", embedder) as index:
        index.add([Document(str(number), tiny_models.make_text(4, number)) for number in range(50)])

    assert "50 points read, 18 verified by tag, 32 re-embedded" in cli("audit", "kb").stdout
    assert cli("audit", "kb", "--reembed", "--json").json["embedded"] == 50


def test_audit_fails_if_the_model_cannot_be_loaded(cli, embedder, monkeypatch):
    monkeypatch.setattr(embedder, "bundle", None)
    with Index.create("kb", embedder) as index:
        index.add([Document("a", "hi")])

    assert "Pass --model" in cli("audit", "kb", status=1).stderr
    with pytest.raises(vecpact.InputError), Index.open("kb") as index:
        vecpact.audit(index)


def test_contract_only_index_passes_only_with_a_sample_of_zero(cli, contract):
    with Index.create("kb", contract) as index:
        index.add_vectors(["a"], [[1, 2, 3]], contract=contract, texts=["red fox"])

    assert "1 not checked" in cli("audit", "kb", status=3).stdout
    cli("audit", "kb", "--sample", 0)


def test_audit_accepts_a_location(index):
    index.add([Document("a", "red fox")])
    index.close()

    assert vecpact.audit(str(index.store.location)).embedded == 1
