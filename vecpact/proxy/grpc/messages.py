"""Qdrant's protobuf messages, with vectors and the payload values of points left as bytes.

The message classes are built from the descriptors of qdrant-client, with a few fields retyped. A packed list of floats
and a nested message are both length-delimited on the wire, so `bytes` reads and writes them without decoding them.
"""

from collections.abc import Iterator
from functools import cache

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor, MethodDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from qdrant_client.grpc import collections_service_pb2, points_service_pb2

from vecpact.contract.errors import InputError

_BYTES_FIELDS = frozenset(
    {
        "DenseVector.data",
        "Vector.data",
        "SearchPoints.vector",
        "SearchPointGroups.vector",
        "PointStruct.PayloadEntry.value",
    }
)


def parse_request(method: str, data: bytes) -> Message:
    """Parse a request of the Points or Collections service.

    Forward the serialization of the result, never `data`: only then does Qdrant read exactly what was checked.

    Args:
        method: The path of the method, such as "/qdrant.Points/Upsert".
        data: The serialized request.

    Raises:
        InputError: If `data` is malformed, or has a field that the installed qdrant-client does not define.
    """
    descriptor = _find_method(method).input_type
    message_class = GetMessageClass(descriptor)
    try:
        request = message_class.FromString(data)
        request.DiscardUnknownFields()
        if request.ByteSize() == len(data):
            return request
        return message_class.FromString(_canonicalize_request(descriptor.full_name, data))
    except DecodeError as error:
        raise InputError(
            f"the request is not a valid {descriptor.full_name} message, or is nested too deeply"
        ) from error


def parse_response(method: str, data: bytes) -> Message:
    """Parse Qdrant's response to `method`. Unknown fields are kept."""
    return GetMessageClass(_find_method(method).output_type).FromString(data)


def find_messages(message: Message, type_name: str) -> Iterator[Message]:
    """Yield each message of the type `type_name` that is nested in `message` at any depth, a parent first.

    The search follows the descriptors, so it includes the fields that a later qdrant-client adds.
    """
    candidate_fields = _collect_fields_containing(message.DESCRIPTOR, type_name)
    if not candidate_fields:
        return

    for field, value in message.ListFields():
        if field not in candidate_fields:
            continue
        children = [value] if field.has_presence else value
        for child in children:
            if field.message_type.name == type_name:
                yield child
            yield from find_messages(child, type_name)


def has_field(message: Message, name: str) -> bool:
    """Return whether the type of `message` defines the singular field `name`, and the field is set."""
    return name in message.DESCRIPTOR.fields_by_name and bool(message.HasField(name))


def _canonicalize_request(type_name: str, data: bytes) -> bytes:
    """Serialize a request again with qdrant-client's own classes, which also read floats that are not packed."""
    request = GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(type_name)).FromString(data)
    canonical_data: bytes = request.SerializeToString()
    request.DiscardUnknownFields()
    if request.ByteSize() != len(canonical_data):
        raise InputError(
            f"the {type_name} request has a field that the proxy does not know, so it cannot be checked. Upgrade "
            "qdrant-client where the proxy runs to at least the version of the application's client."
        )
    return canonical_data


@cache
def _collect_fields_containing(descriptor: Descriptor, type_name: str) -> frozenset[FieldDescriptor]:
    """Return the fields of a message type whose values are of the type `type_name`, or can contain it."""
    message_fields = [field for field in descriptor.fields if field.message_type is not None]
    return frozenset(field for field in message_fields if type_name in _collect_type_names(field.message_type))


@cache
def _collect_type_names(descriptor: Descriptor) -> frozenset[str]:
    """Return the name of a message type and of each type that it can contain."""
    visited = set()
    pending = [descriptor]
    while pending:
        current = pending.pop()
        if current not in visited:
            visited.add(current)
            pending.extend(field.message_type for field in current.fields if field.message_type is not None)
    return frozenset(current.name for current in visited)


@cache
def _find_method(method: str) -> MethodDescriptor:
    return _build_pool().FindMethodByName(method.removeprefix("/").replace("/", "."))


@cache
def _build_pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    for module in (points_service_pb2, collections_service_pb2):
        _add_file(pool, module.DESCRIPTOR)
    return pool


def _add_file(pool: descriptor_pool.DescriptorPool, file: FileDescriptor) -> None:
    """Add a retyped copy of `file` and its imports. A pool ignores a file that it already has."""
    for dependency in file.dependencies:
        _add_file(pool, dependency)

    file_proto = FileDescriptorProto.FromString(file.serialized_pb)
    for message_proto in file_proto.message_type:
        _retype_fields(message_proto, message_proto.name)
    pool.Add(file_proto)


def _retype_fields(message_proto: DescriptorProto, qualified_name: str) -> None:
    for field in message_proto.field:
        if f"{qualified_name}.{field.name}" in _BYTES_FIELDS:
            field.type = FieldDescriptorProto.TYPE_BYTES
            field.ClearField("type_name")
    for nested_proto in message_proto.nested_type:
        _retype_fields(nested_proto, f"{qualified_name}.{nested_proto.name}")
