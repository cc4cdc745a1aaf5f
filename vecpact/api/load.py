"""Loading of an embedder from a Hub id, a checkpoint, a bundle or an endpoint URL."""

from collections.abc import Sequence
from pathlib import Path

from vecpact.contract.dtypes import AUTO
from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.parameters import format_parameter
from vecpact.serving.bundle import Bundle, is_bundle_directory
from vecpact.serving.embedder import Embedder
from vecpact.serving.endpoints import connect_endpoint, is_endpoint
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.loading import load_matching_contract


def load(
    model: str | Path,
    runtime: str = AUTO,
    dtype: str = AUTO,
    dim: int | None = None,
    *,
    like: str | Path | None = None,
    contract: str | Path | None = None,
    preferred_contracts: Sequence[Contract] = (),
) -> Embedder:
    """Load an embedding model, or connect to an endpoint that serves one.

    Args:
        model: A bundle, a checkpoint directory, a Hugging Face Hub id or an endpoint URL. A checkpoint is exported to
            the cache directory on first use.
        runtime: The library that runs the model, such as "openvino" or "onnxruntime". "auto" selects the fastest one
            on this host. An endpoint accepts only "auto".
        dtype: The precision of the computation, such as "float32". "auto" selects the bundle's default, or else the
            fastest one that passes its checks. For a third-party endpoint, it declares the precision of the server.
        dim: Truncate each vector to this dimension, then normalize it.
        like: For a third-party endpoint, the model that it serves. The contract is taken from this model, and the
            endpoint must reproduce its probe vectors.
        contract: For a third-party endpoint, a JSON file with its contract. Use it instead of `like` when the
            checkpoint is not available.
        preferred_contracts: If `runtime` or `dtype` is "auto", use that of the first of these contracts that this host
            can run.

    Returns:
        An embedder that can be shared among threads.

    Raises:
        InputError: If the model cannot be found or exported, or if an option does not apply to it.
        ParityError: If the runtime or the endpoint does not reproduce the model's reference vectors.
        UnavailableError: If the endpoint does not respond.
    """
    return load_embedder(model, LoadOptions(runtime, dtype, dim, like, contract), preferred_contracts)


def load_embedder(model: str | Path, options: LoadOptions, preferred_contracts: Sequence[Contract] = ()) -> Embedder:
    """Do the work of `load` for callers that have a `LoadOptions`."""
    if is_endpoint(model):
        if options.runtime != AUTO:
            raise InputError(f"an endpoint selects its own runtime. Remove {format_parameter('runtime')}.")
        like_bundle = None if options.like is None else resolve_bundle(options.like)
        return connect_endpoint(str(model), options, like_bundle)

    check_local_options(model, options)
    return load_matching_contract(resolve_bundle(model), preferred_contracts, options)


def check_local_options(model: str | Path, options: LoadOptions) -> None:
    """Raise InputError if `options` for the local model `model` has one that applies only to an endpoint."""
    if options.like is not None or options.contract is not None:
        raise InputError(
            f"{format_parameter('like')} and {format_parameter('contract')} apply only to an endpoint URL, but {model} "
            "is a local model. Remove them."
        )


def resolve_bundle(model: str | Path) -> Bundle:
    """Open `model` if it is a bundle. For a checkpoint or a Hub id, open its cached bundle, exporting it if needed."""
    if is_bundle_directory(Path(model)):
        return Bundle.open(Path(model))

    from vecpact.exporter.cache import get_cached_bundle

    return get_cached_bundle(str(model))
