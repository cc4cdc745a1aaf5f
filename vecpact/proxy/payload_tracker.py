"""The payloads of stored points, as the operations of one request leave them."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from vecpact.contract.errors import InputError, NotFoundError, format_value
from vecpact.index.points import PointId
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.operations import UpsertPoints
from vecpact.proxy.upstream import Upstream

type Payload = Mapping[str, object]


@dataclass(frozen=True, slots=True)
class _TrackedPayload:
    payload: Payload | None  # None after a conditional upsert, whose outcome is unknown
    shard_key: object


class PayloadTracker:
    """Reads the text fields of points from Qdrant, unless an earlier operation of the same batch wrote them."""

    def __init__(self, upstream: Upstream, caller: Caller, view: CollectionView) -> None:
        self._upstream = upstream
        self._caller = caller
        self._view = view
        self._payloads: dict[PointId, _TrackedPayload] = {}
        self._pending_upserts: list[UpsertPoints] = []  # most requests read nothing, so these are indexed on demand

    def record_upsert(self, operation: UpsertPoints) -> None:
        """Make later reads return the payloads of this upsert."""
        self._pending_upserts.append(operation)

    def record_payloads(self, point_ids: Iterable[PointId], payloads: Iterable[Payload], shard_key: object) -> None:
        """Make later reads return these payloads."""
        for point_id, payload in zip(point_ids, payloads, strict=True):
            self._payloads[_normalize_point_id(point_id)] = _TrackedPayload(payload, shard_key)

    async def read_payloads(self, point_ids: Sequence[PointId], shard_key: object) -> list[Payload]:
        """Return the payload of each point. It has at least the fields on which the embedded text depends.

        Raises:
            NotFoundError: If a point does not exist.
            InputError: If the payload of a point depends on the outcome of an earlier operation.
        """
        self._index_pending_upserts()
        normalized_ids = [_normalize_point_id(point_id) for point_id in point_ids]
        unknown_ids = [point_id for point_id in normalized_ids if point_id not in self._payloads]
        if unknown_ids:
            fields = self._view.require_state().schema.text_fields
            stored = await self._upstream.fetch_payloads(self._caller, self._view.name, unknown_ids, fields, shard_key)
            self.record_payloads(stored.keys(), stored.values(), shard_key)
        return [self._get_payload(point_id, shard_key) for point_id in normalized_ids]

    def _index_pending_upserts(self) -> None:
        for operation in self._pending_upserts:
            for point in operation.points:
                payload = None if operation.is_conditional else point.payload
                self._payloads[_normalize_point_id(point.id)] = _TrackedPayload(payload, operation.shard_key)
        self._pending_upserts.clear()

    def _get_payload(self, point_id: PointId, shard_key: object) -> Payload:
        tracked = self._payloads.get(point_id)
        if tracked is None:
            raise NotFoundError(
                f"there is no point with the id {format_value(point_id)}, so the change cannot be checked against its "
                "text. Upsert the point."
            )
        if tracked.payload is None or tracked.shard_key != shard_key:
            raise InputError(
                f"the text of the point {format_value(point_id)} depends on an earlier operation of this batch that "
                "is conditional or has another shard key. Send the operations as separate requests."
            )
        return tracked.payload


def _normalize_point_id(point_id: PointId) -> PointId:
    """Return a UUID in the form in which Qdrant returns it. A request may use upper case or omit the hyphens."""
    if isinstance(point_id, str):
        with suppress(ValueError):
            return str(uuid.UUID(point_id))
    return point_id
