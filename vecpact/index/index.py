"""An index that stores and compares only vectors of the contracts that it accepts."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Self

from numpy.typing import ArrayLike

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.data.chunking import DEFAULT_CHUNK_TOKENS, Chunker
from vecpact.data.documents import Document
from vecpact.data.sources import Sources
from vecpact.index import payload_keys
from vecpact.index.context import IndexContext
from vecpact.index.execution.cluster import Cluster
from vecpact.index.execution.factory import create_executor
from vecpact.index.filters import Where, all_of
from vecpact.index.handle import IndexHandle, create_handle, open_handle
from vecpact.index.ingest.external_vectors import ExternalVectorWriter
from vecpact.index.ingest.inputs import check_no_rejections, ingest_documents, ingest_sources
from vecpact.index.ingest.job import IngestJob
from vecpact.index.ingest.report import IngestReport
from vecpact.index.ingest.seen_ids import SeenIds
from vecpact.index.location import Location
from vecpact.index.matching import OneOrMoreEmbedders, select_contract_source
from vecpact.index.named_vector import NamedVector, StorageDtype
from vecpact.index.queries import search_by_query, search_by_vector
from vecpact.index.search import Hit
from vecpact.index.state import IndexState
from vecpact.index.stores.factory import close_on_error
from vecpact.index.stores.options import CollectionOptions
from vecpact.index.validation import find_named_vector
from vecpact.serving.embedder import Embedder
from vecpact.serving.media.types import Media
from vecpact.serving.preprocessing import encode_text


class Index:
    """A searchable set of documents in a directory or a Qdrant collection, pinned to an embedding contract.

    Use `create` or `open` to get one, and close it or use it as a context manager. Threads can share an index; their
    writes are serialized.

    Attributes:
        context: What the operations on this index receive. The other attributes are its parts.
        handle: The store and the state repository.
        store: Reads and writes points.
        states: Caches and updates the index state.
        resolver: Selects the embedder for each named vector.
    """

    def __init__(self, handle: IndexHandle, embedder: OneOrMoreEmbedders | Contract | None = None) -> None:
        self.context = IndexContext.from_handle(handle)
        self.handle = handle
        self.store = handle.store
        self.states = handle.states
        self.resolver = self.context.resolver
        self._write_lock = threading.Lock()
        if embedder is not None:
            with close_on_error(handle):
                self.resolver.attach_embedders(embedder)

    @classmethod
    def create(
        cls,
        location: Location,
        embedder: OneOrMoreEmbedders | Contract,
        *,
        chunk_tokens: int | None = DEFAULT_CHUNK_TOKENS,
        storage: str | None = None,
        quantization: str | None = None,
        shards: int | None = None,
        replicas: int | None = None,
        payload_indexes: Mapping[str, str] | None = None,
    ) -> Self:
        """Create an index with the contract of `embedder`. On a server, open it if it exists with these settings.

        Args:
            location: A directory, a URL of the form http(s)://HOST:6333/COLLECTION, or a `Collection`.
            embedder: An embedder or a bare contract. In a list of embedders, the first defines the contract.
            chunk_tokens: The maximum tokens in a chunk, which the model's limit also bounds. None disables chunking.
            storage: The dtype in which Qdrant stores the vectors: "float32", the default, or "float16".
            quantization: "scalar" or "binary". Hits are rescored with the full vectors.
            shards: The number of shards on a server.
            replicas: The replication factor on a server.
            payload_indexes: Maps a metadata key to its index type: "keyword", "integer", "float" or "bool".

        Returns:
            The open index.

        Raises:
            InputError: If a setting is invalid or differs from the existing index, or the directory is in use.
            ContractMismatch: If the index exists and does not accept `embedder`.
            ParityError: If `embedder` fails its precision check or does not reproduce the probes.
        """
        source = select_contract_source(embedder)
        if isinstance(source, Embedder):
            Chunker(source.preprocessor, chunk_tokens)  # Raises for an unusable chunk size before that is stored.
        state = IndexState(NamedVector.create(source, storage or StorageDtype.FLOAT32), chunk_tokens)
        options = CollectionOptions(quantization, shards, replicas, payload_indexes or {})

        handle = create_handle(location, state, options)
        with close_on_error(handle):
            index = cls(handle, embedder)
            index.check_settings({"chunk_tokens": chunk_tokens, "storage": storage or handle.state.active.storage})
        return index

    @classmethod
    def open(cls, location: Location, embedder: OneOrMoreEmbedders | None = None) -> Self:
        """Open an existing index.

        Args:
            location: A directory, a URL of the form http(s)://HOST:6333/COLLECTION, or a `Collection`.
            embedder: An embedder, or both embedders of a migration. By default, the bundle at the path that the index
                records is loaded when it is first needed.

        Returns:
            The open index.

        Raises:
            InputError: If there is no index at `location`.
            ContractMismatch: If the index does not accept `embedder`.
            ParityError: If `embedder` does not reproduce the index's probes.
        """
        return cls(open_handle(location), embedder)

    @property
    def contract(self) -> Contract:
        """The contract of the active vector."""
        return self.states.state.active.contract

    @property
    def embedder(self) -> Embedder:
        """The embedder that queries use."""
        return self.resolver.get_query_embedder(self.states.state).embedder

    def attach(self, embedder: OneOrMoreEmbedders) -> None:
        """Use `embedder` from now on.

        Args:
            embedder: An embedder, or both embedders of a migration.

        Raises:
            ContractMismatch: If the index does not accept `embedder`.
            ParityError: If `embedder` does not reproduce the index's probes.
        """
        self.resolver.attach_embedders(embedder)

    def add(
        self, documents: Iterable[Document], *, cluster: Cluster | None = None, progress: bool = False
    ) -> IngestReport:
        """Store documents, replacing stored documents with the same ids. Only changed text is embedded.

        Args:
            documents: The documents. An empty document removes the stored document with its id.
            cluster: Embed on this Ray cluster.
            progress: Show a progress bar.

        Returns:
            The counts of the run.

        Raises:
            InputError: If a document is rejected, for example for a repeated id. The others are stored first.
            ContractMismatch: If this client has no embedder that the active vector accepts.
        """
        with self.open_ingest_job(cluster=cluster) as job:
            ingest_documents(job, documents, progress=progress)
        check_no_rejections(job.report)
        return job.report

    def ingest(
        self,
        sources: Sources,
        *,
        prune: bool = False,
        replace: bool = False,
        allow_empty: bool = False,
        cluster: Cluster | None = None,
        progress: bool = False,
    ) -> IngestReport:
        """Synchronize the index with files and directories. Only changed text is embedded.

        Args:
            sources: The files, directories or stdin to read.
            prune: Remove the documents that `sources` no longer contain.
            replace: Let a record replace a stored document of the same id from another source.
            allow_empty: Prune even if a file or directory yields no document.
            cluster: Embed on this Ray cluster.
            progress: Show a progress bar.

        Returns:
            The counts of the run. An invalid record is counted as rejected, and does not stop the others.

        Raises:
            InputError: If `prune` is combined with stdin.
            Refused: If `prune` would remove the documents of a source that yields nothing.
            ContractMismatch: If this client has no embedder that the active vector accepts.
        """
        if prune and sources.has_stdin:
            raise InputError(
                f"{format_parameter('prune', True)} cannot be used with stdin, because a broken pipe would empty the "
                "index"
            )
        with self.open_ingest_job(cluster=cluster) as job:
            ingest_sources(job, sources, prune=prune, replace=replace, allow_empty=allow_empty, progress=progress)
        return job.report

    def add_vectors(
        self,
        ids: Sequence[str],
        vectors: ArrayLike,
        *,
        contract: Contract | None = None,
        texts: Sequence[str] | None = None,
        metadata: Sequence[JsonObject] | None = None,
    ) -> None:
        """Store vectors that were computed elsewhere, one for each document. If any row is invalid, none is stored.

        A row is verified by its provenance tag, else by embedding its text again, else by `contract`. A row that was
        verified by its text is replaced by the new embedding.

        Args:
            ids: The id of each document.
            vectors: One row for each id.
            contract: The contract of the embedder that computed `vectors`. It is required for a row without a tag,
                unless the row has a text and this client has the model.
            texts: The text of each document, from which its vector was computed.
            metadata: The metadata of each document.

        Raises:
            ContractMismatch: If the index does not accept `contract`, or the contract in a row's tag.
            InvalidVector: If a row has the wrong length, is not finite, is all zeros or does not match its text.
            ParityError: If the dtype of a row's contract is known to have failed its precision check.
            InputError: If an id is repeated, `texts` or `metadata` is invalid, or a required `contract` is missing.
        """
        document_ids = _validate_ids(ids)
        self._get_writable_state()
        writer = ExternalVectorWriter(self.context, document_ids, vectors, contract, texts, metadata)
        with self._write_lock:
            writer.write_documents()
            self.store.optimize()

    def search(self, query: str | Media, k: int = 10, where: Where | None = None) -> list[Hit]:
        """Find the documents that are nearest to a text, an image or a recording.

        Args:
            query: The query. Each span of a long recording is searched, and a document gets its best score.
            k: The maximum number of documents.
            where: A metadata filter. Each key must equal its value, or one of a list of values.

        Returns:
            The best chunk of each document, by descending score.

        Raises:
            InputError: If `query` is empty or outside the model's vocabulary, or `k` or `where` is invalid.
            ContractMismatch: If this client has no embedder that the index accepts.
        """
        return search_by_query(self.context, query, k, where)

    def search_vector(
        self, vector: ArrayLike, *, contract: Contract | None = None, k: int = 10, where: Where | None = None
    ) -> list[Hit]:
        """Find the documents that are nearest to a vector that was computed elsewhere.

        Args:
            vector: The query vector.
            contract: The contract of the embedder that computed `vector`. It is required if `vector` has no
                provenance tag.
            k: The maximum number of documents.
            where: A metadata filter. Each key must equal its value, or one of a list of values.

        Returns:
            The best chunk of each document, by descending score.

        Raises:
            ContractMismatch: If the index does not accept `contract`, or the contract in the tag of `vector`.
            InvalidVector: If `vector` has the wrong length, is not finite or is all zeros.
            InputError: If `k` or `where` is invalid, or a required `contract` is missing.
        """
        return search_by_vector(self.handle, vector, contract, k, where)

    def delete(self, ids: Iterable[str]) -> int:
        """Remove documents with all their chunks.

        Args:
            ids: The document ids. An id that is not in the index is ignored.

        Returns:
            The number of documents that were removed.

        Raises:
            InputError: If `ids` is not a collection of strings, or the index is not writable.
        """
        document_ids = _validate_ids(ids)
        self.check_writable()
        with self._write_lock:
            stored_ids = self.find_stored_ids(document_ids)
            if stored_ids:
                self.store.delete_points(all_of(self.states.state.schema.build_document_filter(document_ids)))
                self.store.optimize()
        return len(stored_ids)

    def find_stored_ids(self, ids: Sequence[str]) -> set[str]:
        """Return the subset of the document ids `ids` that is in the index."""
        if not ids:
            return set()
        schema = self.states.state.schema
        points = self.store.iter_points(all_of(schema.build_document_filter(ids)), [payload_keys.DOCUMENT_ID])
        return {schema.get_document_id(point) for point in points}

    def count(self) -> int:
        """Return the number of documents, not chunks."""
        return self.store.count_points(self.states.state.schema.first_chunk_filter)

    def check_contract(self, contract: Contract) -> None:
        """Raise ContractMismatch unless the index accepts vectors that were computed under `contract`."""
        self.states.retry_on_state_change(lambda state: find_named_vector(state, contract, self.handle.location))

    def check_settings(self, settings: Mapping[str, object]) -> None:
        """Raise InputError if "chunk_tokens" or "storage" in `settings` differs from the index. Ignore other keys."""
        state = self.states.state
        if "chunk_tokens" in settings and settings["chunk_tokens"] != state.chunk_tokens:
            raise self._build_setting_error(format_parameter("chunk_tokens", state.chunk_tokens), "vecpact copy")
        if "storage" in settings and settings["storage"] != state.active.storage:
            raise self._build_setting_error(format_parameter("storage", state.active.storage.value), "vecpact migrate")

    def check_writable(self, copy_source_id: str | None = None) -> None:
        """Raise InputError if the index is read-only, or an unfinished copy of an index other than `copy_source_id`."""
        self.store.check_writable()
        if self.states.state.copy_source_id != copy_source_id:
            raise InputError(
                f"{self.handle.location} is an unfinished copy, and resuming the copy would undo this write. "
                "Run the copy again to complete it."
            )

    @contextmanager
    def open_ingest_job(self, copy_source_id: str | None = None, cluster: Cluster | None = None) -> Iterator[IngestJob]:
        """Hold the write lock and yield an ingest job. Afterwards, optimize the store and log the job's warnings.

        Args:
            copy_source_id: The id of the source index, if the job fills an unfinished copy.
            cluster: Embed on this Ray cluster.
        """
        state = self._get_writable_state(copy_source_id)
        self.resolver.get_write_embedders(state)  # Raises for an unusable embedder before any input is read.
        with self._write_lock, closing(SeenIds()) as seen_ids:
            job = IngestJob(self.context, seen_ids, create_executor(cluster))
            yield job
            self.store.optimize()
        job.log_warnings()

    def close(self) -> None:
        """Wait for a write in progress, and release the directory or the connection."""
        with self._write_lock:
            self.handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _get_writable_state(self, copy_source_id: str | None = None) -> IndexState:
        """Return the state after checking that this client may write complete points, payloads included."""
        self.check_writable(copy_source_id)
        state = self.states.state
        if not state.schema.is_managed:
            raise InputError(
                f"the payloads of {self.handle.location} belong to an application, and this write would replace them. "
                "Write through vecpact.Guard."
            )
        return state

    def _build_setting_error(self, stored_setting: str, command: str) -> InputError:
        return InputError(
            f"{self.handle.location} was created with {stored_setting}. Use that setting, or change it with "
            f"`{command}`."
        )


@contextmanager
def open_if_location(target: Index | Location) -> Iterator[Index]:
    """Yield `target` if it is an open index. Otherwise open the index at that location for the block."""
    if isinstance(target, Index):
        yield target
    else:
        with Index.open(target) as index:
            yield index


def _validate_ids(ids: Iterable[str]) -> list[str]:
    if isinstance(ids, str):
        raise InputError("ids is one string, but it must be a list, such as [id]")
    return [encode_text(document_id, "an id").decode() for document_id in ids]
