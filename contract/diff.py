"""Differences between two contracts, with the settings that cause them."""

from dataclasses import dataclass

from vecpact.contract.json_types import JsonObject
from vecpact.contract.redaction import format_value

_SHORT_REVISION_LENGTH = len("sha256:") + 12


@dataclass(frozen=True)
class Difference:
    """A field in which two contracts differ.

    Attributes:
        field: The name of the contract field.
        expected: Its value in the reference contract, such as that of an index.
        actual: Its value in the other contract.
        details: If the field is a hash, one line for each hashed setting that differs.
    """

    field: str
    expected: str | int
    actual: str | int
    details: list[str]

    def __str__(self) -> str:
        return "\n    ".join([f"  {_describe_change(self.field, self.expected, self.actual)}", *self.details])

    def to_json(self) -> JsonObject:
        """Return the difference as the commands and the HTTP API report it."""
        return {"field": self.field, "expected": self.expected, "got": self.actual, "details": self.details}


def describe_record_changes(expected: JsonObject, actual: JsonObject) -> list[str]:
    """Return one line for each setting in which two serialized records differ."""
    lines = []
    for key in sorted(expected.keys() | actual.keys()):
        expected_value = expected.get(key)
        actual_value = actual.get(key)
        if isinstance(expected_value, dict) and isinstance(actual_value, dict):
            lines += describe_record_changes(expected_value, actual_value)
        elif key == "media" and actual_value:
            lines.append("media: expected text only, got text and media")
        elif key == "media":
            lines.append("media: expected text and media, got text only")
        elif expected_value != actual_value:
            lines.append(_describe_change(key.replace("_", " "), expected_value, actual_value))
    return lines


def _describe_change(name: str, expected: object, actual: object) -> str:
    return f"{name}: expected {_format_setting(expected)}, got {_format_setting(actual)}"


def _format_setting(value: object) -> str:
    if value is None:
        return "the default"
    if isinstance(value, str) and value.startswith("sha256:"):
        return value[:_SHORT_REVISION_LENGTH]
    return format_value(value, 160)
