"""The rule for payload operations: none may change the text from which a point's vector was computed."""

import re

from vecpact.contract.errors import InputError, Refused, format_value
from vecpact.index import payload_keys
from vecpact.index.payload import PayloadSchema
from vecpact.proxy.operations import ChangePayload, PayloadAction
from vecpact.proxy.payload_tracker import Payload, PayloadTracker

type _KeyPath = tuple[str, ...]

_KEY_PATTERN = re.compile(r'"([^"\\]*)"|([^."\[\]\\]+)')
_PATH_PATTERN = re.compile(rf"(?P<keys>(?:{_KEY_PATTERN.pattern})(?:\.(?:{_KEY_PATTERN.pattern}))*)(?P<index>\[.*)?")
_ARRAY_ITEM = "[]"  # stands for the rest of a path from its first array index on
_ADVICE = "Upsert the point with its new text, so that its vector changes too."


async def check_payload_change(schema: PayloadSchema, operation: ChangePayload, tracker: PayloadTracker) -> None:
    """Refuse a payload operation unless it is certain to leave the embedded text of each point as it is.

    An operation on other fields needs no read. An operation on a text field is applied to a copy of the stored fields.

    Raises:
        Refused: If the operation changes a text, or if that cannot be determined.
        InputError: If a key is not a valid payload path.
        NotFoundError: If the operation affects a text field of a point that does not exist.
    """
    affected_paths = [path for path in _list_changed_paths(operation) if _overlaps_text(schema, path)]
    if not affected_paths:
        return

    action = operation.action.value
    if operation.point_ids is None:
        raise Refused(f"{action} with a filter could change the embedded text of a point. {_ADVICE}")
    if operation.key is not None or any(len(path) > 1 for path in affected_paths):
        raise Refused(f"{action} with a nested key could change the embedded text of a point. {_ADVICE}")

    payloads = await tracker.read_payloads(operation.point_ids, operation.shard_key)
    changed_payloads = []
    for point_id, payload in zip(operation.point_ids, payloads, strict=True):
        changed_payload = _apply_change(schema, operation, affected_paths, payload)
        if _get_content(schema, changed_payload) != _get_content(schema, payload):
            raise Refused(f"{action} would change the embedded text of the point {format_value(point_id)}. {_ADVICE}")
        changed_payloads.append(changed_payload)
    tracker.record_payloads(operation.point_ids, changed_payloads, operation.shard_key)


def _list_changed_paths(operation: ChangePayload) -> list[_KeyPath]:
    """Return the paths whose values the operation can replace. The empty path is the entire payload."""
    if operation.action is PayloadAction.DELETE:
        return [_parse_path(key) for key in operation.deleted_keys]
    if operation.action is not PayloadAction.SET:
        return [()]
    if operation.key is None:
        return [(key,) for key in operation.payload]

    # Qdrant replaces each value along `key` that is not an object, even if there is nothing to write there.
    parent_path = _parse_path(operation.key)
    return [(*parent_path, key) for key in operation.payload] or [parent_path]


def _parse_path(path: str) -> _KeyPath:
    match = _PATH_PATTERN.fullmatch(path)
    if match is None:
        raise InputError(f"{format_value(path)} is not a valid payload key")
    keys = tuple(quoted_key or plain_key for quoted_key, plain_key in _KEY_PATTERN.findall(match["keys"]))
    return (*keys, _ARRAY_ITEM) if match["index"] else keys


def _overlaps_text(schema: PayloadSchema, path: _KeyPath) -> bool:
    """Return whether `path` is a text field, contains one or is inside one."""
    if _ARRAY_ITEM in path:  # writing an item replaces an object at that position with an array
        path = path[: path.index(_ARRAY_ITEM)]
    return any(text_path[: len(path)] == path[: len(text_path)] for text_path in schema.text_key_paths)


def _apply_change(
    schema: PayloadSchema, operation: ChangePayload, affected_paths: list[_KeyPath], payload: Payload
) -> Payload:
    """Return the text fields of `payload` after an operation that replaces or removes top-level keys."""
    changed_payload = {}
    for key in schema.text_keys:
        is_affected = () in affected_paths or (key,) in affected_paths
        source = operation.payload if is_affected else payload
        if key in source:
            changed_payload[key] = source[key]
    return changed_payload


def _get_content(schema: PayloadSchema, payload: Payload) -> tuple[str, str, object]:
    media = payload.get(payload_keys.MEDIA) if schema.is_managed else None
    return schema.get_payload_text(payload), schema.get_payload_title(payload), media
