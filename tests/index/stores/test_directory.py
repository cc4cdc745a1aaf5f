"""Behavior that is specific to the embedded store."""

import uuid
from types import SimpleNamespace

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index
from vecpact.data.index_marker import STATE_FILE
from vecpact.index.points import compute_point_id
from vecpact.index.stores.edge_files import HNSW_MIN_POINTS

from helpers import tiny_models


def test_point_ids_are_uuid5():
    namespace = uuid.UUID("5d1c7a52-6f0e-4b0b-9c56-7665637061c7")
    for chunk_index in range(64):
        document_id = f"é{chunk_index}"
        expected_id = uuid.uuid5(namespace, f"{chunk_index}:{document_id}")
        assert compute_point_id(document_id, chunk_index) == str(expected_id)


def test_edited_contract_does_not_match_its_fingerprint(index):
    index.close()
    directory = index.store.directory
    tiny_models.edit_json(directory / STATE_FILE, lambda state: state["vector"]["contract"].update(dtype="float16"))

    with pytest.raises(vecpact.InputError, match="does not match its fingerprint"):
        Index.open(directory)


def test_state_file_of_another_index_is_refused(tmp_path, contract, index):
    other_directory = tmp_path / "other"
    Index.create(other_directory, contract).close()
    (other_directory / STATE_FILE).write_bytes((index.store.directory / STATE_FILE).read_bytes())

    with pytest.raises(vecpact.VecpactError, match="belong together"):
        Index.open(other_directory)


def test_hnsw_is_built_once_the_index_is_large_enough(tmp_path, contract):
    vectors = np.random.default_rng(0).normal(size=(HNSW_MIN_POINTS + 100, 3))
    ids = [str(row) for row in range(len(vectors))]

    with Index.create(tmp_path / "kb", contract) as index:
        index.add_vectors(ids[:1000], vectors[:1000], contract=contract)
        assert index.store.count_indexed_vectors() == 0

        index.add_vectors(ids[1000:], vectors[1000:], contract=contract)
        assert index.store.count_indexed_vectors() == index.count() == len(ids)

        exact_top_rows = np.argsort(-vectors[:, 0] / np.linalg.norm(vectors, axis=1))[:10]
        hits = index.search_vector([1, 0, 0], contract=contract)
        assert {int(hit.id) for hit in hits} == set(exact_top_rows)


def test_write_to_a_nearly_full_disk_is_refused_before_it_reaches_the_engine(index, monkeypatch):
    index.add([Document("a", "red fox")])
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=20 * 2**20))

    with pytest.raises(vecpact.VecpactError, match="20 MiB of space left"):
        index.add([Document("b", "blue sea")])
    assert [hit.id for hit in index.search("sea")] == ["a"]
