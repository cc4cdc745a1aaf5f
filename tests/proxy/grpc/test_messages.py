import struct

import pytest
from qdrant_client import grpc as pb

from vecpact.contract.errors import InputError
from vecpact.proxy.grpc.messages import parse_request
from vecpact.proxy.grpc.vectors import read_point_vectors
from vecpact.proxy.operations import Document, Opaque

from helpers.grpc_proxy import build_point, build_vector

UPSERT = "/qdrant.Points/Upsert"
UNKNOWN_FIELD = b"\xfa\x07\x04" + struct.pack("<f", float("nan"))  # number 127


def encode_field(tag, content):
    return tag + bytes([len(content)]) + content


def encode_upsert(vector_data):
    """Return an upsert of one point whose unnamed vector is the serialized Vector message `vector_data`."""
    return encode_field(b"\x1a", encode_field(b"\x22", encode_field(b"\x0a", vector_data)))


def read_unnamed_vector(vector_data):
    return read_point_vectors(parse_request(UPSERT, encode_upsert(vector_data)).points[0].vectors)[""]


def test_serialization_keeps_the_content_of_a_request():
    point = build_point(7, "naïve", build_vector([0.5, -1]))
    point.payload["nested"].struct_value.fields["list"].list_value.values.add(double_value=1.5)
    point.payload["null"].null_value = pb.NULL_VALUE
    request = pb.UpsertPoints(collection_name="docs", wait=False, points=[point], timeout=3)

    parsed = parse_request(UPSERT, request.SerializeToString())
    assert pb.UpsertPoints.FromString(parsed.SerializeToString()) == request


@pytest.mark.parametrize(
    "vector_data",
    [
        pytest.param(build_vector([1, 2]).SerializeToString(), id="dense"),
        pytest.param(pb.Vector(data=[1, 2]).SerializeToString(), id="deprecated"),
        pytest.param(pb.Vector(data=[9], vectors_count=1, dense={"data": [1, 2]}).SerializeToString(), id="both"),
        pytest.param(build_vector([1]).SerializeToString() + build_vector([2]).SerializeToString(), id="merged"),
        pytest.param(struct.pack("<cfcf", b"\x0d", 1, b"\x0d", 2), id="not packed"),
        pytest.param(pb.Vector(data=[1]).SerializeToString() + struct.pack("<cf", b"\x0d", 2), id="partly packed"),
    ],
)
def test_each_encoding_of_a_dense_vector_is_read(vector_data):
    assert read_unnamed_vector(vector_data).tolist() == [1, 2]


@pytest.mark.parametrize(
    "vector",
    [
        pb.Vector(data=[1, 2, 3, 4], vectors_count=2),
        pb.Vector(multi_dense={"vectors": [{"data": [1, 2]}, {"data": [3, 4]}]}),
    ],
)
def test_each_encoding_of_a_multivector_is_read(vector):
    assert [row.tolist() for row in read_unnamed_vector(vector.SerializeToString()).rows] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("vector", "expected"),
    [
        (pb.Vector(data=[1], indices={"data": [5]}), Opaque.SPARSE),
        (pb.Vector(sparse={"values": [1], "indices": [5]}), Opaque.SPARSE),
        (pb.Vector(image={"model": "clip"}), Opaque.INFERENCE),
        (pb.Vector(object={"model": "clip"}), Opaque.INFERENCE),
        (pb.Vector(document={"text": "a b", "model": "any"}), Document("a b", "any")),
    ],
)
def test_other_kinds_of_vectors_are_recognized(vector, expected):
    assert read_unnamed_vector(vector.SerializeToString()) == expected


@pytest.mark.parametrize(
    ("vector_data", "message"),
    [
        (pb.Vector(data=[1, 2, 3], vectors_count=2).SerializeToString(), "cannot be split into 2"),
        (pb.Vector(data=[1, 2], vectors_count=0).SerializeToString(), "cannot be split into 0"),
        (encode_field(b"\x0a", b"12345"), "5 bytes"),
        (b"\x0a\x7f", "not a valid qdrant.UpsertPoints"),
        (build_vector([1, 2]).SerializeToString() + UNKNOWN_FIELD, "Upgrade qdrant-client"),
        (UNKNOWN_FIELD, "Upgrade qdrant-client"),
    ],
)
def test_malformed_or_unknown_vector_is_refused(vector_data, message):
    with pytest.raises(InputError, match=message):
        read_unnamed_vector(vector_data)


def test_deep_nesting_is_refused():
    prefetch_data = b""
    for _ in range(200):
        size = len(prefetch_data)
        prefetch_data = bytes([0x0A, size & 0x7F | 0x80, size >> 7]) + prefetch_data
    with pytest.raises(InputError, match="nested too deeply"):
        parse_request("/qdrant.Points/Query", b"\x12" + prefetch_data[1:])
