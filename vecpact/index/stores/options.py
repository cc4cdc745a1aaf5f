"""Options for how Qdrant stores a new index."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from vecpact.contract.errors import InputError, format_value
from vecpact.index import payload_keys
from vecpact.index.filters import build_payload_paths

QUANTIZATIONS = ("scalar", "binary")
PAYLOAD_INDEX_TYPES = ("keyword", "integer", "float", "bool")
SCALAR_QUANTILE = 0.99  # the share of values that the int8 range covers; outliers are clipped


class CollectionKeywords(TypedDict, total=False):
    """The attributes of `CollectionOptions`, for functions that accept them as keyword arguments."""

    quantization: str | None
    shards: int | None
    replicas: int | None
    payload_indexes: Mapping[str, str]


@dataclass(frozen=True)
class CollectionOptions:
    """How Qdrant stores a new index. None of this is part of the contract.

    Attributes:
        quantization: One of QUANTIZATIONS, or None. Search results are rescored with the full vectors.
        shards: The number of shards, on a server.
        replicas: The number of copies of each shard, on a server.
        payload_indexes: Maps each metadata key to index to one of PAYLOAD_INDEX_TYPES.
    """

    quantization: str | None = None
    shards: int | None = None
    replicas: int | None = None
    payload_indexes: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.quantization is not None and self.quantization not in QUANTIZATIONS:
            raise InputError(
                f"unknown quantization {format_value(self.quantization)}; choose {' or '.join(QUANTIZATIONS)}"
            )
        for key, index_type in self.payload_indexes.items():
            if index_type not in PAYLOAD_INDEX_TYPES:
                raise InputError(
                    f"the payload index {format_value(key)} has the unknown type {format_value(index_type)}; choose "
                    f"from {', '.join(PAYLOAD_INDEX_TYPES)}"
                )

    def get_indexed_paths(self) -> dict[str, str]:
        """Return the index type of each payload path that `payload_indexes` refers to."""
        index_types = {}
        for key, index_type in self.payload_indexes.items():
            for path in build_payload_paths(key):
                index_types[f"{payload_keys.METADATA}.{path}"] = index_type
        return index_types
