"""Access to a point's text and document id, in vecpact's own payload or in an application's."""

import re
import uuid
from collections.abc import Mapping, Sequence

from vecpact.contract.json_types import JsonObject
from vecpact.index import filters, payload_keys
from vecpact.index.filters import Filter, Where, all_of, any_of, has_id, is_empty, matches, none_of, one_of
from vecpact.index.points import Point, PointId
from vecpact.index.text_sources import parse_text_source

_INTEGER_ID_PATTERN = re.compile(r"0|[1-9][0-9]{0,19}")
_INTEGER_ID_LIMIT = 2**64


class PayloadSchema:
    """Describes the payloads of an index, reads them, and builds filters on them.

    Args:
        text_field: Where an application's collection, in which each point is one document, holds the embedded text: a
            payload key, AUTO_TEXT_FIELD or a template, as `parse_text_source` takes it. None for an index whose
            payloads vecpact writes.

    Attributes:
        is_managed: Whether vecpact writes the payloads.
        text_key_paths: Each payload value that the embedded content depends on, as its key at each level.
        text_keys: The top-level keys of `text_key_paths`.
        text_fields: The payload fields that are needed to embed a point.
        version_fields: The payload fields that `build_version_filter` needs.
        text_filter: Matches the points that have a text or a title.
        media_filter: Matches the points of an image or a recording.
        content_filter: Matches the points that have anything to embed.
        embedded_filter: Matches the points whose vector is expected to be the embedding of their content.
        first_chunk_filter: Matches one point of each document. None if each point is a document.

    Raises:
        InputError: If `text_field` is malformed.
    """

    def __init__(self, text_field: str | None) -> None:
        self.is_managed = text_field is None
        self._text_source = parse_text_source(text_field or payload_keys.TEXT)
        self.text_key_paths = [field.keys for field in self._text_source.fields]
        text_paths = [field.path for field in self._text_source.fields]

        self.text_fields: list[str]
        self.version_fields: list[str]
        self.first_chunk_filter: Filter | None
        if self.is_managed:
            self.text_key_paths += [(payload_keys.TITLE,), (payload_keys.MEDIA,)]
            self.text_fields = [
                payload_keys.DOCUMENT_ID,
                payload_keys.TITLE,
                payload_keys.TEXT,
                payload_keys.MEDIA,
                payload_keys.WRITE_TOKEN,
            ]
            self.version_fields = [payload_keys.WRITE_TOKEN]
            # A document may consist of only a title.
            self.text_filter = any_of(*map(_has_text, text_paths), _has_text(payload_keys.TITLE))
            self.media_filter = none_of(is_empty(payload_keys.MEDIA))
            self.content_filter = any_of(self.text_filter, self.media_filter)
            # A vector from `add_vectors` has no content hash, and need not be the embedding of the stored text.
            self.embedded_filter = all_of(self.content_filter, none_of(is_empty(payload_keys.CONTENT_HASH)))
            self.first_chunk_filter = all_of(matches(payload_keys.CHUNK_INDEX, 0))
        else:
            self.text_fields = text_paths
            self.version_fields = text_paths
            self.text_filter = any_of(*map(_has_text, text_paths))
            self.media_filter = any_of()
            self.content_filter = self.text_filter
            self.embedded_filter = all_of(self.content_filter)
            self.first_chunk_filter = None
        self.text_keys = frozenset(keys[0] for keys in self.text_key_paths)

    def get_document_id(self, point: Point) -> str:
        """Return the id of the document that the point belongs to."""
        if self.is_managed:
            return str(point.payload.get(payload_keys.DOCUMENT_ID, point.id))
        return str(point.id)

    def get_title(self, point: Point) -> str:
        """Return the document's title, or "" if it has none."""
        return self.get_payload_title(point.payload)

    def get_payload_title(self, payload: Mapping[str, object]) -> str:
        """Return the title that the model embeds with the payload's text, or "" if there is none."""
        if self.is_managed:
            return str(payload.get(payload_keys.TITLE) or "")
        return ""

    def get_media(self, point: Point) -> JsonObject | None:
        """Return the stored description of the point's image or recording, or None for a text point."""
        if self.is_managed:
            return point.payload.get(payload_keys.MEDIA)
        return None

    def get_text(self, point: Point) -> str:
        """Return the text that the model embeds, or "" if the point has none."""
        return self._text_source.get_text(point.payload)

    def get_payload_text(self, payload: Mapping[str, object]) -> str:
        """Return the text that the model embeds for a point with this payload, or "" if there is none."""
        return self._text_source.get_text(payload)

    def has_content(self, point: Point) -> bool:
        """Return whether the point has anything for a model to embed."""
        return bool(self.get_text(point) or self.get_title(point) or self.get_media(point))

    def build_document_filter(self, document_ids: Sequence[str]) -> Filter:
        """Build a condition that matches all points of these documents."""
        if self.is_managed:
            return one_of(payload_keys.DOCUMENT_ID, document_ids)
        point_ids = map(_parse_point_id, document_ids)
        return has_id(point_id for point_id in point_ids if point_id is not None)

    def build_where_filter(self, where: Where | None) -> Filter | None:
        """Translate a user's `where` argument to a filter on the metadata, or on an application's entire payload."""
        path_prefix = f"{payload_keys.METADATA}." if self.is_managed else ""
        return filters.build_where_filter(where, path_prefix)

    def build_version_filter(self, points: Sequence[Point]) -> Filter:
        """Build a filter that matches each of `points` until it is written again.

        A point without a write token matches until its text changes.
        """
        write_tokens = {}
        text_conditions = []
        for point in points:
            if self.is_managed and payload_keys.WRITE_TOKEN in point.payload:
                write_tokens[point.id] = point.payload[payload_keys.WRITE_TOKEN]
            else:
                has_same_text = self._text_source.build_unchanged_conditions(point.payload)
                text_conditions.append(all_of(has_id([point.id]), *has_same_text))

        if not write_tokens:
            return any_of(*text_conditions)
        return any_of(one_of(payload_keys.WRITE_TOKEN, write_tokens.values()), *text_conditions)


def _has_text(path: str) -> Filter:
    return none_of(is_empty(path), matches(path, ""))


def _parse_point_id(document_id: str) -> PointId | None:
    """Return `document_id` as an unsigned integer or a UUID, or None if no point can have that id."""
    if _INTEGER_ID_PATTERN.fullmatch(document_id) and int(document_id) < _INTEGER_ID_LIMIT:
        return int(document_id)
    try:
        return str(uuid.UUID(document_id))
    except ValueError:
        return None
