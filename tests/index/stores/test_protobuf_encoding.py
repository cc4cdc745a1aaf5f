"""The column-wise protobuf encoder, compared with qdrant-client's own conversion."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from qdrant_client import grpc, models
from qdrant_client.conversions.conversion import RestToGrpc

from vecpact.index.points import Point
from vecpact.index.stores.protobuf_encoding import encode_points


def build_vector_strategy(dimension):
    return st.floats(0, 1).map(lambda value: np.full(dimension, value, np.float32))


# Long texts, names and vectors need lengths of more than one byte.
TEXTS = st.text() | st.integers(100, 20_000).map(lambda length: "é" * length)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | TEXTS
JSON_VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
PAYLOADS_WITH_EQUAL_KEYS = st.fixed_dictionaries(
    {"a": SCALARS, "b": st.lists(st.booleans(), max_size=1), "c": TEXTS.map(lambda text: {"d": text})}
)
PAYLOADS = st.dictionaries(st.text(), JSON_VALUES) | PAYLOADS_WITH_EQUAL_KEYS
POINT_IDS = st.uuids().map(str) | st.integers(0, 2**64 - 1)
VECTORS_BY_NAME = st.fixed_dictionaries(
    {}, optional={"": build_vector_strategy(3), "é" * 80: build_vector_strategy(5000)}
).filter(bool)
POINTS = st.builds(Point, POINT_IDS, PAYLOADS, VECTORS_BY_NAME)


def convert_with_client(point):
    vectors = {name: vector.tolist() for name, vector in point.vectors.items()}
    return RestToGrpc.convert_point_struct(models.PointStruct(id=point.id, payload=point.payload, vector=vectors))


@given(st.lists(POINTS, max_size=3))
def test_encoded_points_parse_to_the_messages_that_the_client_builds(points):
    expected_points = [convert_with_client(point) for point in points]
    upsert_request = grpc.UpsertPoints.FromString(encode_points(points, include_payloads=True))
    assert upsert_request == grpc.UpsertPoints(points=expected_points)

    expected_vectors = [grpc.PointVectors(id=point.id, vectors=point.vectors) for point in expected_points]
    update_request = grpc.UpdatePointVectors.FromString(encode_points(points, include_payloads=False))
    assert update_request == grpc.UpdatePointVectors(points=expected_vectors)
