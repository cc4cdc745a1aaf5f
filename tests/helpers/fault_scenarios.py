"""Fault injection: writers insert, edit and delete between the store calls of a migration that is killed repeatedly.

`python -m helpers.fault_scenarios INDEX_DIRECTORY SEED` resumes the scenario and kills itself with SIGKILL.
"""

import json
import os
import random
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import vecpact
from vecpact import Document, Index, Migration
from vecpact.index.handle import IndexHandle
from vecpact.index.state import Phase

from helpers.fake_embedder import FakeEmbedder

OLD = FakeEmbedder("old")
NEW = FakeEmbedder("new", 24)
THIRD = FakeEmbedder("third", 16)
EMBEDDERS = [OLD, NEW, THIRD]
FINAL_DIMENSION = 12

# Each step is a method of Migration and its keyword arguments.
CUTOVER = ("cutover", {"force": True})
ROLLBACK = ("rollback", {})
FINISH = ("finish", {})
STEPS = [
    *[("run", {"embedder": NEW}), CUTOVER, ROLLBACK, CUTOVER, FINISH],
    *[("run", {"embedder": THIRD}), CUTOVER, ROLLBACK, FINISH],  # abandoned
    *[("run", {"embedder": OLD}), CUTOVER, FINISH],  # reuses a vector name that was dropped
    *[("run", {"dim": FINAL_DIMENSION}), CUTOVER, FINISH],
]
INTERCEPTED_METHODS = ("scroll_page", "_write_vectors", "write_metadata", "add_vector", "drop_vector", "count_points")

DOCUMENT_COUNT = 40
INITIAL_DOCUMENT_COUNT = 30
MAX_ATTEMPTS = 1000
KILL_PROBABILITY = 0.05
WRITE_PROBABILITY = 0.35
DELETE_PROBABILITY = 0.25


class SimulatedKill(BaseException):
    pass


class Scenario:
    """Runs STEPS with injected faults, and checks the index after each attempt.

    `open_index(embedders)` returns a new client of the index.
    """

    def __init__(self, open_index, seed):
        self.open_index = open_index
        self.rng = random.Random(seed)
        # The texts that each document may have, where None means absent. An acknowledged write leaves only one.
        self.allowed_texts = {}
        self.step_index = 0
        self.kill_count = 0
        self.acknowledged_count = 0
        self.is_writing = False
        self.is_killed = False
        self.are_writers_upgraded = False  # whether only the writer that has all models is used
        self.writers = [open_index(EMBEDDERS), self.open_single_model_writer()]

    def run(self):
        while len(self.allowed_texts) < INITIAL_DOCUMENT_COUNT:
            self.write_random_change()

        for _ in range(MAX_ATTEMPTS):
            if self.step_index == len(STEPS):
                self.check_index(is_complete=True)
                return
            self.try_step(*STEPS[self.step_index])
            self.check_index()
        raise AssertionError(f"step {self.step_index} did not complete in {MAX_ATTEMPTS} attempts")

    def open_single_model_writer(self):
        """Return a client that has only the model that is active now."""
        return self.open_index([get_embedder(self.open_index(None).contract)])

    def write_random_change(self):
        writer = self.writers[0] if self.are_writers_upgraded else self.rng.choice(self.writers)
        document_id = str(self.rng.randrange(DOCUMENT_COUNT))
        is_delete = self.rng.random() < DELETE_PROBABILITY
        text = None if is_delete else f"d{document_id} v{self.rng.randrange(10**9)}"

        self.allowed_texts.setdefault(document_id, [None]).append(text)
        self.save_journal()
        try:
            if is_delete:
                writer.delete([document_id])
            else:
                writer.add([Document(document_id, text)])
        except vecpact.VecpactError:
            return

        self.allowed_texts[document_id] = [text]
        self.acknowledged_count += 1
        self.save_journal()

    def save_journal(self):
        """A simulated kill leaves this object in memory, so nothing has to be saved."""

    def kill_migration(self):
        self.is_killed = True  # every later store call raises too, so that no `finally` block reaches the store
        raise SimulatedKill

    def inject_faults(self):
        if self.is_writing or threading.current_thread() is not threading.main_thread():
            return
        if self.is_killed or self.rng.random() < KILL_PROBABILITY:
            self.kill_migration()

        self.is_writing = True
        try:
            while self.rng.random() < WRITE_PROBABILITY:
                self.write_random_change()
        finally:
            self.is_writing = False

    def wrap_with_faults(self, method):
        def call_with_faults(*args, **kwargs):
            self.inject_faults()
            result = method(*args, **kwargs)
            self.inject_faults()
            return result

        return call_with_faults

    @contextmanager
    def patch_store(self, store):
        with ExitStack() as patches:
            for name in INTERCEPTED_METHODS:
                patches.enter_context(mock.patch.object(store, name, self.wrap_with_faults(getattr(store, name))))
            if not store.is_directory:  # a killed process does not release its lock on the server
                lock = store.collection_lock
                release = lock.release
                patches.enter_context(mock.patch.object(lock, "release", lambda: self.is_killed or release()))
            yield

    def try_step(self, method_name, arguments):
        index = self.open_index(EMBEDDERS)
        migration = Migration(index)
        try:
            with self.patch_store(index.store):
                if self.are_writers_upgraded and method_name != "run" and index.states.state.phase != Phase.FINISHING:
                    migration.run()
                getattr(migration, method_name)(**arguments)
        except SimulatedKill:
            self.kill_count += 1
        except vecpact.Refused:
            self.are_writers_upgraded = True  # the operator gives every writer both models
        else:
            self.step_index += 1
            self.are_writers_upgraded = False
            self.save_journal()

        if self.is_killed and not index.store.is_directory:
            index.store.unlock()
        self.is_killed = False

        # The two initial writers are kept, and so is the newest of the later ones.
        initial_writers = self.writers[:2]
        later_writers = self.writers[2:]
        self.writers = [*initial_writers, *later_writers[-1:], self.open_single_model_writer()]

    def check_index(self, is_complete=False):
        index = self.writers[0]
        state = index.states.refresh()

        stored_texts = {}
        for point in index.store.iter_points(None, True, state.vector_names):
            stored_texts[point.payload["id"]] = point.payload["text"]
            assert_vectors_match_text(state, point)
            if is_complete:
                assert state.active.name in point.vectors

        for document_id in self.allowed_texts.keys() | stored_texts.keys():
            text = stored_texts.get(document_id)
            allowed_texts = self.allowed_texts[document_id]
            assert text in allowed_texts, f"document {document_id} is {text}, expected one of {allowed_texts}"

        if is_complete:
            assert state.phase == "steady"
            assert state.active.contract.dimension == FINAL_DIMENSION


class SigkillScenario(Scenario):
    """The scenario on an index directory, with real kills. A journal file holds its progress between processes."""

    def __init__(self, directory, seed):
        store = Index.open(directory).store
        super().__init__(lambda embedders: open_client(store, embedders), seed)

        self.journal_path = directory.with_suffix(".json")
        if self.journal_path.exists():
            journal = json.loads(self.journal_path.read_text())
            self.allowed_texts = journal["allowed_texts"]
            self.step_index = journal["step_index"]
            self.acknowledged_count = journal["acknowledged_count"]
        self.check_index()

    def save_journal(self):
        journal = {
            "allowed_texts": self.allowed_texts,
            "step_index": self.step_index,
            "acknowledged_count": self.acknowledged_count,
        }
        temporary_path = self.journal_path.with_suffix(".partial")
        temporary_path.write_text(json.dumps(journal))
        temporary_path.replace(self.journal_path)

    def kill_migration(self):
        """Send the signal after up to 10 ms, so that it can also arrive inside the storage engine."""
        threading.Timer(self.rng.random() / 100, os.kill, (os.getpid(), signal.SIGKILL)).start()


def open_client(store, embedders):
    """Return another Index on an open store. This is how a process gets a second client of an index directory."""
    index = Index(IndexHandle(store))
    if embedders:
        index.resolver.add_embedders(embedders)
    return index


def get_embedder(contract):
    embedders_by_name = {embedder.name: embedder for embedder in EMBEDDERS}
    return embedders_by_name[contract.model_revision]


def assert_vectors_match_text(state, point):
    text = point.payload["text"]
    for named_vector in state.named_vectors:
        if named_vector.name in point.vectors:
            expected = get_embedder(named_vector.contract).vector(text)[: named_vector.contract.dimension]
            cosine = point.vectors[named_vector.name] @ expected / np.linalg.norm(expected)
            assert cosine > 0.9999, f"{text} has the vector of another text"


if __name__ == "__main__":
    SigkillScenario(Path(sys.argv[1]), int(sys.argv[2])).run()
