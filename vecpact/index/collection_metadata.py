"""Conversion between an index state and the configuration of a Qdrant collection, in the format of the REST API.

Nothing here sends a request. A `description` is the result of Qdrant's request for the details of a collection.
"""

import json
from collections.abc import Mapping

from vecpact.contract.errors import ContractMismatch, InputError, VecpactError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.spec import EmbeddingSpec
from vecpact.index.client_vector import COSINE, SUPPORTED_DISTANCES, ClientVector
from vecpact.index.named_vector import VECTOR_NAME_PREFIX, NamedVector, StorageDtype
from vecpact.index.state import RESTORE_ADVICE, STATE_KEY, IndexState
from vecpact.index.text_sources import AUTO_TEXT_FIELD, parse_text_source
from vecpact.serving.embedder import Embedder
from vecpact.utils.json_files import parse_versioned_json


def is_vecpact_key(key: str) -> bool:
    """Return whether a key of a collection's metadata belongs to vecpact."""
    return key.startswith(STATE_KEY)


def get_encoded_metadata(description: JsonObject) -> JsonObject:
    """Return vecpact's metadata keys with their stored values.

    Each value is stored as a JSON string. Qdrant returns a string unchanged, so the hashes in it stay valid.
    """
    metadata = description["config"].get("metadata") or {}
    return {key: value for key, value in metadata.items() if is_vecpact_key(key)}


def decode_metadata(encoded_metadata: JsonObject, location: str) -> JsonObject:
    """Parse each value of the result of `get_encoded_metadata`, or raise InputError if one is damaged."""
    with parse_versioned_json(f"the contract of {location}", lambda: encoded_metadata, None, RESTORE_ADVICE):
        return {key: json.loads(value) for key, value in encoded_metadata.items()}


def parse_collection_state(description: JsonObject, location: str) -> IndexState | None:
    """Return the state of a collection, or None if it has no contract.

    Raises:
        InputError: If the state is damaged.
        VecpactError: If its format is newer than this release can read.
    """
    encoded_metadata = get_encoded_metadata(description)
    if STATE_KEY not in encoded_metadata:
        return None
    return IndexState.from_metadata(decode_metadata(encoded_metadata, location), location)


def encode_state_metadata(state: IndexState) -> dict[str, str]:
    """Return the metadata of the request that creates a collection with `state`."""
    return {STATE_KEY: json.dumps(state.to_json())}


def build_vector_params(named_vector: NamedVector) -> JsonObject:
    """Return the parameters with which Qdrant creates `named_vector`."""
    return {"size": named_vector.contract.dimension, "distance": COSINE, "datatype": named_vector.storage.value}


def create_client_state(
    source: Embedder | EmbeddingSpec,
    client_vector: ClientVector,
    text_field: str = AUTO_TEXT_FIELD,
    storage: str = StorageDtype.FLOAT32,
) -> IndexState:
    """Create the state of a new collection whose clients know its vector as `client_vector`.

    Args:
        source: The embedder that computes the vectors, or only its spec.
        client_vector: The vector that the application asked for.
        text_field: Where the payloads hold the embedded text. See `parse_text_source`.
        storage: The name of a storage dtype.

    Raises:
        InputError: If the size or distance of `client_vector` does not fit the contract, or an argument is invalid.
        ParityError: If the embedder failed its precision check.
    """
    parse_text_source(text_field)
    name = format_value(client_vector.name)
    if client_vector.distance not in SUPPORTED_DISTANCES:
        raise InputError(
            f"the vector {name} has the distance {format_value(client_vector.distance)}, but a vector with a contract "
            f"has unit length and is compared by its cosine similarity. Use {' or '.join(SUPPORTED_DISTANCES)}."
        )
    if client_vector.size != source.contract.dimension:
        raise InputError(
            f"the vector {name} has size {client_vector.size}, but the contract's dimension is "
            f"{source.contract.dimension}. Use that size."
        )

    named_vector = NamedVector.create(source, storage)
    return IndexState(named_vector, text_field=text_field, client_vector=client_vector).with_server_defaults()


def get_dense_vectors(description: JsonObject) -> dict[str, JsonObject]:
    """Return the parameters of each dense vector of a collection. An unnamed vector has the name ""."""
    vectors: JsonObject = description["config"]["params"].get("vectors") or {}
    is_unnamed = isinstance(vectors.get("size"), int)
    return {"": vectors} if is_unnamed else vectors


def check_vector_params(named_vector: NamedVector, dense_vectors: Mapping[str, JsonObject], location: str) -> None:
    """Check that a collection stores the vectors of `named_vector` unchanged, and ranks them by cosine similarity.

    Args:
        named_vector: A vector of the collection's state.
        dense_vectors: The result of `get_dense_vectors`.
        location: The collection's location, for error messages.

    Raises:
        VecpactError: If the collection has no vector with that name.
        ContractMismatch: If the vector has another dimension, distance or datatype.
    """
    name = named_vector.name
    params = dense_vectors.get(name)
    if params is None:
        raise VecpactError(f"{location} has lost its vector {format_value(name)}. {RESTORE_ADVICE}")

    is_adopted = not name.startswith(VECTOR_NAME_PREFIX)
    distances = SUPPORTED_DISTANCES if is_adopted else (COSINE,)
    if params["distance"] not in distances:
        raise ContractMismatch(
            f"the vector {format_value(name)} of {location} has the distance {params['distance']}, and the contract "
            f"needs {' or '.join(distances)}. Qdrant cannot change a distance, so write the points to a new collection."
        )

    datatype = params.get("datatype") or StorageDtype.FLOAT32.value
    actual = (params["size"], "multivector" if params.get("multivector_config") else datatype)
    expected = (named_vector.contract.dimension, named_vector.storage.value)
    if actual != expected:
        raise ContractMismatch(
            f"the vector {format_value(name)} of {location} has size and datatype {actual}, and the contract needs "
            f"{expected}. Use the model that computed its vectors, or ingest into a new collection."
        )
