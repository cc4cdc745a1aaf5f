"""The type of parsed JSON."""

from typing import Any

JsonObject = dict[str, Any]
