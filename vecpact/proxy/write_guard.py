"""The guard of point writes. One bad operation or row refuses the entire request."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from vecpact.contract.errors import InputError, Refused, UnavailableError, format_value
from vecpact.index import payload_keys
from vecpact.index.collection_metadata import check_vector_params
from vecpact.index.payload import PayloadSchema
from vecpact.index.vector_rows import normalize_rows
from vecpact.index.write_validation import EMBED_TEXT, WritePlan, plan_write
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.context import GuardContext
from vecpact.proxy.errors import ForbiddenOperation
from vecpact.proxy.operations import (
    ChangePayload,
    DeleteVectors,
    DenseVector,
    Document,
    MultiVector,
    Opaque,
    PointWrite,
    UpdateVectors,
    UpsertPoints,
    WriteOperation,
)
from vecpact.proxy.payload_rules import check_payload_change
from vecpact.proxy.payload_tracker import Payload, PayloadTracker
from vecpact.proxy.vector_checks import build_kind_error, check_unguarded_values, check_vector_name, stack_rows

_MAX_ATTEMPTS = 4  # each further attempt needs another migration step during the model's work


async def guard_write(
    context: GuardContext, caller: Caller, view: CollectionView, operations: Sequence[WriteOperation]
) -> CollectionView:
    """Check the operations of one request, and set `guarded_vectors` on each point. See `Gateway.guard_write`."""
    if view.is_exempt:
        return view

    for _ in range(_MAX_ATTEMPTS):
        rows = await _check_operations(context, caller, view, operations)
        if not rows.points:
            return view

        plan = _plan_rows(context, caller, view, rows)
        if plan.needs_model:
            await context.upstream.check_write_access(caller, view.name)
            result = await context.models.run_write(partial(plan.complete, context.models.find_embedder))
            context.counters.embedded_texts += result.embedded_count

            current_view = await context.views.refresh(caller, view.name)
            if not view.has_same_vectors(current_view):
                _check_same_collection(view, current_view)
                view = current_view
                continue
        else:
            result = plan.complete(context.models.find_embedder)

        for point, vectors in zip(rows.points, result.point_vectors, strict=True):
            point.guarded_vectors = vectors
        context.counters.written_points += len(rows.points)
        return view
    raise _build_concurrent_change_error(view)


class _GuardedRows:
    """The guarded vector and the text of each point of a request that has such a vector."""

    def __init__(self) -> None:
        self.points: list[PointWrite] = []
        self.values: list[DenseVector | Document] = []
        self.texts: list[str] = []
        self.titles: list[str] = []

    def add_row(
        self, schema: PayloadSchema, point: PointWrite, value: DenseVector | Document, payload: Payload
    ) -> None:
        """Add a point whose payload after the write is `payload`."""
        if schema.is_managed and payload.get(payload_keys.MEDIA):
            raise Refused(
                f"the point {format_value(point.id)} describes media, against which the proxy cannot check a vector. "
                "Write it with `vecpact ingest`."
            )

        text = schema.get_payload_text(payload)
        if isinstance(value, Document):
            if text and text != value.text:
                raise InputError(
                    f"the Document of the point {format_value(point.id)} has another text than its payload. The "
                    "vector must be the embedding of the payload's text, so send the same text in both."
                )
            text = value.text

        self.points.append(point)
        self.values.append(value)
        self.texts.append(text)
        self.titles.append(schema.get_payload_title(payload))


async def _check_operations(
    context: GuardContext, caller: Caller, view: CollectionView, operations: Sequence[WriteOperation]
) -> _GuardedRows:
    """Check everything except the guarded vectors, and return those."""
    tracker = PayloadTracker(context.upstream, caller, view)
    rows = _GuardedRows()
    for operation in operations:
        match operation:
            case UpsertPoints():
                for point, value in _select_guarded_values(view, operation.points):
                    rows.add_row(view.require_state().schema, point, value, point.payload)
                tracker.record_upsert(operation)
            case UpdateVectors():
                guarded_values = _select_guarded_values(view, operation.points)
                point_ids = [point.id for point, _ in guarded_values]
                payloads = await tracker.read_payloads(point_ids, operation.shard_key)
                for (point, value), payload in zip(guarded_values, payloads, strict=True):
                    rows.add_row(view.require_state().schema, point, value, payload)
            case DeleteVectors():
                _check_deleted_names(view, operation.names)
            case ChangePayload() if view.state is not None:
                await check_payload_change(view.state.schema, operation, tracker)
    return rows


def _select_guarded_values(
    view: CollectionView, points: Sequence[PointWrite]
) -> list[tuple[PointWrite, DenseVector | Document]]:
    """Return the points that have a guarded vector, each with its value, and check all other vectors."""
    guarded_values = []
    points_by_unguarded_name = defaultdict(list)
    for point in points:
        values_by_name = {}
        for name, value in point.vectors.items():
            if not view.names.is_guarded(name):
                points_by_unguarded_name[name].append(point)
            elif isinstance(value, MultiVector | Opaque):
                raise build_kind_error(name, value, "a dense vector or a Document")
            else:
                values_by_name[name] = value
        if values_by_name:
            guarded_values.append((point, _select_value(view, point, values_by_name)))

    for name, named_points in points_by_unguarded_name.items():
        values = [point.vectors[name] for point in named_points]
        check_unguarded_values(view, name, values, [str(point.id) for point in named_points])
    return guarded_values


def _select_value(
    view: CollectionView, point: PointWrite, values_by_name: dict[str, DenseVector | Document]
) -> DenseVector | Document:
    """Return the value from which all guarded vectors of a point are computed.

    During a migration, `Guard.documents` returns both named vectors. The longer one is used if the other can be derived
    from it, and otherwise the active one. The other value is not stored, but it must still be a valid vector.
    """
    if len(values_by_name) == 1:
        return values_by_name.popitem()[1]

    for value in values_by_name.values():
        if not isinstance(value, Document):
            normalize_rows([value], len(value), [str(point.id)])

    state = view.require_state()
    preferred_vectors = state.named_vectors
    if state.active.is_derivable_from(preferred_vectors[-1]):
        preferred_vectors = preferred_vectors[::-1]
    for named_vector in preferred_vectors:
        if named_vector.name in values_by_name:
            return values_by_name[named_vector.name]
    raise InputError(f"the point {format_value(point.id)} has several values for the guarded vector. Send only one.")


def _check_deleted_names(view: CollectionView, names: Sequence[str]) -> None:
    for name in names:
        if view.names.is_guarded(name):
            raise ForbiddenOperation(
                f"the vector {format_value(name)} is under a contract, and a point without it cannot be found. Delete "
                "the point instead."
            )
        check_vector_name(view, name)


def _plan_rows(context: GuardContext, caller: Caller, view: CollectionView, rows: _GuardedRows) -> WritePlan:
    state = view.require_state()
    for named_vector in state.named_vectors:
        check_vector_params(named_vector, view.dense_vectors, view.name)

    contract = context.find_declared_contract(caller, view)
    ids = [str(point.id) for point in rows.points]
    dense_values = [value for value in rows.values if not isinstance(value, Document)]
    vectors: object
    if len(dense_values) == len(rows.values):
        vectors = stack_rows(dense_values)
    else:
        vectors = [EMBED_TEXT if isinstance(value, Document) else value for value in rows.values]
    return plan_write(state, view.name, vectors, texts=rows.texts, titles=rows.titles, contract=contract, ids=ids)


def _check_same_collection(view: CollectionView, current_view: CollectionView) -> None:
    """Refuse to continue if the collection was replaced, because the request was parsed for the earlier one."""
    if current_view.state is None or current_view.state.id != view.require_state().id:
        raise _build_concurrent_change_error(view)


def _build_concurrent_change_error(view: CollectionView) -> UnavailableError:
    return UnavailableError(
        f"the collection {format_value(view.name)} changed during the write, and nothing was written. Repeat the write."
    )
