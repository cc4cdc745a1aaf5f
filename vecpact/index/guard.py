"""Contract enforcement for an application that keeps its own Qdrant client, payloads and queries."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self

from numpy.typing import ArrayLike
from qdrant_client import AsyncQdrantClient, QdrantClient

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import Contract
from vecpact.index.blocking_client import BlockingClient, is_async_client
from vecpact.index.embedding import NamedEmbeddings, embed_documents, embed_query
from vecpact.index.embedding_inputs import EmbeddingInputs
from vecpact.index.handle import IndexHandle, create_collection
from vecpact.index.ingest.external_vectors import log_truncated_texts, validate_external_vectors
from vecpact.index.location import Collection
from vecpact.index.matching import OneOrMoreEmbedders, select_contract_source
from vecpact.index.named_vector import NamedVector
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState
from vecpact.index.stores.factory import connect_server_store
from vecpact.index.stores.options import CollectionOptions
from vecpact.index.stores.server import ServerStore
from vecpact.index.validation import VectorsByName
from vecpact.index.write_validation import check_texts

# The vectors of one point by name, as the `vector` argument of qdrant-client's PointStruct takes them.
PointVectors = dict[str, list[float]]


class Guard:
    """Computes and validates vectors for a collection that the application writes and queries itself.

    Use `attach` or `create` to get one. A guard never writes a point, and threads can share it.

    Attributes:
        handle: The store and the state repository of the collection.
        store: The store of `handle`.
        states: The state repository of `handle`.
        resolver: Selects the embedder for each named vector.
    """

    def __init__(self, handle: IndexHandle, embedder: OneOrMoreEmbedders | Contract) -> None:
        self.handle = handle
        self.store = handle.store
        self.states = handle.states
        self.resolver = EmbedderResolver(handle.states)
        self.resolver.attach_embedders(embedder)

    @classmethod
    def attach(cls, client: QdrantClient, collection: str, embedder: OneOrMoreEmbedders | Contract) -> Self:
        """Guard a collection that already has a contract.

        Args:
            client: The application's client.
            collection: The name or alias of the collection.
            embedder: An embedder, both embedders of a migration, or the contract of vectors computed elsewhere.

        Returns:
            The guard.

        Raises:
            InputError: If the collection does not exist or has no contract, or if `client` is asynchronous.
            ContractMismatch: If the collection does not accept `embedder`.
            ParityError: If `embedder` does not reproduce the collection's probes.
        """
        store = _connect_store(client, collection)
        handle = IndexHandle(store)
        store.admin.check_vector(handle.state.active)
        return cls(handle, embedder)

    @classmethod
    def create(
        cls,
        client: QdrantClient,
        collection: str,
        embedder: OneOrMoreEmbedders | Contract,
        *,
        text_field: str = "text",
        storage: str = "float32",
        **collection_arguments: object,
    ) -> Self:
        """Create a collection with the contract of `embedder`, or attach to it if it exists.

        Args:
            client: The application's client.
            collection: The name of the collection.
            embedder: An embedder or a bare contract. In a list of embedders, the first defines the contract.
            text_field: The payload key that holds each point's text, which an audit or a migration embeds again.
                It may also be a template of several keys, such as "{title} {body}".
            storage: The dtype in which Qdrant stores the vectors, "float32" or "float16".
            **collection_arguments: Passed to `client.create_collection`, for example `sparse_vectors_config`.

        Returns:
            The guard.

        Raises:
            InputError: If the collection exists without a contract, or if `client` is asynchronous.
            ContractMismatch: If the collection exists and does not accept `embedder`.
            ParityError: If `embedder` fails its precision check or does not reproduce the collection's probes.
        """
        named_vector = NamedVector.create(select_contract_source(embedder), storage)
        state = IndexState(named_vector, text_field=text_field)
        store = _connect_store(client, collection)
        return cls(create_collection(store, state, CollectionOptions(), collection_arguments), embedder)

    @property
    def contract(self) -> Contract:
        """The contract of the active vector."""
        return self.states.state.active.contract

    def documents(self, texts: Iterable[str]) -> list[PointVectors]:
        """Embed texts for a write.

        Upsert the result promptly: a migration waits only a few seconds for writes that are in progress.

        Args:
            texts: The text of each point.

        Returns:
            For each text, the `vector` argument of its point. During a migration it may hold two named vectors.

        Raises:
            InputError: If a text is empty or outside the model's vocabulary.
            ContractMismatch: If this guard has no embedder that the active vector accepts.
        """
        # A single string is kept as it is, so that `check_texts` can refuse it.
        text_sequence = texts if isinstance(texts, str) else list(texts)

        def embed_texts(state: IndexState) -> NamedEmbeddings:
            for binding in self.resolver.get_write_embedders(state):
                check_texts(binding.embedder, text_sequence)
            return embed_documents(self.resolver, state, EmbeddingInputs(text_sequence))

        embeddings = self.states.retry_on_state_change(embed_texts, is_write=True)
        log_truncated_texts(embeddings.truncated_count)
        return [
            {name: vectors[row].tolist() for name, vectors in embeddings.vectors.items()}
            for row in range(len(text_sequence))
        ]

    def query(self, text: str) -> tuple[str, list[float]]:
        """Embed a query.

        Args:
            text: The query.

        Returns:
            The vector name and the vector, for the `using` and `query` arguments of `client.query_points`.

        Raises:
            InputError: If `text` is empty or outside the model's vocabulary.
            ContractMismatch: If this guard has no embedder that the collection accepts.
        """
        embedding = self.states.retry_on_state_change(lambda state: embed_query(self.resolver, state, text))
        return embedding.named_vector.name, embedding.vectors[0].tolist()

    def check(
        self, vectors: ArrayLike, *, contract: Contract | None = None, texts: Sequence[str] | None = None
    ) -> list[PointVectors]:
        """Verify and normalize vectors that were computed elsewhere, for a write.

        A row is verified by its provenance tag, else by embedding its text again, else by `contract`. A row that was
        verified by its text is replaced by the new embedding.

        Args:
            vectors: One row for each point.
            contract: The contract of the embedder that computed `vectors`. It is required for a row without a tag,
                unless the row has a text and this guard has the model.
            texts: The text of each point, from which its vector was computed.

        Returns:
            For each row, the `vector` argument of its point. During a migration it may hold two named vectors.

        Raises:
            ContractMismatch: If the collection does not accept `contract`, or the contract in a row's tag.
            InvalidVector: If a row has the wrong length, is not finite, is all zeros or does not match its text.
            ParityError: If the dtype of a row's contract is known to have failed its precision check.
            InputError: If `texts` is invalid, or a required `contract` is missing.
        """
        validate = partial(validate_external_vectors, self.resolver, vectors=vectors, texts=texts, contract=contract)
        return list(map(_convert_to_lists, self.states.retry_on_state_change(validate, is_write=True)))


class AsyncGuard:
    """A `Guard` for an AsyncQdrantClient.

    Use `attach` or `create` to get one. The model runs in a worker thread, so it does not block the event loop. Each
    method has the arguments, result and errors of the `Guard` method of the same name.
    """

    def __init__(self, guard: Guard, client: BlockingClient) -> None:
        self._guard = guard
        self._client = client

    @classmethod
    async def attach(cls, client: AsyncQdrantClient, collection: str, embedder: OneOrMoreEmbedders | Contract) -> Self:
        """Guard a collection that already has a contract. See `Guard.attach`."""
        blocking_client = _create_blocking_client(client)
        guard = await blocking_client.run_in_thread(
            Guard.attach, blocking_client.to_qdrant_client(), collection, embedder
        )
        return cls(guard, blocking_client)

    @classmethod
    async def create(
        cls,
        client: AsyncQdrantClient,
        collection: str,
        embedder: OneOrMoreEmbedders | Contract,
        *,
        text_field: str = "text",
        storage: str = "float32",
        **collection_arguments: object,
    ) -> Self:
        """Create a collection with the contract of `embedder`, or attach to it if it exists. See `Guard.create`."""
        blocking_client = _create_blocking_client(client)
        guard = await blocking_client.run_in_thread(
            Guard.create,
            blocking_client.to_qdrant_client(),
            collection,
            embedder,
            text_field=text_field,
            storage=storage,
            **collection_arguments,
        )
        return cls(guard, blocking_client)

    async def documents(self, texts: Iterable[str]) -> list[PointVectors]:
        """Embed texts for a write. See `Guard.documents`."""
        return await self._client.run_in_thread(self._guard.documents, texts)

    async def query(self, text: str) -> tuple[str, list[float]]:
        """Embed a query. See `Guard.query`."""
        return await self._client.run_in_thread(self._guard.query, text)

    async def check(
        self, vectors: ArrayLike, *, contract: Contract | None = None, texts: Sequence[str] | None = None
    ) -> list[PointVectors]:
        """Verify and normalize vectors that were computed elsewhere, for a write. See `Guard.check`."""
        return await self._client.run_in_thread(self._guard.check, vectors, contract=contract, texts=texts)


def _connect_store(client: QdrantClient, collection: str) -> ServerStore:
    if is_async_client(client):
        raise InputError("Guard needs a QdrantClient, but got an asynchronous client; use vecpact.AsyncGuard with it")
    # The application's own requests follow an alias when it moves, so the guard must follow it too.
    return connect_server_store(Collection(client, collection), follow_alias=True)


def _create_blocking_client(client: AsyncQdrantClient) -> BlockingClient:
    if not is_async_client(client):
        raise InputError("AsyncGuard needs an AsyncQdrantClient; use vecpact.Guard with a synchronous client")
    return BlockingClient(client)


def _convert_to_lists(vectors_by_name: VectorsByName) -> PointVectors:
    return {name: vector.tolist() for name, vector in vectors_by_name.items()}
