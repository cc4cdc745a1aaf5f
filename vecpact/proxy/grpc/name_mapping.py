"""Translation of vector names in filters, selectors and returned points."""

from google.protobuf.message import Message

from vecpact.proxy.grpc.messages import find_messages, has_field
from vecpact.proxy.vector_names import UNNAMED_VECTOR, VectorNames


def map_conditions(request: Message, names: VectorNames) -> None:
    """Replace the client's name with Qdrant's in every `has_vector` condition of `request`."""
    for condition in find_messages(request, "HasVectorCondition"):
        condition.has_vector = names.to_upstream(condition.has_vector)


def map_vector_selector(message: Message, names: VectorNames) -> bool:
    """Replace the client's name with Qdrant's in `message.with_vectors`, and return whether it selects any vector."""
    if not has_field(message, "with_vectors"):
        return False

    selector = message.with_vectors
    if not selector.HasField("include"):
        return bool(selector.enable)
    selector.include.names[:] = [names.to_upstream(name) for name in selector.include.names]
    return True


def map_returned_vectors(point: Message, names: VectorNames) -> None:
    """Give the vectors of a `ScoredPoint` or `RetrievedPoint` the client's names, and remove the hidden ones."""
    if not point.HasField("vectors"):
        return

    output = point.vectors
    upstream_vectors = {UNNAMED_VECTOR: output.vector} if output.HasField("vector") else output.vectors.vectors
    client_vectors = {}
    for upstream_name, vector in upstream_vectors.items():
        client_name = names.to_client(upstream_name)
        if client_name is not None:
            client_vectors[client_name] = vector.SerializeToString()

    output.Clear()
    if client_vectors.keys() == {UNNAMED_VECTOR}:
        output.vector.ParseFromString(client_vectors[UNNAMED_VECTOR])
        return
    output.vectors.SetInParent()
    for client_name, vector_data in client_vectors.items():
        output.vectors.vectors[client_name].ParseFromString(vector_data)
