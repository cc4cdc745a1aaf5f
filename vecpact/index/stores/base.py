"""The interface that an index directory and a collection on a server share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple

from vecpact.contract.errors import NotFoundError
from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors
from vecpact.index.filters import Filter, all_of, has_id, has_vector
from vecpact.index.named_vector import NamedVector
from vecpact.index.points import Point, PointId

PAGE_SIZE = 1024  # points
MIN_HNSW_EF = 256  # the smallest candidate list of an HNSW search
QUANTIZATION_OVERSAMPLING = 2  # the number of candidates to rescore with full vectors, for each result

type PayloadFields = Sequence[str] | bool  # the fields to read; True for all, and False for none


class PointPage(NamedTuple):
    """One page of a scroll.

    Attributes:
        points: The points, in the order of their ids.
        next_offset: The offset of the next page, or None if this is the last one.
    """

    points: list[Point]
    next_offset: PointId | None


class ScoredPoint(NamedTuple):
    """One result of a search.

    Attributes:
        score: The cosine similarity to the query. It is NaN if the stored vector contains NaN.
        point: The point, without vectors.
    """

    score: float
    point: Point


class Store(ABC):
    """Reads and writes the points and the raw metadata of one index.

    A store does not validate vectors, and neither does Qdrant. Callers must do that before they write.

    Attributes:
        location: The index's location, as a command would name it.
        is_directory: Whether this is the embedded engine on a directory.
        follows_alias: Whether the store addresses an alias, which may move to another collection at any time.
    """

    location: str
    is_directory = False
    follows_alias = False

    @abstractmethod
    def read_metadata(self) -> JsonObject:
        """Return vecpact's metadata keys with their values. The caller must not modify the result."""

    @abstractmethod
    def write_metadata(self, changes: Mapping[str, object]) -> None:
        """Replace the entire value of each key in `changes`. None removes a key, and other keys are kept."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[object]:
        """Return the lock for changes to the index state. It must never be held during long work."""

    @abstractmethod
    def add_vector(self, named_vector: NamedVector, source: NamedVector) -> None:
        """Add a named vector with the memory, HNSW and quantization settings of `source`."""

    @abstractmethod
    def drop_vector(self, vector_name: str) -> None:
        """Remove a named vector from the collection and from all of its points."""

    @abstractmethod
    def upsert_points(self, points: Sequence[Point]) -> None:
        """Insert or replace points. Call this through `IndexHandle.upsert_points`, which checks their vector names."""

    @abstractmethod
    def _write_vectors(self, points: Sequence[Point], condition: Filter) -> None:
        """Set the vectors of the points that satisfy `condition`.

        Raises:
            NotFoundError: If a point no longer exists. Some of the others may have been updated.
        """

    @abstractmethod
    def delete_points(self, filter: Filter) -> None:
        """Delete the points that match `filter`."""

    @abstractmethod
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None = None,
    ) -> PointPage:
        """Read up to `limit` points that match `filter`, starting with the id `offset`."""

    @abstractmethod
    def sample_ids(self, filter: Filter, limit: int) -> list[PointId]:
        """Return the ids of up to `limit` random points that match `filter`."""

    @abstractmethod
    def query_points(
        self,
        vector_name: str,
        vector: Vectors,
        limit: int,
        filter: Filter | None,
        fields: Sequence[str] = (),
        excluded_fields: Sequence[str] = (),
    ) -> list[ScoredPoint]:
        """Return the points that are nearest to `vector`, best first.

        Args:
            vector_name: The named vector to search.
            vector: The query vector.
            limit: The maximum number of points.
            filter: The condition that the points must satisfy.
            fields: The payload fields to return. By default, all except `excluded_fields`.
            excluded_fields: The payload fields to leave out, if `fields` is empty.
        """

    @abstractmethod
    def count_points(self, filter: Filter | None = None) -> int:
        """Return the exact number of points that match `filter`."""

    @abstractmethod
    def count_indexed_vectors(self) -> int:
        """Return the number of vectors in the HNSW index, summed over all named vectors."""

    @abstractmethod
    def flush(self) -> None:
        """Wait until all earlier writes are on disk."""

    @abstractmethod
    def optimize(self, *, wait: bool = False) -> None:
        """Build the search index. A server does that by itself, so there this only waits for it if `wait` is set."""

    @abstractmethod
    def close(self) -> None:
        """Release the store's files or connections."""

    def check_migratable(self) -> None:
        """Raise VecpactError if a named vector cannot be added."""
        return

    def check_writable(self) -> None:
        """Raise InputError if the store is known to be read-only."""
        return

    def check_available(self) -> None:
        """Raise VecpactError, without retrying, if the store does not respond."""
        return

    def find_split_documents(self, points: Sequence[Point]) -> set[str]:
        """Return the ids of the documents whose chunks `upsert_points(points)` does not write in one atomic step."""
        return set()

    def read_versions(
        self, named_vector: NamedVector, filter: Filter, limit: int, version_fields: Sequence[str]
    ) -> dict[PointId, object]:
        """Return, for a stable subset of the points, a value that changes whenever the point is written.

        Args:
            named_vector: The vector that the points must have.
            filter: The condition that the points must satisfy.
            limit: The maximum number of points.
            version_fields: The payload fields that stand in for the version, if the store does not report one.
        """
        page = self.scroll_page(all_of(filter, has_vector(named_vector.name)), version_fields, (), limit)
        return {point.id: point.payload for point in page.points}

    def update_vectors(self, points: Sequence[Point], condition: Filter) -> None:
        """Set the vectors of the points that still exist and satisfy `condition`.

        Their payloads and their other named vectors are kept.
        """
        while points:
            try:
                self._write_vectors(points, condition)
                return
            except NotFoundError:
                id_filter = all_of(has_id(point.id for point in points))
                existing_ids = {point.id for point in self.iter_points(id_filter, False)}
                points = [point for point in points if point.id in existing_ids]

    def iter_pages(
        self, filter: Filter | None, fields: PayloadFields, vector_names: Sequence[str] = (), page_size: int = PAGE_SIZE
    ) -> Iterator[list[Point]]:
        """Yield the points that match `filter` in non-empty pages, in the order of their ids."""
        offset = None
        while True:
            page = self.scroll_page(filter, fields, vector_names, page_size, offset)
            if page.points:
                yield page.points
            if page.next_offset is None:
                return
            offset = page.next_offset

    def iter_points(
        self, filter: Filter | None, fields: PayloadFields, vector_names: Sequence[str] = ()
    ) -> Iterator[Point]:
        """Iterate over the points that match `filter`, in the order of their ids."""
        return chain.from_iterable(self.iter_pages(filter, fields, vector_names))

    def sample_points(
        self, filter: Filter, sample_size: int, fields: PayloadFields, vector_names: Sequence[str] = ()
    ) -> list[Point]:
        """Return up to `sample_size` random points that match `filter`."""
        point_ids = self.sample_ids(filter, sample_size)
        return list(self.iter_points(all_of(has_id(point_ids)), fields, vector_names))
