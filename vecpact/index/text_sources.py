"""Where a payload holds the embedded text: under one key, under the first of several, or in a template of several."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import override

from vecpact.contract.errors import InputError, format_value
from vecpact.index.filters import Filter, build_payload_paths, build_unchanged_value_condition
from vecpact.index.llama_index_nodes import LLAMA_INDEX_FIELD, render_node

AUTO_TEXT_FIELD = "auto"  # for each point, the first of COMMON_TEXT_FIELDS that holds text
COMMON_TEXT_FIELDS = (LLAMA_INDEX_FIELD, "page_content", "text", "document", "content", "body")
TEMPLATE_EXAMPLE = r"'{meta.title}\n{content}'"

_PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]+)\}")


class PayloadField:
    """A payload key. A dot in it separates nested keys.

    Attributes:
        keys: The key at each level of the payload.
        path: The field's path in Qdrant's filters and payload selectors.
    """

    def __init__(self, name: str) -> None:
        self.keys = tuple(name.split("."))
        self.path = build_payload_paths(name)[0]
        self._is_llama_index_node = name == LLAMA_INDEX_FIELD

    def get_value(self, payload: Mapping[str, object]) -> object:
        """Return the field's value, or None if the payload does not have the field."""
        value = payload.get(self.keys[0])
        for key in self.keys[1:]:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get_text(self, payload: Mapping[str, object]) -> str:
        """Return the text that the field holds, or "" if its value is not a string."""
        value = self.get_value(payload)
        if not isinstance(value, str):
            return ""
        return render_node(value) if self._is_llama_index_node else value


class TextSource(ABC):
    """Computes the embedded text from a payload.

    Attributes:
        fields: Every field that the text can depend on.
    """

    def __init__(self, field_names: Sequence[str]) -> None:
        self.fields = [PayloadField(name) for name in field_names]

    @abstractmethod
    def get_text(self, payload: Mapping[str, object]) -> str:
        """Return the text, or "" if the payload has none."""

    def build_unchanged_conditions(self, payload: Mapping[str, object]) -> list[Filter]:
        """Build the conditions that a point satisfies for as long as it has the text of `payload`."""
        return [
            build_unchanged_value_condition(field.path, field.get_value(payload))
            for field in self._list_used_fields(payload)
        ]

    @abstractmethod
    def _list_used_fields(self, payload: Mapping[str, object]) -> list[PayloadField]:
        """Return the fields that determine the text of this payload."""


class FirstFieldSource(TextSource):
    """The text of the first field that holds one."""

    @override
    def get_text(self, payload: Mapping[str, object]) -> str:
        for field in self.fields:
            if text := field.get_text(payload):
                return text
        return ""

    @override
    def _list_used_fields(self, payload: Mapping[str, object]) -> list[PayloadField]:
        for field_count, field in enumerate(self.fields, start=1):
            if field.get_text(payload):
                return self.fields[:field_count]
        return self.fields


class TemplateSource(TextSource):
    """The values of several fields, joined as a template describes.

    As in Haystack, a value that is not a string is converted with `str`, and a field that is absent or null is left
    out together with its separator.
    """

    def __init__(self, template: str) -> None:
        parts = _PLACEHOLDER_PATTERN.split(template)
        literals = [literal.replace(r"\n", "\n").replace(r"\t", "\t") for literal in parts[::2]]
        if any("{" in literal or "}" in literal for literal in literals):
            raise InputError(
                f"the text field {format_value(template, 200)} has an unmatched brace or an empty placeholder. Write "
                f"each payload key in one pair of braces, as in {TEMPLATE_EXAMPLE}."
            )

        super().__init__(parts[1::2])
        self._prefix = literals[0]
        self._separators = ["", *literals[1:-1]]  # the one before each field
        self._suffix = literals[-1]

    @override
    def get_text(self, payload: Mapping[str, object]) -> str:
        parts: list[str] = []
        for separator, field in zip(self._separators, self.fields, strict=True):
            value = field.get_value(payload)
            if value is not None:
                parts += [separator, str(value)]

        if not any(parts[1::2]):
            return ""
        return "".join([self._prefix, *parts[1:], self._suffix])

    @override
    def _list_used_fields(self, payload: Mapping[str, object]) -> list[PayloadField]:
        return self.fields


def parse_text_source(text_field: str) -> TextSource:
    r"""Parse the description of where payloads hold the embedded text.

    Args:
        text_field: A payload key, in which a dot separates nested keys; or AUTO_TEXT_FIELD; or a template with each key
            in braces, such as `{meta.title}\n{content}`. In a template, `\n` is a newline and `\t` is a tab.

    Raises:
        InputError: If the template is malformed, or if Qdrant cannot filter on one of the keys.
    """
    if text_field == AUTO_TEXT_FIELD:
        return FirstFieldSource(COMMON_TEXT_FIELDS)
    if "{" in text_field or "}" in text_field:
        return TemplateSource(text_field)
    return FirstFieldSource([text_field])
