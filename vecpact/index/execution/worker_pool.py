"""A pool of workers on Ray Data, which distributes the items and repeats an item whose worker has died."""

import logging
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import ray
import ray.data
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.queue import Queue

from vecpact.contract.errors import UnavailableError, VecpactError, format_value
from vecpact.index.execution.cluster import Cluster, WorkerAllocation, allocate_workers
from vecpact.index.execution.worker import RESULT_COLUMN, TASK_COLUMN, AttemptCounter, Worker, WorkerTask
from vecpact.index.execution.worker_job import WorkerJob

logger = logging.getLogger("vecpact")

_WORKER_START_TIMEOUT_SECONDS = 1800
_MAX_PENDING_ITEMS_PER_WORKER = 3
_MAX_RAY_ERROR_LENGTH = 300


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to a Ray cluster for the block. If the caller is already connected, use that connection and keep it.

    Raises:
        UnavailableError: If the connection fails.
    """
    if ray.is_initialized():
        yield
        return

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ConnectionError, RuntimeError) as error:
        cause = format_value(str(error), _MAX_RAY_ERROR_LENGTH)
        raise UnavailableError(f"the connection to Ray at {address} failed: {cause}") from error
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # WorkerPool reports a failure itself, in one line.
    try:
        yield
    finally:
        ray.shutdown()


class WorkerPool[Item, Planned, Embedded, Result]:
    """Streams items through a Ray Data pipeline: a queue, one task that reads it, and a pool of `Worker` actors."""

    def __init__(self, cluster: Cluster, job: WorkerJob[Item, Planned, Embedded, Result]) -> None:
        allocation = allocate_workers(cluster, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        logger.info("Starting %d workers on Ray", allocation.worker_count)
        self._max_pending_count = _MAX_PENDING_ITEMS_PER_WORKER * allocation.worker_count
        self._pending_count = 0

        # An item that was taken from the queue cannot be read again. The queues, their reader and the counter
        # therefore run on the driver's node, where the loss of a worker node does not affect them.
        self._driver_node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor_options = {"num_cpus": 0, "label_selector": self._driver_node_selector}
        self._task_queue = Queue(actor_options=actor_options)
        self._startup_errors = Queue(actor_options=actor_options)
        self._attempt_counter = ray.remote(AttemptCounter).options(**actor_options).remote()

        dataset = self._build_dataset(job, allocation, cluster.gpus)
        self._result_batches = iter(dataset.iter_batches(batch_size=None, prefetch_batches=0))

    def process_items(self, items: Iterable[object]) -> Iterator[object]:
        """Send `items` to the workers, a bounded number at a time, and yield their results in any order.

        Raises:
            VecpactError: If a worker could not start, a stage raised it, or Ray failed.
            OSError: If a worker or a stage raised it.
        """
        try:
            for item_index, item in enumerate(items):
                self._task_queue.put(pickle.dumps(WorkerTask(item_index, pickle.dumps(item))))
                self._pending_count += 1
                yield from self._receive_results(self._max_pending_count)
            self._task_queue.put(None)
            yield from self._receive_results(max_pending_count=0)
        except RayError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            raise self._build_error(format_value(last_line, _MAX_RAY_ERROR_LENGTH)) from error

    def close(self) -> None:
        """Stop the workers and the helper actors."""
        self._result_batches.close()
        self._task_queue.shutdown(force=True)
        self._startup_errors.shutdown(force=True)
        ray.kill(self._attempt_counter)

    def _build_dataset(
        self, job: WorkerJob[Item, Planned, Embedded, Result], allocation: WorkerAllocation, gpus_per_worker: float
    ) -> ray.data.Dataset:
        seed_dataset = ray.data.from_items([0])  # Its one row starts one `_read_tasks` task.
        data_context = seed_dataset.context
        data_context.target_max_block_size = 1  # Each item becomes a block, and is forwarded without buffering.
        # Every worker verifies its embedders before any worker writes.
        data_context.wait_for_min_actors_s = _WORKER_START_TIMEOUT_SECONDS
        data_context.enable_progress_bars = False
        data_context.print_on_execution_start = False

        tasks = seed_dataset.map_batches(
            _read_tasks,
            fn_args=(self._task_queue, self._attempt_counter),
            batch_size=None,
            num_cpus=0,
            label_selector=self._driver_node_selector,
        )
        return tasks.map_batches(
            Worker,
            fn_constructor_args=(job, self._startup_errors, self._attempt_counter),
            compute=ray.data.ActorPoolStrategy(size=allocation.worker_count, max_tasks_in_flight_per_actor=1),
            batch_size=None,
            num_cpus=allocation.cpus_per_worker,
            num_gpus=gpus_per_worker,
        )

    def _receive_results(self, max_pending_count: int) -> Iterator[object]:
        """Yield results until at most `max_pending_count` items are pending."""
        while self._pending_count > max_pending_count:
            batch = next(self._result_batches, None)
            if batch is None:
                raise self._build_error(f"the workers stopped with {self._pending_count} batches pending")
            for pickled_result in batch[RESULT_COLUMN]:
                result = pickle.loads(pickled_result)
                if isinstance(result, Exception):
                    raise result
                self._pending_count -= 1
                yield result

    def _build_error(self, cause: str) -> Exception:
        """Return the error of a worker that could not start, if there is one, or else a generic error."""
        if not self._startup_errors.empty():
            startup_error: Exception = self._startup_errors.get()
            return startup_error
        return VecpactError(f"the run on Ray failed: {cause}. The stored data is kept; run the command again.")


def _read_tasks(
    _seed_batch: object, task_queue: Queue, attempt_counter: ActorHandle[AttemptCounter]
) -> Iterator[dict[str, list[bytes]]]:
    """Yield a one-row batch for each task in the queue, until it delivers None."""
    if ray.get(attempt_counter.count_attempt.remote("reader")) > 1:
        raise RuntimeError("the process that reads the input has died")
    for pickled_task in iter(task_queue.get, None):
        yield {TASK_COLUMN: [pickled_task]}
