"""A backend that combines the texts of concurrent callers into shared batches."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, override

import numpy as np

from vecpact.contract.errors import InputError, InvalidVector, OverloadedError
from vecpact.contract.probes import Role
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.base import EmbeddingBackend
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TokenizedText
from vecpact.utils.forking import ForkGuard

_MAX_QUERY_TOKENS = 128  # a request of at most this many tokens counts as a query, whatever its role
_LOOKAHEAD_TEXTS = 256  # each batch is selected from this many texts at the front of a queue


@dataclass(eq=False)
class _PendingRequest:
    texts: Sequence[TokenizedText]
    role: Role
    vectors: Vectors
    remaining_count: int
    future: Future[Vectors] = field(default_factory=Future)


class _QueuedText(NamedTuple):
    request: _PendingRequest
    row: int


class SchedulerBackend(EmbeddingBackend):
    """Queues texts and runs them on another backend.

    Queries and bulk requests have separate queues with their own threads, so a query never waits behind a bulk
    request. Media bypass the queues.

    Args:
        inner: The backend that runs the batches. Closing the scheduler does not close it.
        dimension: The dimension of its vectors.
        max_queue: A queue with this many waiting texts rejects further requests.
        observe_batch_size: Called with the number of texts in each batch.
    """

    is_self_batching = True

    def __init__(
        self,
        inner: EmbeddingBackend,
        dimension: int,
        max_queue: int,
        observe_batch_size: Callable[[int], None] | None = None,
    ) -> None:
        self.batch_limits = inner.batch_limits
        self.max_concurrent_batches = inner.max_concurrent_batches
        self.max_media_bytes = inner.max_media_bytes
        self.media_unavailable_reason = inner.media_unavailable_reason
        self._inner = inner
        self._dimension = dimension
        self._fork_guard = ForkGuard("the request queue")
        self._fork_guard.check()
        self._query_queue = _RequestQueue(inner, max_queue, observe_batch_size)
        self._bulk_queue = _RequestQueue(inner, max_queue, observe_batch_size)

    def count_waiting(self) -> int:
        """Return the number of texts in both queues."""
        return self._query_queue.count_waiting() + self._bulk_queue.count_waiting()

    def submit(self, texts: Sequence[TokenizedText], role: Role) -> Future[Vectors]:
        """Queue a request.

        Args:
            texts: The texts, which may span several batches.
            role: The role that they were tokenized for.

        Returns:
            A future of the vectors. They are not validated, so that one caller's invalid row fails no other caller.
            Cancelling the future removes the waiting texts from the queue.

        Raises:
            OverloadedError: If the queue is full.
        """
        self._fork_guard.check()
        vectors = np.empty((len(texts), self._dimension), np.float32)
        request = _PendingRequest(texts, role, vectors, remaining_count=len(texts))
        if not texts:
            request.future.set_result(vectors)

        token_count = sum(len(text.token_ids) for text in texts)
        is_query = token_count <= _MAX_QUERY_TOKENS or (role == "query" and len(texts) == 1)
        queue = self._query_queue if is_query else self._bulk_queue
        queue.put(request)
        return request.future

    @override
    def embed_batch(self, texts: Sequence[TokenizedText], role: Role, *, low_latency: bool = False) -> Vectors:
        return self.submit(texts, role).result()

    @override
    def embed_media(self, span: Media) -> MediaEmbedding:
        return self._inner.embed_media(span)

    @override
    def check_available(self) -> None:
        self._inner.check_available()

    @override
    def close(self) -> None:
        """Embed the waiting texts, and then stop the threads."""
        self._query_queue.close()
        self._bulk_queue.close()


class _RequestQueue:
    """A queue of texts, and one worker thread for each batch that the backend can run at once."""

    def __init__(
        self, backend: EmbeddingBackend, max_size: int, observe_batch_size: Callable[[int], None] | None
    ) -> None:
        self._backend = backend
        self._max_size = max_size
        self._observe_batch_size = observe_batch_size
        self._condition = threading.Condition()
        self._waiting: deque[_QueuedText] = deque()
        self._running_batch_count = 0
        self._is_closed = False
        self._workers = [
            threading.Thread(target=self._run_worker, daemon=True)
            for _ in range(max(1, backend.max_concurrent_batches))
        ]
        for worker in self._workers:
            worker.start()

    def count_waiting(self) -> int:
        return len(self._waiting)

    def put(self, request: _PendingRequest) -> None:
        rows_longest_first = sorted(range(len(request.texts)), key=lambda row: -len(request.texts[row].token_ids))
        with self._condition:
            if len(self._waiting) >= self._max_size:
                raise OverloadedError(f"{len(self._waiting)} texts are already waiting. Try again shortly.")
            self._waiting.extend(_QueuedText(request, row) for row in rows_longest_first)
            self._condition.notify_all()
        request.future.add_done_callback(lambda _: self._remove_unfinished(request))

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for worker in self._workers:
            worker.join()

    def _remove_unfinished(self, request: _PendingRequest) -> None:
        """Remove the remaining texts of a request that failed or was cancelled."""
        if request.remaining_count:
            with self._condition:
                self._waiting = deque(entry for entry in self._waiting if entry.request is not request)

    def _run_worker(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                batch = self._pop_batch()
                low_latency = not self._waiting and not self._running_batch_count
                self._running_batch_count += 1

            self._run_batch(batch, low_latency)
            if self._observe_batch_size:
                self._observe_batch_size(len(batch))
            with self._condition:
                self._running_batch_count -= 1

    def _pop_batch(self) -> list[_QueuedText]:
        """Remove the oldest text, and the texts of its role that are closest in length, which minimizes padding."""
        entries = list(islice(self._waiting, _LOOKAHEAD_TEXTS))
        lengths = [len(request.texts[row].token_ids) for request, row in entries]
        role = entries[0].request.role

        candidates = [index for index, entry in enumerate(entries) if entry.request.role == role]
        candidates.sort(key=lambda index: abs(lengths[index] - lengths[0]))
        batch_size = self._backend.batch_limits.count_fitting([lengths[index] for index in candidates])
        selected = candidates[:batch_size]

        for index in sorted(selected, reverse=True):
            del self._waiting[index]
        return [entries[index] for index in selected]

    def _run_batch(self, batch: list[_QueuedText], low_latency: bool) -> None:
        requests = list(dict.fromkeys(entry.request for entry in batch))  # distinct, in order
        texts = [request.texts[row] for request, row in batch]
        try:
            vectors = self._backend.embed_batch(texts, requests[0].role, low_latency=low_latency)
        except Exception as error:  # the futures raise it in the callers
            # One caller's text can cause these errors, so each request is repeated separately.
            should_isolate = len(requests) > 1 and isinstance(error, InputError | InvalidVector)
            for request in requests:
                if should_isolate:
                    self._run_batch([entry for entry in batch if entry.request is request], low_latency)
                else:
                    with suppress(InvalidStateError):  # it has already failed or been cancelled
                        request.future.set_exception(error)
            return

        with self._condition:
            for (request, row), vector in zip(batch, vectors, strict=True):
                request.vectors[row] = vector
                request.remaining_count -= 1
        for request in requests:
            if not request.remaining_count:
                with suppress(InvalidStateError):
                    request.future.set_result(request.vectors)
