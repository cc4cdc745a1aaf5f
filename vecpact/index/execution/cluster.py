"""The settings of a Ray cluster, and the division of its resources among workers."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vecpact.contract.errors import InputError, UnavailableError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.utils.dependencies import require_extra
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS

_MAX_PORT = 65535
_MAX_CPUS_PER_WORKER = 8  # With more CPUs than this, two copies of a model are faster than one.
_MIN_CPU_UTILIZATION = 0.9

# The resources of one node as Ray reports them, such as {"CPU": 16, "GPU": 2}.
NodeResources = Mapping[str, float]


@dataclass(frozen=True)
class Cluster:
    """A running Ray cluster on which an ingest or a migration embeds.

    Attributes:
        address: The HOST:PORT of the head node, or "auto" for the cluster that runs on this host.
        workers: The number of workers. Defaults to as many as fit.
        gpus: The number of GPUs for each worker, which may be a fraction.

    Raises:
        VecpactError: If Ray is not installed.
        InputError: If `address` has neither form.
        UnavailableError: If nothing listens at `address`.
    """

    address: str
    workers: int | None = None
    gpus: float = 0

    def __post_init__(self) -> None:
        require_extra("ray", "a Ray cluster", "ray", "pandas")
        if self.address != "auto":
            _check_reachable(self.address)


class WorkerAllocation(NamedTuple):
    """The number of workers to start, and the CPUs that each reserves."""

    worker_count: int
    cpus_per_worker: int


def allocate_workers(cluster: Cluster, nodes: Sequence[NodeResources]) -> WorkerAllocation:
    """Divide the resources of `nodes` among workers.

    Each worker gets as many CPUs as possible. If `cluster.workers` or `cluster.gpus` determines the number of workers,
    all of them must fit. Otherwise, few CPUs may stay idle.

    Raises:
        InputError: If the requested workers do not fit, even with one CPU each.
    """
    max_worker_count = _count_fitting_workers(nodes, 1, cluster.gpus)
    if not 1 <= (cluster.workers or 1) <= max_worker_count:
        raise InputError(
            f"the cluster has resources for {max_worker_count} workers with {cluster.gpus} GPUs each, but "
            f"{cluster.workers or 'at least 1'} must run. Check `ray status`."
        )

    is_count_fixed = bool(cluster.workers or cluster.gpus)
    requested_count = cluster.workers or max_worker_count
    for cpus_per_worker in range(_MAX_CPUS_PER_WORKER, 1, -1):
        fitting_count = _count_fitting_workers(nodes, cpus_per_worker, cluster.gpus)
        if is_count_fixed:
            if fitting_count >= requested_count:
                return WorkerAllocation(requested_count, cpus_per_worker)
        elif fitting_count * cpus_per_worker >= _MIN_CPU_UTILIZATION * max_worker_count:
            return WorkerAllocation(fitting_count, cpus_per_worker)
    return WorkerAllocation(requested_count, cpus_per_worker=1)


def _count_fitting_workers(nodes: Sequence[NodeResources], cpus_per_worker: int, gpus_per_worker: float) -> int:
    worker_count = 0
    for node in nodes:
        capacity = node.get("CPU", 0) / cpus_per_worker
        if gpus_per_worker:
            capacity = min(capacity, node.get("GPU", 0) / gpus_per_worker)
        worker_count += int(capacity)
    return worker_count


def _check_reachable(address: str) -> None:
    """Fail quickly for an invalid or unreachable address. Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise InputError(
            f"the address of {format_parameter('cluster')} is {format_value(address)}, but it must be the HOST:PORT of "
            "the head node of a running Ray cluster, or 'auto'"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise UnavailableError(f"Ray cannot be reached at {address} ({error}). Check `ray status`.") from error
