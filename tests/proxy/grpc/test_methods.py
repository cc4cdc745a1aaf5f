import os
import re
from pathlib import Path

import pytest
from qdrant_client.grpc import collections_service_pb2, points_service_pb2, qdrant_pb2, snapshots_service_pb2

from vecpact.proxy.grpc import methods

PROTO_DIRECTORY = Path(os.environ.get("QDRANT_SOURCE", "/opt/qdrant"), "lib/api/src/grpc/proto")
FORWARDED_TABLES = (methods.GUARDED_METHODS, methods.PASSED_METHODS, methods.PASSED_STREAMING_METHODS)
VECTOR_TYPES = {"DenseVector", "Vector", "VectorInput", "HasVectorCondition", "WithVectorsSelector", "VectorsConfig"}


def collect_client_methods():
    descriptors = {}
    for module in (collections_service_pb2, points_service_pb2, qdrant_pb2, snapshots_service_pb2):
        for service in module.DESCRIPTOR.services_by_name.values():
            for method in service.methods:
                descriptors[f"/{service.full_name}/{method.name}"] = method
    return descriptors


def collect_fields(descriptor, fields):
    """Add the fields of a message type to `fields`, and those of every type that it can contain."""
    for field in set(descriptor.fields) - fields:
        fields.add(field)
        if field.message_type is not None:
            collect_fields(field.message_type, fields)
    return fields


def count_classifications(method):
    is_internal = method.split("/")[1] in methods.INTERNAL_SERVICES
    return is_internal + sum(method in table for table in FORWARDED_TABLES)


def test_each_method_of_the_client_is_classified_once():
    client_methods = collect_client_methods()
    assert len(client_methods) > 50
    assert [method for method in client_methods if count_classifications(method) != 1] == []


@pytest.mark.skipif(not PROTO_DIRECTORY.is_dir(), reason="needs Qdrant's source tree in QDRANT_SOURCE")
def test_table_has_exactly_the_methods_of_qdrants_protos():
    proto_methods = set()
    for path in PROTO_DIRECTORY.glob("*.proto"):
        for keyword, name in re.findall(r"^\s*(package|service|rpc) ([\w.]+)", path.read_text(), re.MULTILINE):
            if keyword == "package":
                package = name
            elif keyword == "service":
                service = name
            else:
                proto_methods.add(f"/{package}.{service}/{name}")

    assert [method for method in proto_methods if count_classifications(method) != 1] == []
    extra_methods = set().union(*FORWARDED_TABLES) - proto_methods
    assert {method.rpartition("/")[2] for method in extra_methods} == {"ServerReflectionInfo"}


def test_no_passed_method_carries_a_vector():
    methods_with_vector_types = set()
    for name, method in collect_client_methods().items():
        type_names = {field.containing_type.name for field in collect_fields(method.input_type, set())}
        if type_names & VECTOR_TYPES:
            methods_with_vector_types.add(name)

    # This one has a filter, which selects the points to copy between the shards of one collection.
    assert methods_with_vector_types - methods.GUARDED_METHODS.keys() == {
        "/qdrant.Collections/UpdateCollectionClusterSetup"
    }


def test_client_has_no_vector_field_that_the_proxy_does_not_read():
    fields = set()
    for method in collect_client_methods().values():
        collect_fields(method.input_type, fields)

    vector_fields = set()
    for field in fields:
        is_float_list = field.is_repeated and field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)
        is_vector = field.message_type is not None and field.message_type.name in ("DenseVector", "Vector", "Vectors")
        if is_float_list or is_vector:
            vector_fields.add(field.full_name.removeprefix("qdrant."))

    assert vector_fields - {"Rrf.weights", "Dbsf.weights", "SparseVector.values"} == {
        "DenseVector.data",
        "MultiDenseVector.vectors",
        "NamedVectors.VectorsEntry.value",
        "PointStruct.vectors",
        "PointVectors.vectors",
        "RecommendPointGroups.negative_vectors",
        "RecommendPointGroups.positive_vectors",
        "RecommendPoints.negative_vectors",
        "RecommendPoints.positive_vectors",
        "SearchPointGroups.vector",
        "SearchPoints.vector",
        "Vector.data",
        "Vector.dense",
        "VectorExample.vector",
        "VectorInput.dense",
        "Vectors.vector",
    }
