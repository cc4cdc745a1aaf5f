"""The names of the fields that hold a record's id, text and title."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter

type FieldRole = Literal["id", "text", "title"]

MAX_FIELD_LIST_LENGTH = 200  # characters of a list of field names in an error message

_DEFAULT_NAMES: dict[FieldRole, tuple[str, ...]] = {
    "id": ("_id", "id"),
    "text": ("text", "content", "contents", "body", "page_content"),
    "title": ("title",),
}


@dataclass(frozen=True)
class Fields:
    """Selects the fields of the records in an input file. Names are case-insensitive.

    Attributes:
        id: The field with the document's id. The default is `_id` or `id`.
        text: The field with the text. The default is `text`, `content`, `contents`, `body` or `page_content`.
        title: The field with the title. The default is `title`.
        metadata: The fields to keep as metadata. None keeps all other fields.
    """

    id: str | None = None
    text: str | None = None
    title: str | None = None
    metadata: Sequence[str] | None = None

    def find_field(self, role: FieldRole, names: Collection[str]) -> str | None:
        """Return the one of `names` that holds the id, text or title, or None. An exact match is preferred."""
        configured_name = self._get_configured_name(role)
        if configured_name:
            candidates = [fold_field_name(configured_name)]
        else:
            reserved_names = {fold_field_name(name) for name in (self.id, self.text, self.title) if name}
            candidates = [name for name in _DEFAULT_NAMES[role] if name not in reserved_names]

        for candidate in candidates:
            matches = [name for name in names if fold_field_name(name) == candidate]
            if matches:
                exact_name = configured_name or candidate
                return exact_name if exact_name in matches else matches[0]
        return None

    def build_missing_field_error(self, role: FieldRole, names: Collection[str]) -> InputError:
        """Return the error for a record whose fields, `names`, include none for `role`."""
        expected_name = self._get_configured_name(role) or role
        return InputError(
            f"there is no {format_value(expected_name)} field among "
            f"{format_value(list(names), MAX_FIELD_LIST_LENGTH)}; name one with {format_parameter(f'fields.{role}')}"
        )

    def _get_configured_name(self, role: FieldRole) -> str | None:
        if role == "id":
            return self.id
        return self.text if role == "text" else self.title


def fold_field_name(name: str) -> str:
    """Return the form in which field names are compared."""
    return name.strip().casefold()
