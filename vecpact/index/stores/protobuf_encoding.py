"""Encodes points in the protobuf wire format of Qdrant's points.proto and json_with_int.proto.

The points of one request usually have the same payload keys, so they are encoded one column at a time, with `map` and
`join` loops that run in C. Building a protobuf message for each value takes several times as long.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, repeat
from operator import add, itemgetter
from typing import Any

from vecpact.contract.vectors import Vectors
from vecpact.index.points import Payload, Point

type _Column = list[bytes]  # the same part of each point, encoded

# A tag is the varint of (field number << 3 | wire type). Wire type 0 is a varint, 1 is 64 bits, and 2 is
# length-delimited. Each comment gives the field and its number.
_REQUEST_POINTS = b"\x1a"  # UpsertPoints.points and UpdatePointVectors.points = 3
_POINT_ID = b"\x0a"  # PointStruct.id and PointVectors.id = 1
_POINT_STRUCT_PAYLOAD = b"\x1a"  # PointStruct.payload = 3
_POINT_STRUCT_VECTORS = b"\x22"  # PointStruct.vectors = 4
_POINT_VECTORS_VECTORS = b"\x12"  # PointVectors.vectors = 2
_ID_NUMBER = b"\x08"  # PointId.num = 1
_ID_UUID = b"\x12"  # PointId.uuid = 2
_VECTORS_NAMED = b"\x12"  # Vectors.vectors = 2
_NAMED_VECTORS_ENTRY = b"\x0a"  # NamedVectors.vectors = 1
_VECTOR_DENSE = b"\xaa\x06"  # Vector.dense = 101
_DENSE_DATA = b"\x0a"  # DenseVector.data = 1
_MAP_KEY = b"\x0a"  # the key of any map entry = 1
_MAP_VALUE = b"\x12"  # the value of any map entry = 2
_VALUE_NULL = b"\x08"  # Value.null_value = 1
_VALUE_DOUBLE = b"\x11"  # Value.double_value = 2
_VALUE_INTEGER = b"\x18"  # Value.integer_value = 3
_VALUE_STRING = b"\x22"  # Value.string_value = 4
_VALUE_BOOL = b"\x28"  # Value.bool_value = 5
_VALUE_STRUCT = b"\x32"  # Value.struct_value = 6
_VALUE_LIST = b"\x3a"  # Value.list_value = 7
_STRUCT_ENTRY = b"\x0a"  # Struct.fields = 1
_LIST_ITEM = b"\x0a"  # ListValue.values = 1

_UUID_LENGTH = 36


def encode_points(points: Sequence[Point], *, include_payloads: bool) -> bytes:
    """Encode the repeated `points` field of a request.

    Args:
        points: The points. All vectors with the same name must have the same dimension.
        include_payloads: Encode for UpsertPoints. Otherwise, encode only ids and vectors, for UpdatePointVectors.
    """
    if not _has_uniform_keys([point.vectors for point in points]):
        return b"".join(encode_points([point], include_payloads=include_payloads) for point in points)

    ids_and_payloads = _encode_ids(points)
    if include_payloads:
        payloads = _encode_map_entries(_POINT_STRUCT_PAYLOAD, [point.payload for point in points])
        ids_and_payloads = _join_columns([ids_and_payloads, payloads])

    # The vectors are most of the bytes, so they stay in columns of their own and are copied only by the final join.
    columns: list[Iterable[bytes]] = [ids_and_payloads]
    vectors_tag = _POINT_STRUCT_VECTORS if include_payloads else _POINT_VECTORS_VECTORS
    vectors_size = 0
    for name, vector in points[0].vectors.items():
        vector_header = _encode_vector_header(vectors_tag, name, vector)
        columns.append(repeat(vector_header))
        columns.append([point.vectors[name].tobytes() for point in points])
        vectors_size += len(vector_header) + vector.nbytes

    point_sizes = map(vectors_size.__add__, map(len, ids_and_payloads))
    point_headers = map(_encode_header, point_sizes, repeat(_REQUEST_POINTS))
    return b"".join(chain.from_iterable(zip(point_headers, *columns, strict=False)))


def _encode_ids(points: Sequence[Point]) -> _Column:
    uuid_header = _encode_header(_UUID_LENGTH, _POINT_ID, _ID_UUID)
    return [
        uuid_header + point_id.encode() if isinstance(point_id, str) else _encode_integer_id(point_id)
        for point_id, _, _ in points
    ]


def _encode_integer_id(point_id: int) -> bytes:
    return _encode_field(_POINT_ID, _ID_NUMBER + _encode_varint(point_id))


def _encode_vector_header(vectors_tag: bytes, name: str, vector: Vectors) -> bytes:
    """Encode everything that precedes the values of one named vector in a point.

    A parser merges repeated occurrences of a message field, so each named vector can have a Vectors message of its own.
    """
    entry_key = _encode_field(_MAP_KEY, name.encode())
    entry_start = entry_key + _encode_header(vector.nbytes, _MAP_VALUE, _VECTOR_DENSE, _DENSE_DATA)
    entry_size = len(entry_start) + vector.nbytes
    return _encode_header(entry_size, vectors_tag, _VECTORS_NAMED, _NAMED_VECTORS_ENTRY) + entry_start


def _encode_map_entries(entry_tag: bytes, maps: Sequence[Payload]) -> _Column:
    """Encode each of `maps` as a map<string, Value> field with the tag `entry_tag`."""
    if not _has_uniform_keys(maps):
        return [_encode_map_entries(entry_tag, [single_map])[0] for single_map in maps]

    columns: list[Iterable[bytes]] = []
    for key in maps[0]:
        entry_key = _encode_field(_MAP_KEY, key.encode())
        values = _encode_values(list(map(itemgetter(key), maps)))

        # Within one column, the bytes that precede a value depend only on its size.
        headers_by_size = {}
        for value_size in set(map(len, values)):
            entry_start = entry_key + _encode_header(value_size, _MAP_VALUE)
            headers_by_size[value_size] = _encode_header(len(entry_start) + value_size, entry_tag) + entry_start
        columns.append(map(headers_by_size.__getitem__, map(len, values)))
        columns.append(values)
    return _join_columns(columns) if columns else [b""] * len(maps)


def _encode_values(values: Sequence[Any]) -> _Column:
    """Encode each JSON value as the body of a Value message."""
    first_value = values[0]
    has_mixed_types = len(set(map(type, values))) > 1
    if has_mixed_types or (isinstance(first_value, list | tuple) and len(set(map(len, values))) > 1):
        return [_encode_values([value])[0] for value in values]

    # A constant column is encoded once. Floats and containers are excluded, because 0.0 == -0.0 and [1] == [True].
    if len(values) > 1 and isinstance(first_value, str | int | None) and values.count(first_value) == len(values):
        return _encode_values([first_value]) * len(values)

    if isinstance(first_value, str):
        return _encode_fields(_VALUE_STRING, list(map(str.encode, values)))
    if isinstance(first_value, int):
        tag = _VALUE_BOOL if isinstance(first_value, bool) else _VALUE_INTEGER
        return list(map(tag.__add__, map(_encode_varint, values)))
    if isinstance(first_value, float):
        return list(map(partial(struct.pack, "<cd", _VALUE_DOUBLE), values))
    if isinstance(first_value, dict):
        return _encode_fields(_VALUE_STRUCT, _encode_map_entries(_STRUCT_ENTRY, values))
    if first_value is None:
        return [_VALUE_NULL + b"\0"]  # there is only one value here, since more would be a constant column

    # The values are lists of equal length, so the items at each position form a column.
    item_columns = [_encode_fields(_LIST_ITEM, _encode_values(items)) for items in zip(*values, strict=True)]
    return _encode_fields(_VALUE_LIST, _join_columns(item_columns) if item_columns else [b""] * len(values))


def _has_uniform_keys(maps: Sequence[Mapping[str, object]]) -> bool:
    """Return whether there is at least one map, and all of them have the same keys."""
    return len(set(map(len, maps))) == 1 and len(set().union(*maps)) == len(maps[0])


def _join_columns(columns: Sequence[Iterable[bytes]]) -> _Column:
    return list(map(b"".join, zip(*columns, strict=True)))


def _encode_field(tag: bytes, body: bytes) -> bytes:
    """Encode one length-delimited field."""
    return _encode_header(len(body), tag) + body


def _encode_fields(tag: bytes, bodies: _Column) -> _Column:
    """Encode each of `bodies` as a length-delimited field."""
    headers = map(_encode_header, map(len, bodies), repeat(tag))
    return list(map(add, headers, bodies, strict=True))


@lru_cache(65536)
def _encode_header(body_size: int, *tags: bytes) -> bytes:
    """Encode the tags and lengths that precede a body in nested length-delimited fields, the outermost tag first."""
    header = b""
    for tag in reversed(tags):
        header = tag + _encode_varint(len(header) + body_size) + header
    return header


@lru_cache(4096)
def _encode_varint(number: int) -> bytes:
    """Encode an integer in groups of 7 bits, the lowest first. The high bit of a byte says that another follows."""
    number %= 2**64  # a negative number is encoded in two's complement
    if number < 0x80:
        return bytes((number,))
    return bytes((number & 0x7F | 0x80,)) + _encode_varint(number >> 7)
