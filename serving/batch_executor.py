"""Groups tokenized texts into batches, and runs the batches on a backend concurrently."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np

from vecpact.contract.probes import Role
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.base import EmbeddingBackend
from vecpact.serving.batching import BatchLimits, batch_by_tokens
from vecpact.serving.preprocessing import TokenizedText
from vecpact.utils.cancellation import open_cancellation_scope
from vecpact.utils.forking import ProcessLocal

_PENDING_BATCHES_PER_THREAD = 32  # bounds the memory of texts that are tokenized but not yet embedded


class BatchExecutor:
    """The thread pool of one model. Embedders that share the model share the pool, and so its concurrency limit.

    Args:
        thread_count: The number of batches that run at once. With 0, all batches run on the caller's thread.
    """

    def __init__(self, thread_count: int) -> None:
        self.is_closed = False
        self._thread_count = thread_count
        self._thread_pool = ProcessLocal(partial(ThreadPoolExecutor, thread_count))

    def embed_blocks(
        self,
        backend: EmbeddingBackend,
        blocks: Iterable[Sequence[TokenizedText]],
        role: Role,
        *,
        text_count: int,
        dimension: int,
    ) -> Vectors:
        """Embed consecutive blocks of texts. The model runs while the calling thread produces the next block.

        Args:
            backend: Runs the batches.
            blocks: The texts. Those within a block are sorted by length before they are batched.
            role: The role that the texts were tokenized for.
            text_count: The number of texts in all blocks.
            dimension: The dimension of the backend's vectors.

        Returns:
            One row for each text, in the order of the input. The rows have not been validated.
        """
        if backend.is_self_batching:
            return backend.embed_batch(list(chain.from_iterable(blocks)), role)

        vectors = np.empty((text_count, dimension), np.float32)
        pending: deque[Future[None]] = deque()

        def run_batch(rows: list[int], texts: list[TokenizedText]) -> None:
            vectors[rows] = backend.embed_batch(texts, role, low_latency=len(texts) == text_count)

        with open_cancellation_scope() as scope:
            try:
                for rows, texts in _iter_batches(blocks, backend.batch_limits):
                    # A single batch, such as a query, avoids the latency of a switch to another thread.
                    if len(texts) == text_count or not self._thread_count:
                        run_batch(rows, texts)
                        continue
                    pending.append(self._thread_pool.get().submit(scope.run, run_batch, rows, texts))
                    if len(pending) > _PENDING_BATCHES_PER_THREAD * self._thread_count:
                        pending.popleft().result()
                while pending:
                    pending.popleft().result()
            finally:
                for future in pending:
                    future.cancel()
        return vectors

    def close(self) -> None:
        """Wait for the submitted batches, and stop the threads."""
        self.is_closed = True
        if thread_pool := self._thread_pool.find():
            thread_pool.shutdown()


def _iter_batches(
    blocks: Iterable[Sequence[TokenizedText]], limits: BatchLimits
) -> Iterator[tuple[list[int], list[TokenizedText]]]:
    """Yield the texts of each batch, preceded by their row indices in the concatenation of all blocks."""
    offset = 0
    for block in blocks:
        for indices in batch_by_tokens([len(text.token_ids) for text in block], limits):
            yield [offset + index for index in indices], [block[index] for index in indices]
        offset += len(block)
