"""The comparison of the contracts of two models or indexes."""

from pathlib import Path

from vecpact.api.indexes import is_index_location
from vecpact.api.load import load_embedder
from vecpact.contract.diff import Difference
from vecpact.contract.dtypes import AUTO
from vecpact.contract.spec import EmbeddingSpec
from vecpact.index.handle import read_state
from vecpact.serving.endpoints import is_endpoint
from vecpact.serving.load_options import LoadOptions


def diff(
    a: str | Path,
    b: str | Path,
    runtime: str = AUTO,
    dtype: str = AUTO,
    *,
    like: str | Path | None = None,
    contract: str | Path | None = None,
) -> list[Difference]:
    """Compare the contracts of two models or indexes.

    When a model is compared with an index, "auto" selects the runtime and dtype of that index.

    Args:
        a: The index or model whose contract is the expected one.
        b: The index or model to compare with it.
        runtime: The library that runs a local model, or "auto".
        dtype: The precision of a model's computation, or "auto".
        like: For a third-party endpoint, the model that it serves.
        contract: For a third-party endpoint, a JSON file with its contract.

    Returns:
        One difference for each contract field in which `b` differs from `a`. It is empty if the contracts are equal.

    Raises:
        InputError: If `a` or `b` is neither an index nor a model that can be loaded.
    """
    index_specs = {target: read_state(target).active.spec for target in (a, b) if is_index_location(target)}
    index_contracts = [spec.contract for spec in index_specs.values()]

    def get_spec(target: str | Path) -> EmbeddingSpec:
        if target in index_specs:
            return index_specs[target]
        if is_endpoint(target):
            return load_embedder(target, LoadOptions(dtype=dtype, like=like, contract=contract)).spec
        return load_embedder(target, LoadOptions(runtime, dtype), index_contracts).spec

    return get_spec(a).diff(get_spec(b))
