"""Opening of an index together with the embedders that the user named."""

import logging
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from vecpact.api.load import load_embedder
from vecpact.contract.errors import InputError, NotFoundError
from vecpact.contract.parameters import format_parameter
from vecpact.data.index_marker import is_index_directory
from vecpact.index.index import Index
from vecpact.index.location import Location, is_directory_location
from vecpact.index.matching import load_recorded_bundle
from vecpact.index.state import IndexState
from vecpact.index.stores.factory import close_on_error, connect_server_store
from vecpact.index.stores.options import CollectionKeywords
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import DEFAULT_LOAD_OPTIONS, LoadOptions

logger = logging.getLogger("vecpact")

_QDRANT_PORT_MARKER = ":6333/"
_ENDPOINT_URL_PATTERN = re.compile(
    r"""
    ^triton\+                 # a Triton scheme
    | \#                      # a model name as the fragment
    | /v1(/embeddings)?/*$    # the path of an OpenAI-compatible API
    | ://[^/]*/*$             # no path, and therefore no collection name
    """,
    re.VERBOSE,
)


class IndexSettings(CollectionKeywords, total=False):
    """The keyword arguments of `Index.create` that the user specified."""

    chunk_tokens: int | None
    storage: str


def is_index_location(target: Location, options: LoadOptions = DEFAULT_LOAD_OPTIONS) -> bool:
    """Return whether `target` is an index, for functions that accept either an index or a model.

    A URL on Qdrant's default port is an index. Another URL is an index unless it has the form of an endpoint, or
    `options` describe an endpoint.
    """
    if is_directory_location(target):
        return is_index_directory(Path(str(target)))
    if not isinstance(target, str) or _QDRANT_PORT_MARKER in target:
        return True
    return not (options.describes_endpoint or _ENDPOINT_URL_PATTERN.search(target))


def load_index_embedder(state: IndexState, model: str | Path | None, options: LoadOptions) -> Embedder:
    """Load `model`, or the index's recorded bundle if it is None. "auto" selects a runtime and dtype of the index."""
    if model is None:
        return load_recorded_bundle(state.active, options)
    return load_embedder(model, options, state.accepted_contracts)


def load_requested_embedder(state: IndexState, model: str | Path | None, options: LoadOptions) -> Embedder | None:
    """Load an embedder for an index if the user named a model or set an option, and return None otherwise."""
    if model is None and not options.has_explicit_options:
        return None
    return load_index_embedder(state, model, options)


def load_migration_target(state: IndexState, model: str | Path | None, options: LoadOptions) -> Embedder | None:
    """Load the embedder that computes the new vector of a migration.

    Args:
        state: The state of the index.
        model: The new model, or None for the index's recorded bundle.
        options: The options of the new model. `options.dim` is the dimension of the new vector.

    Returns:
        The embedder, or None if the index's own is sufficient. The migration then loads it only if it needs it.
    """
    options_without_dim = replace(options, dim=None)
    if model is not None:
        # At its full dimension, the model may be able to compute the old vector too.
        return load_index_embedder(state, model, options_without_dim)

    max_stored_dimension = max(named_vector.contract.dimension for named_vector in state.named_vectors)
    increases_dimension = options.dim is not None and options.dim > max_stored_dimension
    if increases_dimension or options_without_dim.has_explicit_options:
        return load_index_embedder(state, None, options)
    return None


def open_index(
    location: Location, model: str | Path | None, options: LoadOptions, *, low_latency: bool = False
) -> Index:
    """Open an index and attach the requested embedder.

    Args:
        location: The location of the index.
        model: The model to attach. If it is None and no option is set, the recorded bundle is loaded on first use.
        options: How to load the model.
        low_latency: Whether the caller embeds only one query, so that the runtime need not prepare for batches.

    Raises:
        NotFoundError: If there is no index at `location`.
        ContractMismatch: If the index does not accept the model's contract.
    """
    index = Index.open(location)
    with close_on_error(index):
        embedder = load_requested_embedder(index.states.state, model, options)
        if embedder is not None:
            index.resolver.attach_embedders(embedder, low_latency=low_latency)
    return index


def open_index_with_models(location: Location, models: Sequence[str | Path], options: LoadOptions) -> Index:
    """Open an index, and make each of `models` available to whichever named vector has its contract."""
    index = Index.open(location)
    with close_on_error(index):
        for model in models:
            index.resolver.add_embedders(load_index_embedder(index.states.state, model, options))
    return index


def open_or_create_index(
    location: Location, model: str | Path | None, settings: IndexSettings, options: LoadOptions
) -> Index:
    """Open an index as `open_index` does, or create it with `model` if it does not exist.

    Args:
        location: The location of the index.
        model: The model to embed with. It is required for a new index.
        settings: The settings of a new index. An existing index must have the same `chunk_tokens` and `storage`, and
            ignores the other settings with a warning.
        options: How to load the model.

    Raises:
        InputError: If the index does not exist and `model` is None, or if it exists with other settings.
        ContractMismatch: If the index does not accept the model's contract.
    """
    try:
        index = open_index(location, model, options)
    except NotFoundError:
        if model is None:
            raise InputError(
                f"there is no index at {location} yet. Pass {format_parameter('model')} to create it."
            ) from None
        return Index.create(location, load_embedder(model, options), **settings)

    with close_on_error(index):
        index.check_settings(settings)
        ignored_names = sorted(settings.keys() & CollectionKeywords.__optional_keys__)
        if ignored_names:
            parameters = ", ".join(format_parameter(name) for name in ignored_names)
            logger.warning(
                "Ignoring %s: the index already exists, and these settings apply only to a new one", parameters
            )
    return index


def unlock_index(location: Location) -> bool:
    """Release the lock on a collection of a Qdrant server, and return whether it was locked."""
    with closing(connect_server_store(location, "unlock")) as store:
        return store.unlock()
