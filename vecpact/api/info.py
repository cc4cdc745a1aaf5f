"""The description of a model or an index."""

from pathlib import Path

from vecpact.api.indexes import is_index_location
from vecpact.api.load import load_embedder
from vecpact.contract.dtypes import AUTO
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.spec import EmbeddingSpec
from vecpact.index.index import Index
from vecpact.index.location import Location
from vecpact.index.maintenance.certify import list_certificates
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.runtimes.registry import parse_runtime_name


def info(
    target: str | Path,
    *,
    runtime: str = AUTO,
    dtype: str = AUTO,
    dim: int | None = None,
    like: str | Path | None = None,
    contract: str | Path | None = None,
) -> JsonObject:
    """Describe an index or a model.

    A model is loaded as `vecpact.load` loads it, so its contract has the runtime and dtype that this host would use.

    Args:
        target: The location of an index, or a model as `vecpact.load` accepts it.
        runtime: The library that runs the model, or "auto".
        dtype: The precision of the model's computation, or "auto".
        dim: Truncate the model's vectors to this dimension.
        like: For a third-party endpoint, the model that it serves.
        contract: For a third-party endpoint, a JSON file with its contract.

    Returns:
        The object that `vecpact info --json` prints. It has the keys "fingerprint", "contract", "records", "model" and
        "kind", which is "index", "bundle" or "endpoint". An index also has its counts, settings and certificates, and
        a bundle its dtypes, parity results and engines.

    Raises:
        InputError: If `target` is neither an index nor a model that can be loaded.
    """
    options = LoadOptions(runtime, dtype, dim, like, contract)
    if is_index_location(target, options):
        return _describe_index(target)
    return _describe_embedder(load_embedder(target, options))


def _describe_index(location: Location) -> JsonObject:
    with Index.open(location) as index:
        state = index.states.state
        chunk_count = index.store.count_points()
        document_count = index.count()
        # Qdrant reports the sum over all named vectors.
        indexed_chunk_count = min(chunk_count, index.store.count_indexed_vectors() // len(state.named_vectors))

    details = {
        "kind": "index",
        "model": state.active.model,
        "bundle": state.active.bundle,
        "documents": document_count,
        "chunks": chunk_count,
        "chunk_tokens": state.chunk_tokens,
        "chunks_in_hnsw": indexed_chunk_count,
        "vector": state.active.name,
        "storage": state.active.storage.value,
        "text_field": state.text_field,
        "migration": state.phase.value if state.inactive else None,
        "certificates": [entry.to_json() for entry in list_certificates(state)],
    }
    return _build_description(state.active.spec, details)


def _describe_embedder(embedder: Embedder) -> JsonObject:
    if embedder.bundle is None:
        return _build_description(embedder.spec, {"kind": "endpoint", "model": embedder.name})

    bundle = embedder.bundle
    details = {
        "kind": "bundle",
        "model": embedder.name,
        "bundle": str(bundle.path),
        "prompts_from": bundle.manifest.source.prompt_origin,
        "parity": bundle.manifest.parity,
        "varied": bundle.manifest.min_cosine_by_dtype,
        "dtypes": bundle.dtypes,
        "engines": _describe_engines(bundle, embedder.contract),
    }
    return _build_description(embedder.spec, details)


def _describe_engines(bundle: Bundle, loaded_contract: Contract) -> list[JsonObject]:
    """List the bundle's TensorRT engines. Only the one that was just loaded has passed parity on this host."""
    loaded_variant = (parse_runtime_name(loaded_contract.runtime_revision), loaded_contract.dtype)
    return [
        {**engine.to_json(), "verified": (engine.library, engine.dtype) == loaded_variant}
        for engine in bundle.manifest.engines.values()
    ]


def _build_description(spec: EmbeddingSpec, details: JsonObject) -> JsonObject:
    return {
        "fingerprint": spec.contract.fingerprint,
        "contract": spec.contract.to_json(),
        **details,
        "records": spec.serialize_records(),
    }
