"""The routes of Qdrant's REST API, each of which is guarded, passed through or refused."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial
from urllib.parse import quote, unquote_to_bytes

from vecpact.contract.errors import InputError
from vecpact.proxy.errors import SNAPSHOT_REASON, UNKNOWN_ROUTE_REASON
from vecpact.proxy.rest import collections, query_stages, reads, writes
from vecpact.proxy.rest.request import Forwarding, RestRequest

type RouteGuard = Callable[[RestRequest], Awaitable[Forwarding]]

_COLLECTION = "/collections/{collection_name}"
_POINTS = f"{_COLLECTION}/points"
_SHARD = f"{_COLLECTION}/shards/{{shard_id}}"
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_UNKNOWN_PATH = "other"


class RouteKind(StrEnum):
    """What the proxy does with the requests of a route."""

    GUARDED = "guarded"
    PASSED = "passed through"
    REFUSED = "refused"


@dataclass(frozen=True)
class Route:
    """A method and a path.

    Attributes:
        method: The HTTP method.
        path: The path, with parameters in braces as in Qdrant's OpenAPI description.
        kind: What the proxy does with a request.
        guard: Checks and translates a request. With None, a request that is not refused is forwarded as it is.
        refusal_reason: Why a refused route is refused.
    """

    method: str
    path: str
    kind: RouteKind
    guard: RouteGuard | None = None
    refusal_reason: str = ""

    @cached_property
    def segments(self) -> list[str]:
        """The parts of `path`."""
        return [segment for segment in self.path.split("/") if segment]

    def match_segments(self, segments: Sequence[str]) -> dict[str, str] | None:
        """Return the path parameters in an equal number of decoded segments, or None if they are another path."""
        params = {}
        for pattern, segment in zip(self.segments, segments, strict=True):
            if pattern[0] == "{":
                params[pattern[1:-1]] = segment
            elif pattern != segment:
                return None
        return params


@dataclass(frozen=True, slots=True)
class RouteMatch:
    """The route of a request.

    Attributes:
        route: The route.
        path_params: The decoded parameters.
        path: The canonical encoding of the path. Qdrant receives this, so that it cannot select another route.
    """

    route: Route
    path_params: dict[str, str]
    path: str


def _build_guarded_route(method: str, path: str, guard: RouteGuard) -> Route:
    return Route(method, path, RouteKind.GUARDED, guard)


def _build_passed_routes(methods: str, path: str, guard: RouteGuard | None = None) -> list[Route]:
    return [Route(method, path, RouteKind.PASSED, guard) for method in methods.split()]


def _build_refused_route(method: str, path: str, reason: str) -> Route:
    return Route(method, path, RouteKind.REFUSED, refusal_reason=reason)


def _build_write_route(method: str, path: str, operation_name: str) -> Route:
    return _build_guarded_route(method, path, partial(writes.guard_operation, operation_name))


def _build_search_routes(path: str, parse_stages: query_stages.StageParser, *, has_groups: bool = True) -> list[Route]:
    routes = [
        _build_guarded_route("POST", path, partial(reads.guard_search, parse_stages)),
        _build_guarded_route("POST", f"{path}/batch", partial(reads.guard_search_batch, parse_stages)),
    ]
    if has_groups:
        routes.append(_build_guarded_route("POST", f"{path}/groups", partial(reads.guard_group_search, parse_stages)))
    return routes


_guard_matrix = partial(reads.guard_search, query_stages.parse_matrix)

ROUTES = [
    # Searches. Search, recommend and discover are deprecated, but servers still have them.
    *_build_search_routes(f"{_POINTS}/query", query_stages.parse_query),
    *_build_search_routes(f"{_POINTS}/search", query_stages.parse_search),
    *_build_search_routes(f"{_POINTS}/recommend", query_stages.parse_recommend),
    *_build_search_routes(f"{_POINTS}/discover", query_stages.parse_discover, has_groups=False),
    _build_guarded_route("POST", f"{_POINTS}/search/matrix/pairs", _guard_matrix),
    _build_guarded_route("POST", f"{_POINTS}/search/matrix/offsets", _guard_matrix),
    # Other reads
    _build_guarded_route("POST", _POINTS, reads.map_read),
    _build_guarded_route("POST", f"{_POINTS}/scroll", reads.map_read),
    _build_guarded_route("POST", f"{_POINTS}/count", reads.map_read),
    _build_guarded_route("POST", f"{_COLLECTION}/facet", reads.map_read),
    _build_guarded_route("GET", f"{_POINTS}/{{id}}", reads.map_point_read),
    # Writes
    _build_write_route("PUT", _POINTS, "upsert"),
    _build_write_route("POST", f"{_POINTS}/delete", "delete"),
    _build_write_route("PUT", f"{_POINTS}/vectors", "update_vectors"),
    _build_write_route("POST", f"{_POINTS}/vectors/delete", "delete_vectors"),
    _build_write_route("POST", f"{_POINTS}/payload", "set_payload"),
    _build_write_route("PUT", f"{_POINTS}/payload", "overwrite_payload"),
    _build_write_route("POST", f"{_POINTS}/payload/delete", "delete_payload"),
    _build_write_route("POST", f"{_POINTS}/payload/clear", "clear_payload"),
    _build_guarded_route("POST", f"{_POINTS}/batch", writes.guard_batch_update),
    # Collections
    _build_guarded_route("GET", _COLLECTION, collections.map_info),
    _build_guarded_route("PUT", _COLLECTION, collections.guard_creation),
    _build_guarded_route("PATCH", _COLLECTION, collections.guard_update),
    _build_guarded_route("PUT", f"{_COLLECTION}/vectors/{{vector_name}}", collections.guard_vector_name_change),
    _build_guarded_route("DELETE", f"{_COLLECTION}/vectors/{{vector_name}}", collections.guard_vector_name_change),
    *_build_passed_routes("DELETE", _COLLECTION, collections.pass_collection_change),
    *_build_passed_routes("POST", "/collections/aliases", collections.pass_collection_change),
    *_build_passed_routes("GET", "/collections"),
    *_build_passed_routes("GET", "/aliases"),
    *_build_passed_routes("GET", f"{_COLLECTION}/aliases"),
    *_build_passed_routes("GET", f"{_COLLECTION}/exists"),
    *_build_passed_routes("GET", f"{_COLLECTION}/optimizations"),
    *_build_passed_routes("PUT", f"{_COLLECTION}/index"),
    *_build_passed_routes("DELETE", f"{_COLLECTION}/index/{{field_name}}"),
    *_build_passed_routes("GET POST", f"{_COLLECTION}/cluster"),
    *_build_passed_routes("GET PUT", f"{_COLLECTION}/shards"),
    *_build_passed_routes("POST", f"{_COLLECTION}/shards/delete"),
    # Snapshots
    *_build_passed_routes("GET POST", "/snapshots"),
    *_build_passed_routes("GET DELETE", "/snapshots/{snapshot_name}"),
    *_build_passed_routes("GET POST", f"{_COLLECTION}/snapshots"),
    *_build_passed_routes("GET DELETE", f"{_COLLECTION}/snapshots/{{snapshot_name}}"),
    *_build_passed_routes("GET", f"{_SHARD}/snapshot"),
    *_build_passed_routes("GET POST", f"{_SHARD}/snapshots"),
    *_build_passed_routes("GET DELETE", f"{_SHARD}/snapshots/{{snapshot_name}}"),
    _build_refused_route("POST", f"{_COLLECTION}/snapshots/upload", SNAPSHOT_REASON),
    _build_refused_route("PUT", f"{_COLLECTION}/snapshots/recover", SNAPSHOT_REASON),
    _build_refused_route("POST", f"{_SHARD}/snapshots/upload", SNAPSHOT_REASON),
    _build_refused_route("PUT", f"{_SHARD}/snapshots/recover", SNAPSHOT_REASON),
    # The server and the cluster
    *_build_passed_routes("GET", "/"),
    *_build_passed_routes("GET", "/healthz"),
    *_build_passed_routes("GET", "/livez"),
    *_build_passed_routes("GET", "/readyz"),
    *_build_passed_routes("GET", "/metrics"),
    *_build_passed_routes("GET", "/telemetry"),
    *_build_passed_routes("GET DELETE", "/issues"),
    *_build_passed_routes("GET PUT", "/quotas"),
    *_build_passed_routes("GET", "/cluster"),
    *_build_passed_routes("GET", "/cluster/telemetry"),
    *_build_passed_routes("GET PUT", "/cluster/settings/shared_indexing"),
    *_build_passed_routes("POST", "/cluster/recover"),
    *_build_passed_routes("DELETE", "/cluster/peer/{peer_id}"),
]


def _group_routes(routes: Sequence[Route]) -> dict[tuple[str, int], list[Route]]:
    routes_by_shape = defaultdict(list)
    for route in routes:
        routes_by_shape[route.method, len(route.segments)].append(route)
    return dict(routes_by_shape)


_ROUTES_BY_METHOD_AND_LENGTH = _group_routes(ROUTES)


def match_route(method: str, raw_path: bytes) -> RouteMatch:
    """Find the route of a request. An unknown route is passed through if its method cannot write, and else refused.

    Like Qdrant, this ignores repeated and trailing slashes, and decodes each segment once.

    Raises:
        InputError: If the path is not UTF-8, or a server between the proxy and Qdrant could read it as another one.
    """
    try:
        segments = [unquote_to_bytes(segment).decode() for segment in raw_path.split(b"/") if segment]
    except UnicodeDecodeError:
        raise InputError("the path is not valid UTF-8") from None

    route, path_params = _find_route(method, segments)
    # Only the name of a payload field can legitimately contain a slash.
    for segment in segments[:-1] if "field_name" in path_params else segments:
        if "/" in segment:
            raise InputError("the path contains an encoded slash")
    if not {".", ".."}.isdisjoint("/".join(segments).split("/")):
        raise InputError("the path contains the segment . or ..")
    return RouteMatch(route, path_params, "/" + "/".join([quote(segment, safe="") for segment in segments]))


def _find_route(method: str, segments: Sequence[str]) -> tuple[Route, dict[str, str]]:
    for route in _ROUTES_BY_METHOD_AND_LENGTH.get((method, len(segments)), ()):
        path_params = route.match_segments(segments)
        if path_params is not None:
            return route, path_params
    if method in _SAFE_METHODS:
        return Route(method, _UNKNOWN_PATH, RouteKind.PASSED), {}
    return _build_refused_route(method, _UNKNOWN_PATH, UNKNOWN_ROUTE_REASON), {}
