"""The classification of routes, and requests whose form could hide something from the guard."""

import gzip
import json
import os
import re
import zlib
from pathlib import Path

import httpx2
import pytest
from qdrant_client.http import api

from vecpact.contract.errors import InputError
from vecpact.proxy.options import ProxyOptions
from vecpact.proxy.rest.routes import ROUTES, RouteKind, match_route

from helpers.proxy import run_proxy
from helpers.qdrant_upstream import HttpResponse, run_http_server
from helpers.rest_collection import (
    EMBEDDER,
    FOREIGN_EMBEDDER,
    RestCollection,
    embed_sentence,
    get_ids,
    make_point,
    make_untagged_vector,
)

OPENAPI_PATH = os.environ.get("QDRANT_OPENAPI")
FOREIGN_VECTOR = embed_sentence(9, FOREIGN_EMBEDDER)
JSON_HEADERS = {"content-type": "application/json"}
FOREIGN_TAG = "does not accept"


def list_client_routes():
    routes = set()
    for path in Path(api.__file__).parent.glob("*_api.py"):
        routes.update(re.findall(r'method="(\w+)",\s+url="([^"]+)"', path.read_text()))
    return routes


def assert_classified(routes):
    assert len(routes) > 60
    for method, template in routes:
        route = match_route(method, re.sub(r"\{\w+\}", "x1", template).encode()).route
        assert route.path == template, (method, template)
        if "/points" in template or "/vectors" in template:
            assert route.kind == RouteKind.GUARDED, (method, template)
        if re.search("snapshots/(upload|recover)", template):
            assert route.kind == RouteKind.REFUSED, (method, template)


def test_every_route_of_qdrant_client_is_classified():
    assert_classified(list_client_routes())


@pytest.mark.skipif(not OPENAPI_PATH, reason="needs Qdrant's openapi.json: set QDRANT_OPENAPI")
def test_every_route_of_the_openapi_description_is_classified():
    paths = json.loads(Path(OPENAPI_PATH).read_text())["paths"]
    routes = set()
    for path, operations in paths.items():
        routes.update((method.upper(), path) for method in operations)
    assert_classified(routes)

    other_paths = {route.path for route in ROUTES if (route.method, route.path) not in routes}
    assert all(re.search("/points/(search|recommend|discover)", path) for path in other_paths)


@pytest.mark.parametrize(
    "raw_path",
    [b"/collections/a%20b/points/", b"//collections///a%20b//points", b"/%63ollections/a%20%62/%70oints"],
)
def test_other_spellings_of_a_path_have_the_same_route(raw_path):
    match = match_route("PUT", raw_path)
    assert match.route.kind == RouteKind.GUARDED
    assert match.path_params == {"collection_name": "a b"}
    assert match.path == "/collections/a%20b/points"


@pytest.mark.parametrize(
    "raw_path",
    [
        b"/collections/a%2Fvectors%2Fdense",
        b"/collections/a/index/..%2Fvectors%2Fdense",
        b"/collections/a/index/%2e%2e",
        b"/collections/./a",
        b"/collections/%ff",
    ],
)
def test_ambiguous_path_is_refused(raw_path):
    with pytest.raises(InputError, match="the path"):
        match_route("DELETE", raw_path)


def test_path_is_decoded_only_once_and_a_field_name_may_contain_a_slash():
    assert match_route("PUT", b"/collections/a/%2570oints").route.kind == RouteKind.REFUSED
    assert match_route("DELETE", b"/collections/a/index/b%2Fc").path == "/collections/a/index/b%2Fc"


def test_snapshot_recovery_and_unknown_writes_are_refused(collection):
    collection.assert_refused("PUT /snapshots/recover", {"location": "file:///missing"}, "snapshot", status=403)
    collection.assert_refused("POST /shards/0/snapshots/upload", b"", "snapshot", status=403)
    collection.assert_refused("POST /truncate_unapplied_wal", {}, "does not know it", status=403)
    collection.assert_refused("PATCH /points", {"points": [make_point(9)]}, "does not know it", status=403)


def test_alternative_forms_of_a_write_are_checked(collection):
    point = make_point(9, FOREIGN_VECTOR)
    good_point = make_point(9)
    upsert = {"points": [point]}
    collection.assert_refused("PUT //%70oints/", upsert, FOREIGN_TAG)
    collection.assert_refused("PUT /points", {"points": [{"id": 9, "vectors": FOREIGN_VECTOR}]}, FOREIGN_TAG)
    collection.assert_refused("PUT /points", {"points": [good_point | {"vectors": FOREIGN_VECTOR}]}, "exactly one")
    collection.assert_refused("PUT /points", {"points": [[9, FOREIGN_VECTOR, {}]]}, "must be an object")
    collection.assert_refused("PUT /points/vectors", [[point]], "must be an object")

    batch = {"ids": [9], "vectors": [FOREIGN_VECTOR]}
    collection.assert_refused("PUT /points", {"points": [good_point], "batch": batch}, "exactly one")
    operation = {"delete": {"points": [1]}, "upsert": upsert}
    collection.assert_refused("POST /points/batch", {"operations": [operation]}, "exactly one")
    collection.assert_refused("POST /points/batch", {"operations": [[upsert]]}, "must be an object")
    collection.assert_refused("POST /points/batch", {"operations": [{"future": upsert}]}, "exactly one")


def test_alternative_forms_of_a_query_are_checked(collection):
    for query, message in [
        ([FOREIGN_VECTOR, None], "must be an array"),
        ({"recommend": [[FOREIGN_VECTOR], None, None]}, "must be an object"),
        ({"context": [[FOREIGN_VECTOR, 1]]}, "must be an object"),
        ({"fusion": "rrf", "nearest": FOREIGN_VECTOR}, "exactly one"),
        ({"text": "a", "model": "b", "options": 1, "nearest": FOREIGN_VECTOR}, "must have only"),
        ({"sample": "random", "future": FOREIGN_VECTOR}, "does not know"),
    ]:
        collection.assert_refused("POST /points/query", {"query": query}, message)
    collection.assert_refused("POST /points/query", {"prefetch": [[None, FOREIGN_VECTOR]]}, "must be an object")


def test_qdrant_receives_only_the_checked_one_of_duplicate_keys(collection):
    body = json.dumps({"points": [make_point(9)]})
    body = body.replace('"vector":', f'"vector": {FOREIGN_VECTOR}, "vector":')
    collection.call("PUT /points", body.encode())
    assert collection.upstream.list_vector_requests()[-1].body.count(b'"vector"') == 1
    assert get_ids(collection.search({"query": embed_sentence(9), "score_threshold": 0.999})) == [9]


def test_compressed_body_is_checked(collection):
    for encoding, compress in [("gzip", gzip.compress), ("deflate", zlib.compress)]:
        headers = {"content-encoding": encoding}
        bad_body = compress(json.dumps({"points": [make_point(9, FOREIGN_VECTOR)]}).encode())
        good_body = compress(json.dumps({"points": [make_point(9)]}).encode())

        collection.assert_refused("PUT /points", bad_body, FOREIGN_TAG, headers=headers)
        collection.assert_refused("PUT /points", good_body + bad_body, "exactly one complete", headers=headers)
        collection.assert_refused("PUT /points", b"{}", f"not valid {encoding}", headers=headers)
        collection.call("PUT /points", good_body, headers)
    collection.assert_refused("PUT /points", b"{}", "not supported", headers={"content-encoding": "br"})


def test_body_that_exceeds_the_limit_after_decompression_is_refused(collection, upstream):
    with run_proxy(upstream.url, [EMBEDDER], ProxyOptions(max_body_bytes=10_000)) as proxy:
        limited_collection = RestCollection(proxy, upstream, collection.name)
        body = gzip.compress(b" " * 10_001)
        limited_collection.assert_refused("PUT /points", body, "exceeds", 413, {"content-encoding": "gzip"})


def test_deeply_nested_body_is_refused(collection):
    for depth in (300, 1000):
        body = '{"prefetch":' * depth + "{}" + "}" * depth
        collection.assert_refused("POST /points/query", body.encode(), "the request body")


def test_large_ids_and_integers_are_unchanged(collection):
    point = make_point(9) | {"id": 2**64 - 1}
    point["payload"] |= {"numbers": [2**63 - 1, -(2**63), 2**53 + 1, 0.1, 1e300]}
    collection.upsert(point)

    (stored,) = collection.call("POST /points", {"ids": [2**64 - 1], "with_vector": True, "with_payload": True})
    assert stored["id"] == 2**64 - 1
    assert stored["payload"] == point["payload"]


def test_passed_route_is_forwarded_unchanged_and_no_cookie_is_kept():
    requests = []
    content = gzip.compress(os.urandom(1_000_000))

    def handle_request(request):
        requests.append(request)
        return HttpResponse(206, {"content-encoding": "gzip", "set-cookie": "session=1", "x-custom": "a"}, content)

    with run_http_server(handle_request) as url, run_proxy(url, [EMBEDDER]) as proxy:
        headers = {"api-key": "key", "x-qdrant-route-affinity": "7"}
        with proxy.client.stream(
            "PUT", "/collections/a/index?wait=true&b=%2F", content=b"{ }", headers=headers
        ) as response:
            assert (response.status_code, response.headers["x-custom"]) == (206, "a")
            assert b"".join(response.iter_raw()) == content
        proxy.client.cookies.clear()
        proxy.client.get("/dashboard/unknown")

    first, second = [request for request in requests if request.path != "/collections"]
    assert (first.path, first.query, first.body) == ("/collections/a/index", "wait=true&b=%2F", b"{ }")
    assert headers.items() <= first.headers.items()
    assert second.path == "/dashboard/unknown"
    assert second.headers.keys().isdisjoint({"api-key", "cookie"})


def test_stopped_server_gives_a_retryable_error():
    with run_http_server(None) as url:
        pass
    with run_proxy(url, [EMBEDDER]) as proxy:
        response = proxy.client.post("/collections/a/points/query", json={})
    assert response.status_code == 503
    assert response.headers["retry-after"] == "1"
    assert "Qdrant did not respond" in response.json()["status"]["error"]


def test_only_a_read_is_sent_again_after_a_lost_connection(collection, upstream):
    lost_paths = []

    def handle_request(request):
        if request.method == "POST" and request.path not in lost_paths:
            lost_paths.append(request.path)
            raise TimeoutError  # the server closes the connection without a response
        url = upstream.url + request.path
        response = httpx2.request(request.method, url, content=request.body, headers=JSON_HEADERS)
        return HttpResponse(response.status_code, JSON_HEADERS, response.content)

    with run_http_server(handle_request) as url, run_proxy(url, [EMBEDDER]) as proxy:
        other = RestCollection(proxy, upstream, collection.name)
        assert len(other.search({"query": embed_sentence(1)})) == 4
        other.upsert(make_point(9, make_untagged_vector(9)))
        assert other.send("POST /points/payload", {"points": [1], "payload": {"a": 1}}).status_code == 503
    assert [path.rpartition("/")[2] for path in lost_paths] == ["query", "delete", "payload"]
