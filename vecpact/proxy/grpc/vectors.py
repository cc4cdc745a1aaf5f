"""Conversion between the vector messages of a request and the values that the gateway checks."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from google.protobuf.message import Message
from qdrant_client.grpc import points_pb2

from vecpact.contract.errors import InputError
from vecpact.contract.vectors import Vectors
from vecpact.proxy.errors import ForbiddenOperation
from vecpact.proxy.operations import Document, MultiVector, Opaque, VectorValue
from vecpact.proxy.vector_names import UNNAMED_VECTOR

_FLOAT32 = np.dtype("<f4")
_MAX_CACHED_HEADERS = 256
_OPAQUE_VARIANTS = {
    "sparse": Opaque.SPARSE,
    "id": Opaque.POINT_ID,
    "image": Opaque.INFERENCE,
    "object": Opaque.INFERENCE,
}


def decode_floats(packed_runs: Iterable[bytes]) -> Vectors:
    """Return the values of a repeated float field, which an encoder may split into several packed runs."""
    data = b"".join(packed_runs)
    if len(data) % _FLOAT32.itemsize:
        raise InputError(f"a vector has {len(data)} bytes, which is not an integer number of float32 values")
    return np.frombuffer(data, _FLOAT32)


def read_point_vectors(vectors: Message) -> dict[str, VectorValue]:
    """Return the values in a `Vectors` message by name."""
    if vectors.HasField("vector"):
        return {UNNAMED_VECTOR: read_vector(vectors.vector)}
    named_vectors = vectors.vectors.vectors
    return {name: read_vector(named_vectors[name]) for name in named_vectors}


def read_vector(vector: Message) -> VectorValue:
    """Return the value of a `Vector` message. As in Qdrant, its deprecated fields count only without a variant."""
    variant = vector.WhichOneof("vector")
    if variant is not None:
        return _read_variant(vector, variant)
    if vector.HasField("indices"):
        return Opaque.SPARSE

    values = decode_floats(vector.data)
    if not vector.HasField("vectors_count"):
        return values
    row_count = vector.vectors_count
    if not 0 < row_count <= len(values) or len(values) % row_count:
        raise InputError(f"a multivector has {len(values)} values, which cannot be split into {row_count} vectors")
    return MultiVector(list(values.reshape(row_count, -1)))


def read_vector_input(vector_input: Message) -> VectorValue:
    """Return the value of a `VectorInput` message."""
    variant = vector_input.WhichOneof("variant")
    if variant is None:
        raise InputError("a vector input of the query is empty. Set a vector, a document or a point id.")
    return _read_variant(vector_input, variant)


def write_dense_vector(message: Message, values: Vectors) -> None:
    """Replace the content of a `Vector` or `VectorInput` message with float32 `values`."""
    message.Clear()
    message.dense.data.append(values.tobytes())


def merge_named_vector(vectors: Message, name: str, values: Vectors) -> None:
    """Set one dense vector in a `Vectors` message. Parsing it is faster than filling in the nested messages."""
    vectors.MergeFromString(_encode_named_vector_header(name, len(values)) + values.tobytes())


@lru_cache(_MAX_CACHED_HEADERS)
def _encode_named_vector_header(name: str, dimension: int) -> bytes:
    """Return the bytes that precede the values in a `Vectors` message with one named vector."""
    template = points_pb2.Vectors()
    template.vectors.vectors[name].dense.data.extend([0] * dimension)
    header: bytes = template.SerializeToString()[: -dimension * _FLOAT32.itemsize]
    return header


def _read_variant(message: Message, variant: str) -> VectorValue:
    if variant == "dense":
        return decode_floats(message.dense.data)
    if variant == "multi_dense":
        return MultiVector([decode_floats(row.data) for row in message.multi_dense.vectors])
    if variant == "document":
        return Document(message.document.text, message.document.model)
    if variant not in _OPAQUE_VARIANTS:
        raise ForbiddenOperation(f"the proxy cannot check a vector of the kind {variant}. Upgrade vecpact.")
    return _OPAQUE_VARIANTS[variant]
