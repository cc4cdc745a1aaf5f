"""The actors that run on the nodes of a Ray cluster. A worker must satisfy the contract like any other client."""

import pickle
import socket
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import ray
from ray.actor import ActorHandle
from ray.util.queue import Queue

from vecpact.contract.errors import InputError, VecpactError
from vecpact.contract.fingerprint import Contract
from vecpact.index.context import IndexContext
from vecpact.index.execution.worker_job import WorkerJob
from vecpact.index.handle import open_handle
from vecpact.index.matching import can_derive_vector
from vecpact.index.named_vector import NamedVector
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state_repository import FixedStateRepository
from vecpact.index.validation import build_index_mismatch_error
from vecpact.serving.bundle import Bundle, is_bundle_directory
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.loading import load_matching_contract
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.registry import parse_runtime_device
from vecpact.utils.settings import get_cache_directory

# The columns of the Ray Data batches that a worker receives and returns. Their values are pickled.
TASK_COLUMN = "task"
RESULT_COLUMN = "result"

_MAX_ATTEMPTS = 4


class WorkerTask(NamedTuple):
    """One work item. It is pickled separately, so that an attempt is counted even if unpickling kills the worker."""

    item_index: int
    pickled_item: bytes


class AttemptCounter:
    """A Ray actor that counts how often each task has started. Ray Data itself repeats a task without limit."""

    def __init__(self) -> None:
        self._attempt_counts: Counter[int | str] = Counter()

    def count_attempt(self, task_id: int | str) -> int:
        """Count one more attempt of a task, and return the total."""
        self._attempt_counts[task_id] += 1
        return self._attempt_counts[task_id]


class Worker:
    """A Ray Data actor that loads and verifies the embedders of a job, and then runs its stages on each item."""

    def __init__(
        self,
        job: WorkerJob[object, object, object, object],
        startup_errors: Queue,
        attempt_counter: ActorHandle[AttemptCounter],
    ) -> None:
        self._job = job
        self._attempt_counter = attempt_counter
        self._context: IndexContext | None = None  # None if the worker only embeds.
        try:
            if job.runs_all_stages:
                self._context = IndexContext.from_handle(open_handle(job.location))
                self._resolver = self._context.resolver
            else:
                self._resolver = EmbedderResolver(FixedStateRepository(job.state, job.location, job.base_directory))
            self._check_same_index()
            self._load_embedders()
        except (VecpactError, OSError) as error:
            # Ray forwards only the text of an error from a constructor, and the driver needs its type.
            startup_errors.put(_add_hostname(error))
            raise

    def __call__(self, batch: Mapping[str, Iterable[bytes]]) -> dict[str, list[bytes]]:
        """Return the result of each task in `batch`, or the error that the driver must raise for it."""
        results = [self._process_task(pickle.loads(pickled_task)) for pickled_task in batch[TASK_COLUMN]]
        return {RESULT_COLUMN: [pickle.dumps(result) for result in results]}

    def _process_task(self, task: WorkerTask) -> object:
        if ray.get(self._attempt_counter.count_attempt.remote(task.item_index)) > _MAX_ATTEMPTS:
            return VecpactError(
                f"{_MAX_ATTEMPTS} workers on Ray died on the same batch. The stored data is kept. Check whether the "
                "workers have enough memory."
            )

        item = pickle.loads(task.pickled_item)
        try:
            return self._run_stages(item)
        except (VecpactError, OSError) as error:
            return _add_hostname(error)

    def _run_stages(self, item: object) -> object:
        stages = self._job.stages
        if self._context is None:
            return stages.embed(self._resolver, item)
        planned_item = stages.plan(self._context, item)
        embedded_item = stages.embed(self._resolver, planned_item)
        return stages.write(self._context, embedded_item)

    def _check_same_index(self) -> None:
        if self._resolver.states.state.id != self._job.state.id:
            raise VecpactError(
                f"{self._job.location} is a different index on this node. Use a URL that reaches the same server from "
                "every node."
            )

    def _load_embedders(self) -> None:
        """Load and verify an embedder for each vector, the largest dimension first so that it can serve the other."""
        named_vectors = sorted(
            self._job.stages.named_vectors, key=lambda named_vector: named_vector.contract.dimension, reverse=True
        )
        for named_vector in named_vectors:
            if not any(can_derive_vector(embedder, named_vector) for embedder in self._resolver.provided_embedders):
                self._resolver.add_embedders(self._load_embedder(named_vector))
            self._resolver.get_embedder(self._resolver.states.state, named_vector)  # Verifies the index's probes.

    def _load_embedder(self, named_vector: NamedVector) -> Embedder:
        job = self._job
        path = get_cache_directory() / job.bundle_paths[named_vector.name]
        if not is_bundle_directory(path):
            raise InputError(f"there is no bundle at {path}. Copy it to that path on every node.")

        bundle = Bundle.open(path)
        preferred_contracts = [
            contract for contract in named_vector.accepted_contracts if _is_gpu_contract(contract) == job.uses_gpu
        ]
        dimension = min(named_vector.contract.dimension, bundle.dimension)
        embedder = load_matching_contract(bundle, preferred_contracts, LoadOptions(dim=dimension))

        if job.uses_gpu and not _is_gpu_contract(embedder.contract):
            raise VecpactError("a GPU was requested, but no runtime on this node can use it. Check `vecpact doctor`.")
        if embedder.contract not in named_vector.accepted_contracts:
            raise build_index_mismatch_error(job.state, embedder, job.location, named_vector)
        return embedder


def _is_gpu_contract(contract: Contract) -> bool:
    return parse_runtime_device(contract.runtime_revision) == Device.CUDA


def _add_hostname(error: Exception) -> Exception:
    """Prefix the message of `error`, in place, with the name of this node."""
    error.args = (f"a worker on {socket.gethostname()}: {error}",)
    return error
