"""Execution of stages on a Ray cluster."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, override

from vecpact.index.context import IndexContext
from vecpact.index.execution.cluster import Cluster
from vecpact.index.execution.stages import Executor, Stages
from vecpact.index.execution.worker_job import WorkerJob


class RayExecutor(Executor):
    """Distributes work items to the workers of a Ray cluster.

    For an index with a URL, the workers run all three stages. Only one process can open a directory, so for any other
    index the workers embed, and this process plans and writes.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @override
    def run[Item, Planned, Embedded, Result](
        self, stages: Stages[Item, Planned, Embedded, Result], context: IndexContext, items: Iterable[Item]
    ) -> Iterator[Result]:
        job = WorkerJob.create(stages, context, uses_gpu=bool(self._cluster.gpus))
        if job.runs_all_stages:
            yield from self._run_on_workers(job, iter(items))
            return

        planned_items = map(partial(stages.plan, context), items)
        with closing(self._run_on_workers(job, planned_items)) as embedded_items:
            for embedded_item in embedded_items:
                yield stages.write(context, embedded_item)

    def _run_on_workers[Item, Planned, Embedded, Result](
        self, job: WorkerJob[Item, Planned, Embedded, Result], items: Iterator[Item] | Iterator[Planned]
    ) -> Generator[Any]:
        """Yield a `Result` for each `Item`, or an `Embedded` for each `Planned` if the workers only embed."""
        first_items = list(islice(items, 1))
        if not first_items:  # Importing Ray and starting workers is slow, so skip both if there is no work.
            return

        from vecpact.index.execution.worker_pool import WorkerPool, connect_to_ray

        with connect_to_ray(self._cluster.address), closing(WorkerPool(self._cluster, job)) as pool:
            yield from pool.process_items(chain(first_items, items))
