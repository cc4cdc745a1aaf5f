"""Strict access to the values of a JSON request.

Qdrant's parser is lenient in ways that could hide a vector from the guard: it accepts an array in place of an object,
has aliases for some keys, and tries the variants of a union in turn. So only one form of each value is accepted here,
and Qdrant receives the serialization of what was checked, not the original bytes.
"""

from collections.abc import Sequence

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.index.points import PointId

_DESCRIPTION_BY_TYPE: dict[type, str] = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    type(None): "null or absent",
}


def build_type_error(value: object, name: str, expected: str) -> InputError:
    """Build the error for a value of the wrong type. It does not repeat the value, which may be a user's text."""
    return InputError(f"{name} is {_DESCRIPTION_BY_TYPE[type(value)]}, but it must be {expected}")


def require_object(value: object, name: str) -> JsonObject:
    """Return `value` if it is an object, or raise InputError."""
    if not isinstance(value, dict):
        raise build_type_error(value, name, "an object")
    return value


def require_list(value: object, name: str) -> list[object]:
    """Return `value` if it is an array, or raise InputError."""
    if not isinstance(value, list):
        raise build_type_error(value, name, "an array")
    return value


def require_string(value: object, name: str) -> str:
    """Return `value` if it is a string, or raise InputError."""
    if not isinstance(value, str):
        raise build_type_error(value, name, "a string")
    return value


def require_point_id(value: object) -> PointId:
    """Return `value` if it is an integer or a string, or raise InputError. Qdrant checks its range and format."""
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise build_type_error(value, "a point id", "an unsigned 64-bit integer or a UUID")
    return value


def require_objects(value: object, name: str) -> list[JsonObject]:
    """Return the items of an array of objects, or raise InputError."""
    item_name = f"an item of {name}"
    return [require_object(item, item_name) for item in require_list(value, name)]


def require_strings(value: object, name: str) -> list[str]:
    """Return the items of an array of strings, or raise InputError."""
    item_name = f"an item of {name}"
    return [require_string(item, item_name) for item in require_list(value, name)]


def get_object(parent: JsonObject, key: str) -> JsonObject:
    """Return the object under an optional key, or a new empty one."""
    value = parent.get(key)
    return {} if value is None else require_object(value, key)


def get_string(parent: JsonObject, key: str) -> str | None:
    """Return the string under an optional key."""
    value = parent.get(key)
    return None if value is None else require_string(value, key)


def get_objects(parent: JsonObject, key: str) -> list[JsonObject]:
    """Return the objects under an optional key whose value is one object or an array of them."""
    value = parent.get(key)
    if value is None:
        return []
    return [value] if isinstance(value, dict) else require_objects(value, key)


def select_key(parent: JsonObject, keys: Sequence[str], name: str) -> str:
    """Return the one of `keys` that `parent` has, or raise InputError if it has none or several."""
    present_keys = [key for key in keys if key in parent]
    if len(present_keys) != 1:
        raise InputError(f"{name} has {len(present_keys)} of the keys {', '.join(keys)}, but it must have exactly one")
    return present_keys[0]
