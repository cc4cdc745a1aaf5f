"""Execution of stages in this process."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import override

from vecpact.index.context import IndexContext
from vecpact.index.execution.stages import Executor, Stages
from vecpact.utils.cancellation import open_cancellation_scope


class LocalExecutor(Executor):
    """Embeds in a background thread, while the calling thread writes the previous item and plans the next."""

    @override
    def run[Item, Planned, Embedded, Result](
        self, stages: Stages[Item, Planned, Embedded, Result], context: IndexContext, items: Iterable[Item]
    ) -> Iterator[Result]:
        planned_items = map(partial(stages.plan, context), items)
        embedded_items = map_with_prefetch(partial(stages.embed, context.resolver), planned_items)
        return map(partial(stages.write, context), embedded_items)


def map_with_prefetch[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing one item ahead in a background thread.

    The calling thread reads `items`, so it uses one result and reads the next item while `function` runs.
    """
    thread_pool = ThreadPoolExecutor(max_workers=1)
    previous_future: Future[Result] | None = None
    try:
        with open_cancellation_scope() as scope:
            for item in items:
                future = thread_pool.submit(scope.run, function, item)
                if previous_future is not None:
                    yield previous_future.result()
                previous_future = future
            if previous_future is not None:
                yield previous_future.result()
    finally:
        thread_pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the model.
