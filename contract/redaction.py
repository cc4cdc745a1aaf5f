"""Removal of API keys and URL credentials from messages."""

import json
import os
import re
from urllib.parse import quote

_KEY_VARIABLES = ("VECPACT_API_KEY", "VECPACT_LLM_KEY", "VECPACT_SERVER_KEY", "QDRANT_API_KEY", "HF_TOKEN")
_MAX_SECRET_LENGTH = 4096
_MIN_SUBSTRING_LENGTH = 8  # a shorter key is replaced only where it is a complete word
_MASK = "***"
# `Path` collapses the two slashes of a URL into one. The lengths are bounded so that matching takes linear time.
_USER_INFO = re.compile(r"(\w:/+)\S{1,2048}@|(?<![\w.-])[\w.-]{1,256}:[^\s/@]{1,2048}@")
_QUERY_STRING = re.compile(r"(\w:/+[^\s?]{1,2048}\?)[^\s'\"]+")


def redact_secrets(text: str) -> str:
    """Return `text` with each configured key, and the credentials and query of each URL, replaced by ***."""
    for variable in _KEY_VARIABLES:
        key = os.environ.get(variable, "").strip()
        if key:
            text = _redact_key(text, key)
    text = _USER_INFO.sub(rf"\1{_MASK}@", text)
    return _QUERY_STRING.sub(rf"\1{_MASK}", text)


def format_value(value: object, limit: int = 80) -> str:
    """Format a user's value for a message: quoted, without control characters, and at most `limit` characters long."""
    if isinstance(value, str):
        # Redact before truncating, so that no prefix of a key remains.
        value = redact_secrets(value[: limit + _MAX_SECRET_LENGTH])[: limit + 1]
    text = repr(value)
    if len(text) > limit:
        return text[:limit] + "..."
    return text


def _redact_key(text: str, key: str) -> str:
    """Replace `key` as it is, and as a server would escape it in JSON or in a URL."""
    json_form = json.dumps(key)[1:-1]
    forms = (key, json_form, json_form.replace("/", r"\/"), quote(key, safe="", errors="replace"))
    pattern = "|".join(map(re.escape, forms))
    if len(key) < _MIN_SUBSTRING_LENGTH:
        pattern = rf"(?<!\w)(?:{pattern})(?!\w)"
    return re.sub(pattern, _MASK, text)
