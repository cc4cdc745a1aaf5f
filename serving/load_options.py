"""The options that control how a model is loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from vecpact.contract.dtypes import AUTO


class LoadKeywords(TypedDict, total=False):
    """The fields of `LoadOptions` as keyword arguments."""

    runtime: str
    dtype: str
    dim: int | None
    like: str | Path | None
    contract: str | Path | None


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model.

    Attributes:
        runtime: The runtime that executes a local model, or "auto" for the fastest one on this host.
        dtype: The dtype that the model computes in, or "auto".
        dim: The dimension to truncate the vectors to, or None for the model's own dimension.
        like: For a third-party endpoint, the model that it serves.
        contract: For a third-party endpoint, a JSON file that declares its contract. It is an alternative to `like`.
    """

    runtime: str = AUTO
    dtype: str = AUTO
    dim: int | None = None
    like: str | Path | None = None
    contract: str | Path | None = None

    @property
    def has_explicit_options(self) -> bool:
        """Whether any option is set to something other than None or "auto"."""
        values = (self.runtime, self.dtype, self.dim, self.like, self.contract)
        return any(value not in (None, AUTO) for value in values)

    @property
    def describes_endpoint(self) -> bool:
        """Whether `like` or `contract` is set. Both apply only to an endpoint."""
        return bool(self.like or self.contract)


DEFAULT_LOAD_OPTIONS = LoadOptions()
