"""The rules for creating a collection, and for changing its metadata and its named vectors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from vecpact.contract.errors import ContractMismatch, Refused, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.index.client_vector import SUPPORTED_DISTANCES, ClientVector
from vecpact.index.collection_metadata import create_client_state, encode_state_metadata, is_vecpact_key
from vecpact.index.named_vector import StorageDtype
from vecpact.proxy.caller import FINGERPRINT_HEADER
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.errors import ForbiddenOperation
from vecpact.proxy.operations import DenseParams
from vecpact.proxy.vector_names import is_reserved_name
from vecpact.serving.embedder import Embedder


@dataclass(frozen=True)
class ContractPin:
    """The changes to a create request that pin a contract. The vector's distance also becomes Cosine.

    Attributes:
        client_name: The vector to guard.
        vector_name: Its name in Qdrant.
        metadata: The keys to add to the collection's metadata.
    """

    client_name: str
    vector_name: str
    metadata: dict[str, str]


def check_metadata_keys(keys: Iterable[str]) -> None:
    """Raise ForbiddenOperation if a request writes a metadata key that belongs to vecpact."""
    for key in keys:
        if is_vecpact_key(key):
            raise ForbiddenOperation(
                f"the metadata key {format_value(key)} belongs to vecpact and cannot be written through the proxy. "
                "Use another key. A vecpact command that changes a contract needs Qdrant's own URL."
            )


def check_new_vector_names(names: Iterable[str]) -> None:
    """Raise ForbiddenOperation if a name has the form that vecpact reserves for its own vectors."""
    for name in names:
        if is_reserved_name(name):
            raise ForbiddenOperation(
                f"the vector name {format_value(name)} is reserved for vecpact. Use another name. A vecpact command "
                "that changes a collection's vectors needs Qdrant's own URL."
            )


def check_vector_name_change(view: CollectionView, name: str) -> None:
    """Raise ForbiddenOperation if a request creates or deletes a named vector that the contract covers."""
    check_new_vector_names([name])
    if view.names.is_guarded(name):
        raise ForbiddenOperation(
            f"the vector {format_value(name)} of the collection {format_value(view.name)} is under a contract and "
            "cannot be created or deleted through the proxy. Change it with `vecpact migrate`."
        )


def build_contract_pin(
    dense_vectors: Mapping[str, DenseParams], embedders: Sequence[Embedder], fingerprint: str | None, text_field: str
) -> ContractPin:
    """Select the vector of a new collection that gets a contract, and the model for it.

    Args:
        dense_vectors: The dense vectors of the create request, by name.
        embedders: The served models. Of several with the same dimension, the first is selected.
        fingerprint: The contract that the request declares. It selects the model, which may then be truncated.
        text_field: Where the collection's payloads hold the embedded text.

    Raises:
        Refused: If no vector or more than one fits a served model.
        ContractMismatch: If no served model has the declared contract at the size of a vector.
        ParityError: If the model's dtype failed the precision check.
    """
    embedders_by_name = {}
    for name, params in dense_vectors.items():
        embedder = _find_embedder(embedders, params.size, fingerprint)
        if embedder is not None and _can_guard(params):
            embedders_by_name[name] = embedder

    if not embedders_by_name:
        raise _build_no_match_error(dense_vectors, embedders, fingerprint)
    if len(embedders_by_name) > 1:
        names = " and ".join(map(format_value, embedders_by_name))
        raise Refused(
            f"the vectors {names} each fit a served model, but a collection has only one guarded vector. Create the "
            f"collection with that vector and add the others afterward, or select a model with the header "
            f"{FINGERPRINT_HEADER}."
        )

    name, embedder = embedders_by_name.popitem()
    params = dense_vectors[name]
    client_vector = ClientVector(name, params.size, params.distance)
    state = create_client_state(embedder, client_vector, text_field, params.datatype or StorageDtype.FLOAT32)
    return ContractPin(name, state.active.name, encode_state_metadata(state))


def _can_guard(params: DenseParams) -> bool:
    has_float_storage = params.datatype is None or params.datatype in StorageDtype
    return params.distance in SUPPORTED_DISTANCES and has_float_storage and not params.is_multivector


def _find_embedder(embedders: Sequence[Embedder], dimension: int, fingerprint: str | None) -> Embedder | None:
    for embedder in embedders:
        contract = embedder.contract
        if contract.dimension == dimension and fingerprint in (None, contract.fingerprint):
            return embedder
        if 0 < dimension < contract.dimension and replace(contract, dimension=dimension).fingerprint == fingerprint:
            return embedder.truncate(dimension)
    return None


def _build_no_match_error(
    dense_vectors: Mapping[str, DenseParams], embedders: Sequence[Embedder], fingerprint: str | None
) -> ContractMismatch | Refused:
    sizes = ", ".join(f"size {params.size} with distance {params.distance}" for params in dense_vectors.values())
    models = ", ".join(f"{embedder.name} has {embedder.contract.dimension}" for embedder in embedders)
    requirement = (
        f"The request has {sizes}. A guarded vector needs the distance Cosine or Dot, the datatype float32 or float16, "
        f"no multivector_config, and the dimension of a served model ({models or 'there is none'})."
    )
    if fingerprint is not None:
        return ContractMismatch(
            f"no vector of the new collection fits a served model with the fingerprint {format_value(fingerprint)}. "
            f"{requirement}"
        )
    return Refused(
        f"no vector of the new collection fits a served model, so no contract can be pinned. {requirement} To create "
        f"a collection without a contract, exempt it with the proxy's {format_parameter('allow_unguarded')}."
    )
