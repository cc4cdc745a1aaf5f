"""The parts of a request that the guard needs, in a form that does not depend on the protocol.

A transport builds these from its request, and applies the guard's result to that request. Vector names are the
client's, and "" is the unnamed vector.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from vecpact.contract.vectors import Vectors
from vecpact.index.points import PointId

type DenseVector = list[float] | Vectors  # the items of a list are not validated yet


@dataclass(frozen=True, slots=True)
class Document:
    """A text in place of a vector. For a guarded vector, the contract selects the model and `model` is ignored."""

    text: str
    model: str


@dataclass(frozen=True, slots=True)
class MultiVector:
    """Several dense vectors under one name."""

    rows: Sequence[DenseVector]


class Opaque(Enum):
    """A vector input whose content the guard does not read."""

    SPARSE = auto()
    POINT_ID = auto()  # in a query: the stored vector of that point
    INFERENCE = auto()  # an image or an object for Qdrant's own inference service


type VectorValue = DenseVector | Document | MultiVector | Opaque


@dataclass(slots=True)
class PointWrite:
    """One point of an upsert or a vector update.

    Attributes:
        id: The point's id.
        vectors: The vectors by name.
        payload: The payload of an upsert. Only the keys in `CollectionView.text_keys` are read.
        guarded_vectors: The guard's result, by upstream name. It replaces every vector whose name is guarded.
    """

    id: PointId
    vectors: dict[str, VectorValue]
    payload: Mapping[str, object]
    guarded_vectors: dict[str, Vectors] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class UpsertPoints:
    """Replaces points.

    Attributes:
        points: The new points.
        shard_key: The shard key selector, in the form of the REST API.
        is_conditional: Whether an update filter or an update mode can make Qdrant skip a point.
    """

    points: list[PointWrite]
    shard_key: object = None
    is_conditional: bool = False


@dataclass(frozen=True, slots=True)
class UpdateVectors:
    """Replaces vectors of existing points, whose payloads stay."""

    points: list[PointWrite]
    shard_key: object = None


@dataclass(frozen=True, slots=True)
class DeleteVectors:
    """Removes the vectors with these names from points."""

    names: list[str]


class PayloadAction(Enum):
    """What a payload operation does. The values are Qdrant's names."""

    SET = "set_payload"
    OVERWRITE = "overwrite_payload"
    DELETE = "delete_payload"
    CLEAR = "clear_payload"


@dataclass(frozen=True, slots=True)
class ChangePayload:
    """Changes the payloads of existing points, whose vectors stay.

    Attributes:
        action: The kind of change.
        point_ids: The points, or None if the operation has a filter.
        payload: The values to write. Of the keys outside `CollectionView.text_keys`, only the names are read.
        key: The path under which `payload` is written.
        deleted_keys: The paths to delete.
        shard_key: The shard key selector, in the form of the REST API.
    """

    action: PayloadAction
    point_ids: Sequence[PointId] | None
    payload: Mapping[str, object] = field(default_factory=dict)
    key: str | None = None
    deleted_keys: Sequence[str] = ()
    shard_key: object = None


type WriteOperation = UpsertPoints | UpdateVectors | DeleteVectors | ChangePayload


@dataclass(frozen=True, slots=True)
class LookupSource:
    """The collection and the vector from which a query reads the vectors of its point ids."""

    collection: str
    vector: str | None


@dataclass(frozen=True, slots=True)
class QueryStage:
    """A query or one of its prefetches.

    Attributes:
        using: The name of the vector to search.
        inputs: Every vector input of the stage. A fusion, for example, has none.
        lookup: Where point ids are looked up. With None, in the searched vector.
    """

    using: str
    inputs: list[VectorValue]
    lookup: LookupSource | None = None


@dataclass(frozen=True, slots=True)
class StageRoute:
    """The changes that a query stage needs before it is forwarded.

    Attributes:
        using: The upstream name of the vector to search.
        vectors: For each input, the vector that replaces it, or None to leave it as it is.
        lookup_vector: The upstream name of the vector in the lookup collection, or None to leave it as it is.
    """

    using: str
    vectors: list[Vectors | None]
    lookup_vector: str | None = None


@dataclass(frozen=True, slots=True)
class DenseParams:
    """The parameters of a dense vector, with the values of the REST API, such as "Cosine" and "float16"."""

    size: int
    distance: str
    datatype: str | None = None
    is_multivector: bool = False
