"""Points: the chunks of documents in the form in which Qdrant stores them."""

import hashlib
import os
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vecpact.contract.fingerprint import hash_json
from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors
from vecpact.data.chunking import Chunk
from vecpact.data.documents import Document, SourceDocument
from vecpact.index import payload_keys

type Payload = JsonObject
type PointId = str | int  # a UUID; an application's collection may also use integers

_UUID_NAMESPACE = bytes.fromhex("5d1c7a526f0e4b0b9c567665637061c7")  # stored point ids depend on it
_WRITE_TOKEN_BITS = 64

# A private generator, so that a program's `random.seed` cannot repeat tokens. `os.urandom` would cost one system call
# for each point.
_write_token_rng = random.Random()
os.register_at_fork(after_in_child=_write_token_rng.seed)


class Point(NamedTuple):
    """One point of a collection.

    Attributes:
        id: The point's id.
        payload: The payload, or the fields of it that were requested.
        vectors: One float32 row for each vector name.
    """

    id: PointId
    payload: Payload
    vectors: dict[str, Vectors]

    def to_vector_lists(self) -> JsonObject:
        """Return the vectors as lists of floats, by name."""
        return {name: vector.tolist() for name, vector in self.vectors.items()}


def compute_point_id(document_id: str, chunk_index: int) -> str:
    """Return the id of a chunk's point. It equals `str(uuid.uuid5(...))`, which takes three times as long."""
    name = f"{chunk_index}:{document_id}".encode()
    digest = hashlib.sha1(_UUID_NAMESPACE + name, usedforsecurity=False).hexdigest()
    variant = "89ab"[int(digest[16], 16) & 0b11]
    return f"{digest[:8]}-{digest[8:12]}-5{digest[13:16]}-{variant}{digest[17:20]}-{digest[20:32]}"


def compute_content_hash(document: Document) -> str:
    """Return the hash by which an ingest detects that a document's text, title or metadata has changed."""
    return hash_json([document.text, document.title, document.metadata])


def build_point(
    document_id: str, text: str, metadata: Payload, vectors: dict[str, Vectors], chunk_index: int = 0
) -> Point:
    """Build the point of a single-chunk document whose vectors were computed outside the index.

    The point has no content hash, so a later ingest of the document embeds its text.
    """
    payload = {
        payload_keys.DOCUMENT_ID: document_id,
        payload_keys.SOURCE: "",
        payload_keys.TITLE: "",
        payload_keys.TEXT: text,
        payload_keys.SPAN: (0, len(text)),
        payload_keys.CHUNK_INDEX: chunk_index,
        payload_keys.CHUNK_COUNT: 1,
        payload_keys.CONTENT_HASH: None,
        payload_keys.METADATA: metadata,
        payload_keys.WRITE_TOKEN: hex(_write_token_rng.getrandbits(_WRITE_TOKEN_BITS)),
    }
    return Point(compute_point_id(document_id, chunk_index), payload, vectors)


def build_chunk_points(source_document: SourceDocument, chunks: Sequence[Chunk]) -> list[Point]:
    """Build one point for each chunk of a document, without vectors."""
    document = source_document.document
    points = []
    for chunk_index, (start, end, page) in enumerate(chunks):
        metadata = document.metadata if page is None else {**document.metadata, payload_keys.PAGE: page}
        point = build_point(document.id, document.text[start:end], metadata, {}, chunk_index)

        payload = point.payload
        payload[payload_keys.SOURCE] = source_document.location.source
        payload[payload_keys.TITLE] = document.title
        payload[payload_keys.SPAN] = [start, end]
        payload[payload_keys.CHUNK_COUNT] = len(chunks)
        payload[payload_keys.CONTENT_HASH] = source_document.content_hash
        points.append(point)
    return points


def group_by_document(points: Iterable[Point]) -> dict[str, list[Point]]:
    """Return the points of each document id, in chunk order."""
    points_by_document: dict[str, list[Point]] = {}
    for point in sorted(points, key=lambda point: point.payload[payload_keys.CHUNK_INDEX]):
        points_by_document.setdefault(point.payload[payload_keys.DOCUMENT_ID], []).append(point)
    return points_by_document
