"""Two clients on one index: interleaved writes of one id, and random histories checked against a dictionary."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Migration, Sources
from vecpact.index.points import group_by_document
from vecpact.index.state import Phase

from helpers import fault_scenarios, stores
from helpers.fake_embedder import FakeEmbedder, make_sentence

EMBEDDERS = [FakeEmbedder("a"), FakeEmbedder("b", dimension=24)]
EMBEDDER_BY_NAME = {embedder.name: embedder for embedder in EMBEDDERS}
CHUNK_TOKENS = 8


class SimulatedCrash(Exception):
    pass


def create_empty_index(make_location):
    Index.create(make_location("kb"), EMBEDDERS[0], chunk_tokens=CHUNK_TOKENS).close()


def open_writers(make_location, exit_stack):
    """Open two clients. A directory can be opened only once, so its clients share one store."""
    first_writer = exit_stack.enter_context(Index.open(make_location("kb"), EMBEDDERS))
    if make_location.kind == "directory":
        return [first_writer, fault_scenarios.open_client(first_writer.store, EMBEDDERS)]
    return [first_writer, exit_stack.enter_context(Index.open(make_location("kb"), EMBEDDERS))]


@pytest.fixture
def writers(make_location):
    create_empty_index(make_location)
    with ExitStack() as exit_stack:
        yield open_writers(make_location, exit_stack)


def read_verified_texts(index):
    """Return the text of each document, after asserting that it has all its chunks, each with the right vector."""
    active_vector = index.states.refresh().active
    embedder = EMBEDDER_BY_NAME[active_vector.contract.model_revision]
    text_by_id = {}
    for document_id, chunks in group_by_document(index.store.iter_points(None, True, [active_vector.name])).items():
        for chunk in chunks:
            assert chunk.payload["chunks"] == len(chunks)
            expected = embedder.vector(chunk.payload["text"])[: active_vector.contract.dimension]
            assert chunk.vectors[active_vector.name] @ expected / np.linalg.norm(expected) > 0.9999
        text_by_id[document_id] = "".join(chunk.payload["text"] for chunk in chunks)
    return text_by_id


def add_in_threads(thread_pool, writers, document_id, texts):
    """Let each writer add its own version of one document, and wait for both."""
    futures = [
        thread_pool.submit(writer.add, [Document(document_id, text)])
        for writer, text in zip(writers, texts, strict=True)
    ]
    for future in futures:
        future.result()


@stores.all_stores
@pytest.mark.parametrize("word_counts", [(30, 5), (5, 30), (30, 15)], ids=str)
@pytest.mark.parametrize("method_name", ["upsert_points", "delete_points"])
@pytest.mark.parametrize("timing", ["before", "after"])
def test_write_between_two_steps_of_another_write_leaves_one_complete_version(
    writers, monkeypatch, word_counts, method_name, timing
):
    first_writer, second_writer = writers
    first_writer.add([Document("x", make_sentence(0, 45))])
    first_text = make_sentence(1, word_counts[0])
    second_text = make_sentence(2, word_counts[1])
    original_method = getattr(first_writer.store, method_name)

    def interleave_second_write(argument):
        monkeypatch.setattr(first_writer.store, method_name, original_method)
        if timing == "before":
            second_writer.add([Document("x", second_text)])
        original_method(argument)
        if timing == "after":
            second_writer.add([Document("x", second_text)])

    monkeypatch.setattr(first_writer.store, method_name, interleave_second_write)
    first_writer.add([Document("x", first_text)])

    assert getattr(first_writer.store, method_name) == original_method, "the second write did not run"
    assert read_verified_texts(first_writer)["x"] in (first_text, second_text)


@stores.collection_stores
def test_write_between_two_requests_of_one_document_leaves_one_complete_version(writers, monkeypatch):
    first_writer, second_writer = writers
    first_text = make_sentence(1, 30)
    second_text = make_sentence(2, 30)
    monkeypatch.setattr("vecpact.index.stores.transports._MAX_REQUEST_CHARACTERS", 1)  # one request for each chunk
    transport_class = type(first_writer.store.transport)
    original_upsert = transport_class.upsert
    pending_documents = [Document("x", second_text)]

    def upsert_then_interleave(transport, points):
        is_applied = original_upsert(transport, points)
        if pending_documents:
            second_writer.add([pending_documents.pop()])
        return is_applied

    monkeypatch.setattr(transport_class, "upsert", upsert_then_interleave)
    first_writer.add([Document("x", first_text)])

    assert read_verified_texts(first_writer)["x"] in (first_text, second_text)


@stores.parametrize_stores("server")
def test_document_on_several_shards_is_read_back_in_full(make_location):
    with Index.create(make_location("kb"), EMBEDDERS[0], chunk_tokens=CHUNK_TOKENS, shards=2) as index:
        index.add([Document("long", make_sentence(1, 30)), Document("short", "cat")])
        points = list(index.store.iter_points(None, True))
        assert index.store.find_split_documents(points) == {"long"}


@stores.parametrize_stores("directory", "server")
def test_concurrent_writers_leave_one_complete_version_of_each_document(writers):
    texts = [make_sentence(1, 30), make_sentence(2, 5)]
    with ThreadPoolExecutor(2) as thread_pool:
        for number in range(30):
            add_in_threads(thread_pool, writers, str(number), texts)

    text_by_id = read_verified_texts(writers[0])
    assert len(text_by_id) == 30
    assert set(text_by_id.values()) <= set(texts)


@stores.all_stores
def test_audit_reports_a_document_with_chunks_of_two_versions(writers, monkeypatch):
    index = writers[0]
    index.add([Document("x", make_sentence(0, 30)), Document("y", make_sentence(1, 30))])
    shorter_version = Document("x", make_sentence(2, 5))
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(index.store, "delete_points", Mock(side_effect=SimulatedCrash))  # The old chunks remain.
        index.add([shorter_version])

    result = vecpact.audit(index)
    assert result.left == 1
    assert result.incomplete == ["x"]

    index.add([shorter_version])
    assert vecpact.audit(index).left == 0


class ExpectedDocument(NamedTuple):
    text: str
    file: Path | None = None


class RandomHistory:
    """Applies random operations to an index, and the same operations to a dictionary."""

    def __init__(self, make_location, exit_stack, directory, seed):
        self.make_location = make_location
        self.exit_stack = exit_stack
        self.rng = random.Random(seed)
        self.records_by_file = {directory / "one.jsonl": {}, directory / "two.jsonl": {}}
        self.expected_documents = {}
        self.writers = open_writers(make_location, exit_stack)

    def run(self, step_count):
        weight_by_operation = {
            self.add_documents: 2,
            self.add_concurrently: 1,
            self.delete_documents: 1,
            self.ingest_and_prune: 2,
            self.advance_migration: 3,
            self.restart_writers: 1,
        }
        operations = self.rng.choices(list(weight_by_operation), weight_by_operation.values(), k=step_count)
        for step, operation in enumerate(operations):
            operation()
            expected_texts = {document_id: document.text for document_id, document in self.expected_documents.items()}
            assert read_verified_texts(self.choose_writer()) == expected_texts, (step, operation.__name__)
        assert vecpact.audit(self.writers[0]).left == 0

    def add_documents(self):
        documents = [Document(document_id, self.make_text()) for document_id in self.choose_ids(3)]
        self.choose_writer().add(documents)
        for document in documents:
            self.expected_documents[document.id] = ExpectedDocument(document.text)

    def add_concurrently(self):
        (document_id,) = self.choose_ids(1)
        texts = [self.make_text(), self.make_text()]
        thread_count = 1 if self.make_location.kind == "local" else 2  # qdrant-client's local mode is not thread-safe.
        with ThreadPoolExecutor(thread_count) as thread_pool:
            add_in_threads(thread_pool, self.writers, document_id, texts)

        stored_text = read_verified_texts(self.writers[0])[document_id]
        assert stored_text in texts
        self.expected_documents[document_id] = ExpectedDocument(stored_text)

    def delete_documents(self):
        document_ids = self.choose_ids(2)
        assert self.choose_writer().delete(document_ids) == len(self.expected_documents.keys() & document_ids)
        for document_id in document_ids:
            self.expected_documents.pop(document_id, None)

    def ingest_and_prune(self):
        file = self.rng.choice(list(self.records_by_file))
        text_by_id = self.rewrite_file(file)
        replace = self.rng.random() < 0.3
        report = self.choose_writer().ingest(Sources(file), prune=True, replace=replace)

        for document_id, document in list(self.expected_documents.items()):
            if document.file == file and document_id not in text_by_id:
                del self.expected_documents[document_id]

        rejected_ids = set()
        for document_id, text in text_by_id.items():
            stored_document = self.expected_documents.get(document_id)
            if stored_document is None or stored_document.file == file or replace:
                self.expected_documents[document_id] = ExpectedDocument(text, file)
            else:
                rejected_ids.add(document_id)
        assert {problem.id for problem in report.problems} == rejected_ids

    def advance_migration(self):
        index = self.choose_writer()
        migration = Migration(index)
        state = index.states.refresh()
        finish_probability = 0.6 if state.phase == Phase.CUT_OVER else 0.2

        if state.phase == Phase.IDLE:
            contract = state.active.contract
            if contract.dimension > 16 and self.rng.random() < 0.4:
                migration.run(dim=16)
            else:
                migration.run(EMBEDDER_BY_NAME["b" if contract.model_revision == "a" else "a"])
        elif self.rng.random() < finish_probability:
            migration.finish()
        elif state.phase == Phase.CUT_OVER:
            migration.rollback()
        else:
            migration.cutover(force=True)

    def restart_writers(self):
        self.exit_stack.close()
        self.writers = open_writers(self.make_location, self.exit_stack)

    def rewrite_file(self, file):
        """Write four random records to `file`. An id that it already had keeps its text."""
        old_texts = self.records_by_file[file]
        text_by_id = {document_id: old_texts.get(document_id) or self.make_text() for document_id in self.choose_ids(4)}
        lines = [json.dumps({"id": document_id, "text": text}) + "\n" for document_id, text in text_by_id.items()]
        file.write_text("".join(lines))
        self.records_by_file[file] = text_by_id
        return text_by_id

    def make_text(self):
        return make_sentence(self.rng.randrange(10**6), self.rng.choice([3, 12, 30]))

    def choose_ids(self, count):
        return self.rng.sample([f"d{number}" for number in range(12)], count)

    def choose_writer(self):
        return self.rng.choice(self.writers)


@stores.parametrize_stores("directory", "local", "server")
@pytest.mark.parametrize("seed", range(3))
def test_random_history_matches_a_dictionary(make_location, tmp_path, seed):
    create_empty_index(make_location)
    with ExitStack() as exit_stack:
        RandomHistory(make_location, exit_stack, tmp_path, seed).run(60)


def test_random_history_with_frequent_hnsw_builds_matches_a_dictionary(make_location, tmp_path, monkeypatch):
    monkeypatch.setattr("vecpact.index.stores.edge_files.HNSW_MIN_POINTS", 8)
    monkeypatch.setattr("vecpact.index.stores.edge._CHANGES_PER_OPTIMIZATION", 8)
    create_empty_index(make_location)
    with ExitStack() as exit_stack:
        history = RandomHistory(make_location, exit_stack, tmp_path, seed=3)
        history.run(60)
        assert history.writers[0].store.count_indexed_vectors() > 0
