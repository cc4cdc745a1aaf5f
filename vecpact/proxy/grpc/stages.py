"""The stages of a request, which are its queries and prefetches, in each of Qdrant's query protocols."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from google.protobuf.message import Message

from vecpact.proxy.grpc.messages import find_messages, has_field
from vecpact.proxy.grpc.vectors import decode_floats, read_vector, read_vector_input, write_dense_vector
from vecpact.proxy.operations import LookupSource, Opaque, QueryStage, StageRoute, VectorValue
from vecpact.proxy.vector_names import UNNAMED_VECTOR


@dataclass(frozen=True)
class EncodedStage:
    """A stage, and where its parts are in the request.

    Attributes:
        stage: What the gateway checks.
        message: The query or prefetch.
        name_field: The field of `message` that names the vector to search.
        input_messages: The message that holds each of `stage.inputs`.
    """

    stage: QueryStage
    message: Message
    name_field: str
    input_messages: list[Message]

    def apply_route(self, route: StageRoute) -> None:
        """Write the gateway's vector names and vectors into the request."""
        if route.using != self.stage.using:
            setattr(self.message, self.name_field, route.using)
        if route.lookup_vector is not None:
            self.message.lookup_from.vector_name = route.lookup_vector

        for input_message, values in zip(self.input_messages, route.vectors, strict=True):
            if values is None:
                continue
            if input_message is self.message:  # a Search request holds its vector directly
                input_message.vector[:] = [values.tobytes()]
            else:
                write_dense_vector(input_message, values)


type StageReader = Callable[[Message], list[EncodedStage]]
type _Input = tuple[Message, VectorValue]


def read_query_stages(query: Message) -> list[EncodedStage]:
    """Return the stages of a Query request: itself, and its prefetches at any depth."""
    stages = []
    for message in (query, *find_messages(query, "PrefetchQuery")):
        if has_field(message.query, "text"):  # its `using` is a payload field
            continue
        inputs = [(item, read_vector_input(item)) for item in find_messages(message.query, "VectorInput")]
        stages.append(_build_stage(message, inputs, lookup=_read_lookup_source(message, default_vector=None)))
    return stages


def read_search_stages(search: Message) -> list[EncodedStage]:
    """Return the one stage of a Search request."""
    value = Opaque.SPARSE if search.HasField("sparse_indices") else decode_floats(search.vector)
    return [_build_stage(search, [(search, value)], name_field="vector_name")]


def read_recommend_stages(recommend: Message) -> list[EncodedStage]:
    """Return the one stage of a Recommend request."""
    return [_read_example_stage(recommend, [*recommend.positive, *recommend.negative])]


def read_discover_stages(discover: Message) -> list[EncodedStage]:
    """Return the one stage of a Discover request."""
    point_ids = [example.id for example in find_messages(discover, "VectorExample") if example.HasField("id")]
    return [_read_example_stage(discover, point_ids)]


def read_matrix_stages(matrix: Message) -> list[EncodedStage]:
    """Return the one stage of a SearchMatrix request, which compares stored vectors."""
    return [_build_stage(matrix, [(matrix, Opaque.POINT_ID)])]


def _read_example_stage(request: Message, point_ids: Iterable[Message]) -> EncodedStage:
    """Read a Recommend or Discover request. Unlike a Query, it looks up the unnamed vector by default."""
    inputs: list[_Input] = [(point_id, Opaque.POINT_ID) for point_id in point_ids]
    inputs.extend((vector, read_vector(vector)) for vector in find_messages(request, "Vector"))
    return _build_stage(request, inputs, lookup=_read_lookup_source(request, default_vector=UNNAMED_VECTOR))


def _build_stage(
    message: Message, inputs: list[_Input], *, name_field: str = "using", lookup: LookupSource | None = None
) -> EncodedStage:
    stage = QueryStage(getattr(message, name_field), [value for _, value in inputs], lookup)
    return EncodedStage(stage, message, name_field, [input_message for input_message, _ in inputs])


def _read_lookup_source(message: Message, default_vector: str | None) -> LookupSource | None:
    if not message.HasField("lookup_from"):
        return None
    location = message.lookup_from
    vector_name = location.vector_name if location.HasField("vector_name") else default_vector
    return LookupSource(location.collection_name, vector_name)
