"""The description of a job that each Ray worker receives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vecpact.contract.errors import InputError
from vecpact.index.context import IndexContext
from vecpact.index.execution.stages import Stages
from vecpact.index.state import IndexState
from vecpact.utils.settings import get_cache_directory


@dataclass(frozen=True)
class WorkerJob[Item, Planned, Embedded, Result]:
    """Everything that a worker needs to load its embedders and run the stages.

    Attributes:
        stages: The stages to run.
        state: The index state at the start of the job.
        location: The location of the index.
        base_directory: The directory that the paths of media files are relative to.
        bundle_paths: The bundle for each vector name. A relative path is inside each node's own cache directory.
        uses_gpu: Whether the worker must embed on a GPU.
    """

    stages: Stages[Item, Planned, Embedded, Result]
    state: IndexState
    location: str
    base_directory: Path
    bundle_paths: dict[str, Path]
    uses_gpu: bool

    @classmethod
    def create(cls, stages: Stages[Item, Planned, Embedded, Result], context: IndexContext, *, uses_gpu: bool) -> Self:
        """Describe a job whose workers load the same bundles as this process.

        Raises:
            InputError: If one of the embedders is an endpoint.
        """
        cache_directory = get_cache_directory().resolve()
        bundle_paths = {}
        for named_vector in stages.named_vectors:
            bundle = context.resolver.get_embedder(context.state, named_vector).bundle
            if bundle is None:
                raise InputError("workers on Ray each load a bundle, so they cannot use an endpoint. Pass a bundle.")
            path = bundle.path
            if path.is_relative_to(cache_directory):
                path = path.relative_to(cache_directory)
            bundle_paths[named_vector.name] = path
        return cls(stages, context.state, context.store.location, context.states.base_directory, bundle_paths, uses_gpu)

    @property
    def runs_all_stages(self) -> bool:
        """Whether the workers open the index themselves, which needs a URL. Otherwise they only embed."""
        return "://" in self.location
