"""The payload of an image or a recording, which holds enough to embed the point again.

A point refers to a media file by its path and SHA-256. Media without a file is stored, base64-encoded, in the first
chunk of its document.
"""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from vecpact.contract.json_types import JsonObject
from vecpact.index import payload_keys
from vecpact.index.filters import all_of, has_id
from vecpact.index.handle import IndexHandle
from vecpact.index.points import Point, compute_point_id
from vecpact.index.state_repository import StateRepository
from vecpact.serving.media.types import Media
from vecpact.serving.preprocessing import join_title_and_text

# Added to the metadata of a chunk, so that filters and hits can use them.
_MODALITY_KEY = "modality"
_START_SECONDS_KEY = "start_seconds"
_END_SECONDS_KEY = "end_seconds"
MEDIA_METADATA_KEYS = (_MODALITY_KEY, _START_SECONDS_KEY, _END_SECONDS_KEY)


@dataclass(frozen=True)
class MediaReference:
    """The identity of a media source.

    Attributes:
        file: The path, relative to the base directory of the index if it is inside that. None for in-memory data.
        sha256: The hash of the content.
    """

    file: str | None
    sha256: str

    @classmethod
    def from_media(cls, media: Media, base_directory: Path) -> Self:
        """Hash `media`, and name its file in the way that a document id names a file."""
        if media.path is None:
            return cls(None, media.compute_sha256())

        path = media.path.parent.resolve() / media.path.name
        if path.is_relative_to(base_directory):
            path = path.relative_to(base_directory)
        return cls(path.as_posix(), media.compute_sha256())

    def to_json(self) -> JsonObject:
        """Return the form that is stored in payloads and included in the content hash."""
        return {"file": self.file, "sha256": self.sha256}


def add_media_payloads(points: Sequence[Point], spans: Sequence[Media], reference: MediaReference) -> None:
    """Add to each chunk of one document, in place, the description of its span of the media."""
    for point, span in zip(points, spans, strict=True):
        metadata = {**point.payload[payload_keys.METADATA], _MODALITY_KEY: span.modality}
        seconds = None
        if span.seconds:
            seconds = list(span.seconds)
            metadata[_START_SECONDS_KEY] = seconds[0]
            metadata[_END_SECONDS_KEY] = seconds[1]
        point.payload[payload_keys.METADATA] = metadata
        point.payload[payload_keys.MEDIA] = {**reference.to_json(), "modality": span.modality, "seconds": seconds}

    source = spans[0].source
    if isinstance(source, bytes):
        points[0].payload[payload_keys.MEDIA_DATA] = base64.b64encode(source).decode()


def get_media_identity(point: Point) -> tuple[str | float, ...] | None:
    """Return the hash, modality and time span of the point's media as a hashable value, or None for a text point."""
    description = point.payload.get(payload_keys.MEDIA)
    if not description:
        return None
    return (description["sha256"], description["modality"], *(description["seconds"] or ()))


def restore_media(
    states: StateRepository, points: Sequence[Point], document_chunks: Sequence[Point]
) -> list[Media | None]:
    """Rebuild the media of each point without reading the store.

    Args:
        states: The state repository of the index.
        points: The points whose media is needed.
        document_chunks: Points with complete payloads that include the first chunk of each of those documents.

    Returns:
        For each point, its span of the media with its caption and expected hash, or None for a text point.
    """
    encoded_data_by_id = {
        point.payload[payload_keys.DOCUMENT_ID]: point.payload[payload_keys.MEDIA_DATA]
        for point in document_chunks
        if payload_keys.MEDIA_DATA in point.payload
    }
    return _build_media(states, points, lambda document_id: encoded_data_by_id.get(document_id, ""))


def read_stored_media(handle: IndexHandle, points: Sequence[Point]) -> list[Media | None]:
    """Rebuild the media of each point like `restore_media`, and read embedded media data from the store."""

    def read_encoded_data(document_id: str) -> str:
        first_chunk_filter = all_of(has_id([compute_point_id(document_id, 0)]))
        for first_chunk in handle.store.iter_points(first_chunk_filter, [payload_keys.MEDIA_DATA]):
            return str(first_chunk.payload.get(payload_keys.MEDIA_DATA, ""))
        return ""

    return _build_media(handle.states, points, read_encoded_data)


def _build_media(
    states: StateRepository, points: Sequence[Point], read_encoded_data: Callable[[str], str]
) -> list[Media | None]:
    schema = states.state.schema

    @cache  # The spans of one recording share its data.
    def decode_data(document_id: str) -> bytes:
        return base64.b64decode(read_encoded_data(document_id))

    def build_point_media(point: Point) -> Media | None:
        description = schema.get_media(point)
        if not description:
            return None

        source: Path | bytes
        if description["file"]:
            source = states.base_directory / description["file"]
        else:
            source = decode_data(point.payload[payload_keys.DOCUMENT_ID])
        return Media(
            source,
            modality=description["modality"],
            seconds=tuple(description["seconds"]) if description["seconds"] else None,
            caption=join_title_and_text(schema.get_title(point), schema.get_text(point)),
            expected_sha256=description["sha256"],
        )

    return [build_point_media(point) for point in points]
