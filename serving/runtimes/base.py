"""The interface of a runtime: an inference library that turns padded token ids into vectors."""

from abc import abstractmethod
from enum import StrEnum
from typing import Protocol

from vecpact.contract.vectors import Vectors
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import Bundle

OUTPUT_NAME = "vectors"  # of a bundle's graphs
CPU_MAX_BATCH_TOKENS = 512  # the activations of such a batch stay in the cache of one core
CPU_MAX_CONCURRENT_BATCHES = 16


class Device(StrEnum):
    """The kind of processor that a runtime computes on."""

    CPU = "cpu"
    CUDA = "cuda"


class Runtime(Protocol):
    """A loaded model.

    Attributes:
        revision: The runtime's part of the contract, from `format_runtime_revision`.
        dtype: The dtype that it computes in.
        max_concurrent_batches: The number of batches that it runs at once. With 0, it runs one at a time, and only
            on the caller's thread.
        max_batch_tokens: The preferred maximum number of tokens in a padded batch.
        has_free_padding: Whether padding tokens cost almost no time.
    """

    revision: str
    dtype: str
    max_concurrent_batches: int
    max_batch_tokens: int
    has_free_padding: bool = False

    @abstractmethod
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        """Compute one vector for each row of `batch`. This method is thread-safe.

        Args:
            batch: The inputs of the graph.
            low_latency: Whether no other batch runs at the same time, so that this one may use all cores.
        """


class BundleRuntime(Runtime, Protocol):
    """A runtime that loads a bundle in this process."""

    def __init__(self, bundle: Bundle, dtype: str) -> None: ...

    @classmethod
    @abstractmethod
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        """Return the dtypes in which this runtime can run `bundle` on this host, fastest first."""

    @classmethod
    @abstractmethod
    def get_installed_revision(cls) -> str | None:
        """Return the `revision` that an instance would have, or None if it is known only after loading an engine."""

    @classmethod
    def check_device(cls) -> None:
        """Raise an error if the library cannot use its device."""
        return


def format_runtime_revision(implementation: str, device: str, version: str) -> str:
    """Return a runtime revision such as "onnxruntime-cpu-1.32". The patch version is not part of it."""
    major_and_minor = ".".join(version.split(".")[:2])
    return f"{implementation}-{device}-{major_and_minor}"
