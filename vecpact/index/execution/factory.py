"""Selection of an executor."""

from vecpact.index.execution.cluster import Cluster
from vecpact.index.execution.local import LocalExecutor
from vecpact.index.execution.ray_executor import RayExecutor
from vecpact.index.execution.stages import Executor


def create_executor(cluster: Cluster | None) -> Executor:
    """Return an executor that runs on `cluster`, or in this process if `cluster` is None."""
    if cluster is None:
        return LocalExecutor()
    return RayExecutor(cluster)
