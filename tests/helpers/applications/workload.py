"""Notes for the applications, and a thread that keeps writing and searching them."""

import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from helpers.applications.base import Note
from helpers.fake_embedder import make_sentence
from helpers.servers import wait_until

TENANTS = ("red", "blue")

# A search for a note's own text scores 1, or a little less if the application embeds metadata too. A hybrid search
# whose dense half misses the note scores at most 0.5.
_MIN_SCORE = 0.75
_PAUSE_SECONDS = 0.5
_CYCLE_TIMEOUT_SECONDS = 120


def make_note(number, revision=0):
    """Return a note that shares no word with another note or revision."""
    label = f"{number}r{revision}"
    text = f"{make_sentence(label + 'a')}.\n\n{make_sentence(label + 'b')}."
    return Note(str(uuid.UUID(int=number + 1)), text, TENANTS[number % len(TENANTS)])


def assert_best_match(matches, note):
    assert matches, f"the search for the note {note.id} found nothing"
    assert (matches[0].id, matches[0].text) == (note.id, note.text), f"expected {note} first, found {matches}"
    assert matches[0].score >= _MIN_SCORE, f"expected a score of at least {_MIN_SCORE}, found {matches[0]}"


def assert_searchable(application, note):
    assert_best_match(application.search_notes(note.text, note.tenant), note)


class Workload:
    """Adds, replaces, deletes and searches notes in a loop, and fails on the first error or wrong result.

    Attributes:
        notes: The notes whose writes were acknowledged and that were not deleted, by number.
        started_count: The number of cycles that have started.
    """

    def __init__(self, application, initial_count):
        self.application = application
        self.notes = {number: make_note(number) for number in range(initial_count)}
        self.started_count = 0
        self._completed_count = 0
        self._next_number = initial_count
        self._rng = random.Random(0)
        self._is_stopped = False
        self._wake_event = threading.Event()
        self._future = None
        application.write_notes(list(self.notes.values()))

    @contextmanager
    def run_in_background(self):
        with ThreadPoolExecutor(1) as executor:
            self._future = executor.submit(self._run_cycles)
            try:
                yield
            finally:
                self._is_stopped = True
                self._wake_event.set()
        self._future.result()

    def has_completed(self, cycle_count):
        """Return whether `cycle_count` cycles are complete, or raise the error that ended the loop."""
        if self._future.done():
            self._future.result()
        if self.started_count < cycle_count:
            self._wake_event.set()
        return self._completed_count >= cycle_count

    def _run_cycles(self):
        while not self._is_stopped:
            self.started_count += 1
            self._wake_event.clear()
            self._run_cycle()
            self._completed_count += 1
            self._wake_event.wait(_PAUSE_SECONDS)

    def _run_cycle(self):
        replaced_number, deleted_number, unchanged_number = self._rng.sample(list(self.notes), 3)
        written_notes = {
            self._next_number: make_note(self._next_number),
            replaced_number: make_note(replaced_number, revision=self.started_count),
        }
        self.application.write_notes(list(written_notes.values()))
        self.notes |= written_notes
        assert_searchable(self.application, self.notes[self._next_number])
        assert_searchable(self.application, self.notes[unchanged_number])

        self.application.delete_notes([self.notes.pop(deleted_number).id])
        self._next_number += 1


def wait_for_cycles(workloads):
    """Wait until each workload has run a complete cycle that started after this call."""
    cycle_counts = {workload: workload.started_count + 1 for workload in workloads}

    def have_all_completed():
        results = [workload.has_completed(cycle_count) for workload, cycle_count in cycle_counts.items()]
        return all(results)

    wait_until(have_all_completed, _CYCLE_TIMEOUT_SECONDS)
