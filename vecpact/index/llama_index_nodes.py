"""The text that LlamaIndex embeds for a node that it has stored in a payload."""

import json
import re
from collections.abc import Mapping

LLAMA_INDEX_FIELD = "_node_content"  # the payload key under which LlamaIndex stores a node as JSON

_PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}")


def render_node(node_json: str) -> str:
    """Return the text that LlamaIndex embeds for a node: its metadata, then its text. A malformed node gives ""."""
    try:
        node = json.loads(node_json)
        excluded_keys = node.get("excluded_embed_metadata_keys", ())
        separator = node.get("metadata_separator", node.get("metadata_seperator", "\n"))  # LlamaIndex has used both
        metadata_lines = [
            _fill_template(node["metadata_template"], {"key": key, "value": value})
            for key, value in node["metadata"].items()
            if key not in excluded_keys
        ]
        metadata_text = separator.join(metadata_lines).strip()

        text = node["text"]
        if not isinstance(text, str):
            return ""
        if not metadata_text:
            return text
        return _fill_template(node["text_template"], {"content": text, "metadata_str": metadata_text}).strip()
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return ""


def _fill_template(template: str, values: Mapping[str, object]) -> str:
    """Substitute `{name}` placeholders. `str.format` would let a template from a payload read attributes."""
    return _PLACEHOLDER_PATTERN.sub(lambda match: str(values[match[1]]), template)
