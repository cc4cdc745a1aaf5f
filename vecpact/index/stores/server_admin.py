"""Administration of a collection on a server: its creation, metadata, named vectors, aliases and version checks."""

import json
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count

from packaging.version import Version

from vecpact.contract.errors import (
    AlreadyExistsError,
    InputError,
    NotFoundError,
    VecpactError,
    format_value,
)
from vecpact.contract.json_types import JsonObject
from vecpact.index import payload_keys
from vecpact.index.collection_metadata import (
    build_vector_params,
    check_vector_params,
    decode_metadata,
    encode_state_metadata,
    get_dense_vectors,
    get_encoded_metadata,
)
from vecpact.index.location import check_collection_name
from vecpact.index.named_vector import VECTOR_NAME_PREFIX, NamedVector
from vecpact.index.state import STATE_KEY, IndexState
from vecpact.index.stores.connection import ServerConnection
from vecpact.index.stores.options import CollectionOptions

logger = logging.getLogger("vecpact")

FLUSH_INTERVALS = 2  # to wait for, because the first flush may have started just before the last write

_INHERITED_VECTOR_SETTINGS = ("on_disk", "memory", "hnsw_config", "quantization_config")
_MANAGED_PAYLOAD_INDEXES: dict[str, str | JsonObject] = {
    payload_keys.DOCUMENT_ID: {"type": "keyword", "enable_hnsw": False},
    payload_keys.CHUNK_INDEX: {"type": "integer", "enable_hnsw": False},
}
_POLL_SECONDS = 0.25
_FIRST_LOGGED_POLL = 4
_POLLS_PER_LOG = 60


class CollectionAdmin:
    """Reads and changes everything about one collection except its points.

    Attributes:
        shard_count: The number of shards, as of the last call of `describe`.
    """

    def __init__(self, connection: ServerConnection, collection_name: str) -> None:
        self.shard_count = 1
        self._connection = connection
        self._location = connection.location
        self._name = collection_name
        self._metadata_cache: tuple[JsonObject, JsonObject] = ({}, {})  # encoded and decoded; one value, for threads

    def describe(self) -> JsonObject:
        """Return the collection's status and configuration in the format of the REST API, or raise NotFoundError."""
        try:
            description = self._connection.reader.describe_collection(self._name)
        except NotFoundError:
            raise NotFoundError(f"there is no collection at {self._location}. Check the name, or create it.") from None
        self.shard_count = description["config"]["params"].get("shard_number") or 1
        return description

    def create_collection(
        self, state: IndexState, options: CollectionOptions, client_arguments: Mapping[str, object]
    ) -> None:
        """Create the collection with `state` in its metadata. An existing collection is left unchanged."""
        self.require_metadata_support()
        client = self._connection.client
        if client.has_collection(self._name):
            return

        vector_params = {state.active.name: build_vector_params(state.active)}
        metadata = encode_state_metadata(state)
        with suppress(AlreadyExistsError):  # another client created it meanwhile
            client.create_collection(self._name, vector_params, metadata, options, client_arguments)

    def create_payload_indexes(self, options: CollectionOptions) -> None:
        """Create the indexes that vecpact's own payloads need, and those that `options` name."""
        if self._connection.is_local_mode:  # it has no payload indexes
            return
        for path, schema in {**_MANAGED_PAYLOAD_INDEXES, **options.get_indexed_paths()}.items():
            self._connection.client.create_payload_index(self._name, path, schema)

    def has_contract(self) -> bool:
        """Return whether the collection has an index state."""
        return STATE_KEY in get_encoded_metadata(self.describe())

    def read_metadata(self) -> JsonObject:
        """Return vecpact's metadata keys with their decoded values.

        Raises:
            InputError: If the collection has no contract, or a value is damaged.
        """
        encoded_metadata = get_encoded_metadata(self.describe())
        if STATE_KEY not in encoded_metadata:
            self.require_metadata_support()
            raise InputError(
                f"{self._location} has no contract. Add one with `vecpact adopt`, or use the name of a new collection."
            )

        cached_encoded_metadata, metadata = self._metadata_cache
        if encoded_metadata != cached_encoded_metadata:
            metadata = decode_metadata(encoded_metadata, self._location)
            self._metadata_cache = (encoded_metadata, metadata)
        return metadata

    def write_metadata(self, changes: Mapping[str, object]) -> None:
        """Encode and store each value of `changes`. None removes a key."""
        encoded_changes = {key: None if value is None else json.dumps(value) for key, value in changes.items()}
        if encoded_changes:
            self._connection.client.update_metadata(self._name, encoded_changes)

    def read_dense_vectors(self) -> dict[str, JsonObject]:
        """Return the parameters of each dense vector. An unnamed vector has the name ""."""
        return get_dense_vectors(self.describe())

    def check_vector(self, named_vector: NamedVector) -> None:
        """Check that the collection can store the vectors of `named_vector` unchanged.

        Raises:
            VecpactError: If the collection has no vector with that name.
            ContractMismatch: If the vector has another dimension, distance or datatype.
        """
        name = named_vector.name
        dense_vectors = self.read_dense_vectors()
        if self._connection.is_local_mode and name.startswith(VECTOR_NAME_PREFIX) and name in dense_vectors:
            # Local mode does not record the datatype of an added vector.
            dense_vectors = {name: dense_vectors[name] | {"datatype": named_vector.storage.value}}
        check_vector_params(named_vector, dense_vectors, self._location)

    def add_vector(self, named_vector: NamedVector, source: NamedVector) -> None:
        """Add a named vector unless it exists, and give it the memory, HNSW and quantization settings of `source`."""
        client = self._connection.client
        vectors = self.read_dense_vectors()
        if named_vector.name not in vectors:
            client.create_vector(self._name, named_vector.name, build_vector_params(named_vector))

        # Qdrant creates a vector only with default settings, so this needs a second request.
        settings = {key: vectors[source.name].get(key) for key in _INHERITED_VECTOR_SETTINGS}
        if any(value is not None for value in settings.values()):
            client.update_vector_settings(self._name, named_vector.name, settings)

    def drop_vector(self, vector_name: str) -> None:
        """Remove a named vector, if the collection has it."""
        if vector_name not in self.read_dense_vectors():
            return
        client = self._connection.client
        if not vector_name and not client.create_transport(self._name).can_drop_unnamed_vector:
            raise VecpactError(
                "Qdrant can drop an unnamed vector only over gRPC. Set QDRANT_GRPC_PORT, and run this again."
            )
        client.delete_vector(self._name, vector_name)

    def set_alias(self, alias: str, *, dry_run: bool = False) -> None:
        """Point `alias` at the collection. With `dry_run`, only check that the name can be used.

        Raises:
            InputError: If `alias` is invalid or is the name of a collection.
        """
        is_existing_alias = check_collection_name(alias) in self._connection.reader.read_aliases()
        if not is_existing_alias and self._connection.client.has_collection(alias):
            raise InputError(f"{format_value(alias)} is a collection, so it cannot be an alias. Choose another name.")
        if not dry_run:
            self._connection.client.set_alias(self._name, alias)

    def wait_for_flush(self) -> None:
        """Wait until Qdrant's periodic flush has written all earlier changes. No request forces a flush."""
        if not self._connection.is_local_mode:
            time.sleep(FLUSH_INTERVALS * self.describe()["config"]["optimizer_config"]["flush_interval_sec"])

    def wait_for_optimizers(self) -> None:
        """Wait until Qdrant has built its search index, or raise VecpactError if that fails."""
        for poll_number in count(1):
            description = self.describe()
            status = description["status"]
            if status == "green":
                return
            if status == "red":
                raise VecpactError(
                    f"{self._location} cannot build its search index: {description['optimizer_status']}. See the "
                    "server's log."
                )
            if status == "grey":  # after a restart, the optimizers wait for an update
                self._connection.client.start_optimizers(self._name)

            if poll_number % _POLLS_PER_LOG == _FIRST_LOGGED_POLL:
                indexed_count = f"{description['indexed_vectors_count']:,}"
                logger.info("Waiting for Qdrant's search index: %s vectors so far", indexed_count)
            time.sleep(_POLL_SECONDS)

    def check_automatic_sharding(self) -> None:
        """Raise InputError if the collection uses custom shard keys."""
        if self.describe()["config"]["params"].get("sharding_method") == "custom":
            raise InputError(
                f"{self._location} uses custom shard keys, and vecpact cannot repair, migrate or delete points that "
                "need one. Use a collection with automatic sharding."
            )

    def require_metadata_support(self) -> None:
        """Raise VecpactError if the server is too old to store metadata with a collection."""
        self.require_version("1.16", "storing a contract in a collection")

    def require_version(self, version: str, purpose: str, alternative: str = "") -> None:
        """Raise VecpactError if the server is older than `version`.

        Args:
            version: The minimum version.
            purpose: What needs that version, for the message.
            alternative: What the user can do instead of upgrading, such as "use `vecpact copy`".
        """
        if self._server_version < Version(version):
            advice = f"Upgrade it, or {alternative}." if alternative else "Upgrade it."
            raise VecpactError(
                f"{purpose} needs Qdrant {version}, and {self._location} runs {self._server_version}. {advice}"
            )

    @cached_property
    def _server_version(self) -> Version:
        """The version without a pre-release suffix, so that a development build counts as its release."""
        return Version(Version(self._connection.client.read_server_version()).base_version)
