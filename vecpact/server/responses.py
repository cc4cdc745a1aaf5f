"""JSON responses for requests that succeed."""

from collections.abc import Mapping

import orjson
from fastapi import Response


def build_json_response(content: Mapping[str, object], headers: Mapping[str, str] | None = None) -> Response:
    """Return a 200 response with `content` as its JSON body. The content may contain numpy arrays."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, headers=headers, media_type="application/json")
