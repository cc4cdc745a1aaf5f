"""The state of an index: its named vectors, its settings and the phase of its migration."""

import secrets
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Self

from vecpact.contract.dtypes import get_min_cosine
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.index.client_vector import ClientVector
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.previous_models import PreviousModel
from vecpact.utils.json_files import parse_versioned_json

FORMAT_VERSION = 1
REFRESH_SECONDS = 5.0  # the `refresh_seconds` of a new index on a server
RESTORE_ADVICE = "Restore it from a backup, or ingest into a new index."

# Qdrant merges metadata by top-level key, so each value that is written without the lock has a key of its own. All of
# vecpact's keys start with STATE_KEY.
STATE_KEY = "vecpact"
INCOMPLETE_WRITE_KEY = "vecpact-late-write"

_UNKNOWN_DTYPE = "unknown"


class Phase(StrEnum):
    """The step that a migration has reached. The values are stored."""

    IDLE = "steady"  # there is no migration
    BACKFILLING = "filling"  # the new vector is inactive and is being computed
    CUT_OVER = "switched"  # the new vector is active
    ROLLED_BACK = "rolled back"  # the new vector is inactive again
    FINISHING = "finishing"  # the inactive vector is about to be dropped


@dataclass(frozen=True)
class IndexState:
    """What an index is pinned to. It is stored in a collection's metadata, or in a directory's state file.

    Attributes:
        active: The named vector that queries use.
        chunk_tokens: The maximum number of tokens in a chunk. With None, each document is one point.
        text_field: Where the payloads hold the embedded text, if they are an application's own. See `PayloadSchema`.
        inactive: The other named vector, during a migration.
        phase: The step that the migration has reached.
        id: A random value that distinguishes this index from an earlier or later one with the same name.
        base_directory: The directory to which file ids are relative. By default, the parent of the index directory.
        refresh_seconds: How long a client may use a cached copy of the state.
        copy_source_id: The `id` of the index of which this one is an unfinished copy.
        last_incomplete_write_at: When a backfill last found a write that lacked one of the vectors, in ISO format.
        client_vector: The vector that the application's clients know, once it is recorded. See `get_client_vector`.
        previous_models: The contracts that finished migrations have replaced, oldest first.
    """

    active: NamedVector
    chunk_tokens: int | None = None
    text_field: str | None = None
    inactive: NamedVector | None = None
    phase: Phase = Phase.IDLE
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    base_directory: str | None = None
    refresh_seconds: float = 0
    copy_source_id: str | None = None
    last_incomplete_write_at: str | None = None
    client_vector: ClientVector | None = None
    previous_models: tuple[PreviousModel, ...] = ()

    @cached_property
    def named_vectors(self) -> list[NamedVector]:
        """The vectors that every write must include, the active one first."""
        if self.inactive is None or self.phase == Phase.FINISHING:
            return [self.active]
        return [self.active, self.inactive]

    @property
    def complete_vectors(self) -> list[NamedVector]:
        """The vectors that a query may search: `named_vectors`, except one that is still being backfilled."""
        return [self.active] if self.phase == Phase.BACKFILLING else self.named_vectors

    @property
    def vector_names(self) -> list[str]:
        """The names of `named_vectors`."""
        return [named_vector.name for named_vector in self.named_vectors]

    @property
    def accepted_contracts(self) -> list[Contract]:
        """The contracts that any of `named_vectors` accepts."""
        contracts = []
        for named_vector in self.named_vectors:
            contracts += named_vector.accepted_contracts
        return contracts

    @property
    def previous_contracts(self) -> list[Contract]:
        """The contracts of `previous_models`."""
        return [previous_model.contract for previous_model in self.previous_models]

    @cached_property
    def schema(self) -> PayloadSchema:
        """The layout of the index's payloads."""
        return PayloadSchema(self.text_field)

    def get_client_vector(self) -> ClientVector:
        """Return the recorded client vector or, without one, the vector that the index had before its migration."""
        if self.client_vector is not None:
            return self.client_vector

        oldest_vector = self.inactive if self.inactive and self.phase is Phase.CUT_OVER else self.active
        return ClientVector(oldest_vector.name, oldest_vector.contract.dimension)

    def get_min_cosine(self, named_vector: NamedVector, *, is_tagged: bool = False) -> float:
        """Return the lowest acceptable cosine similarity between a stored vector and a new embedding of its text.

        Args:
            named_vector: The vector's name and contracts.
            is_tagged: Whether a tag shows that one of the accepted contracts computed the stored vector.
        """
        dtypes = [contract.dtype for contract in named_vector.accepted_contracts]
        if not self.schema.is_managed and not is_tagged:
            dtypes.append(_UNKNOWN_DTYPE)  # an application may have computed its vectors with any runtime
        return min(map(get_min_cosine, dtypes))

    def with_server_defaults(self) -> Self:
        """Return the state to store in a new collection on a server.

        Other clients can change it, so it gets a refresh interval. A collection has no parent directory, so file ids
        are relative to the working directory of its creator.
        """
        base_directory = self.base_directory or None
        if base_directory is None and self.schema.is_managed:
            base_directory = str(Path.cwd())
        return replace(self, base_directory=base_directory, refresh_seconds=REFRESH_SECONDS)

    def to_json(self) -> JsonObject:
        """Return the value to store under STATE_KEY."""
        data: JsonObject = {
            "format": FORMAT_VERSION,
            "id": self.id,
            "phase": self.phase.value,
            "chunk_tokens": self.chunk_tokens,
            "text_field": self.text_field,
            "anchor": self.base_directory,
            "refresh_seconds": self.refresh_seconds,
            "copying": self.copy_source_id,
            "vector": self.active.to_json(),
            "inactive": self.inactive.to_json() if self.inactive else None,
        }
        if self.client_vector is not None:
            data["client_vector"] = self.client_vector.to_json()
        if self.previous_models:
            data["previous_models"] = [previous_model.to_json() for previous_model in self.previous_models]
        return data

    @classmethod
    def from_metadata(cls, metadata: JsonObject, location: str) -> Self:
        """Parse the state from all of vecpact's metadata keys.

        Args:
            metadata: The result of `Store.read_metadata`.
            location: The index's location, for error messages.

        Raises:
            InputError: If the state is damaged.
            VecpactError: If its format is newer than FORMAT_VERSION.
        """
        description = f"the contract of {location}"
        with parse_versioned_json(description, lambda: metadata[STATE_KEY], FORMAT_VERSION, RESTORE_ADVICE) as data:
            return cls(
                active=NamedVector.from_json(data["vector"], metadata),
                chunk_tokens=data["chunk_tokens"],
                text_field=data["text_field"],
                inactive=NamedVector.from_json(data["inactive"], metadata) if data["inactive"] else None,
                phase=Phase(data["phase"]),
                id=data["id"],
                base_directory=data["anchor"],
                refresh_seconds=data["refresh_seconds"],
                copy_source_id=data["copying"],
                last_incomplete_write_at=metadata.get(INCOMPLETE_WRITE_KEY),
                client_vector=ClientVector.from_json(data["client_vector"]) if "client_vector" in data else None,
                previous_models=tuple(map(PreviousModel.from_json, data.get("previous_models", ()))),
            )
