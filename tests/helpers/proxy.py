"""A proxy in a thread of the test process, and a minimal Qdrant that has a key and can stall or fail."""

import asyncio
import json
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache

import httpx2

from vecpact.proxy.addresses import ListenOptions, QdrantAddress
from vecpact.proxy.app import ProxyApplication
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.listeners import ProxyListeners, create_upstream
from vecpact.proxy.options import DEFAULT_PROXY_OPTIONS
from vecpact.server.app import DEFAULT_MAX_QUEUE

from helpers.qdrant_upstream import HttpResponse, run_http_server

_CLIENT_TIMEOUT_SECONDS = 60


@dataclass
class RunningProxy:
    url: str
    port: int
    grpc_port: int | None
    gateway: Gateway
    client: httpx2.Client

    @property
    def embeddings_url(self):
        return f"{self.url}/v1"


@contextmanager
def run_proxy(
    qdrant_url,
    embedders,
    options=DEFAULT_PROXY_OPTIONS,
    *,
    qdrant_grpc_port=None,
    truncation="NONE",
    max_queue=DEFAULT_MAX_QUEUE,
    tls=None,
):
    """Run the complete application on free loopback ports, and yield a RunningProxy.

    `embedders` is a list, or a dict by served name. Each one embeds a few texts at startup.
    """
    if not isinstance(embedders, Mapping):
        embedders = {embedder.name: embedder for embedder in embedders}
    qdrant = QdrantAddress.parse(qdrant_url, qdrant_grpc_port)
    app = ProxyApplication(create_upstream(qdrant), embedders, options, truncation=truncation, max_queue=max_queue)

    with closing(app), ExitStack() as stack:
        listeners = ProxyListeners(app, qdrant, ListenOptions(port=0, tls=tls))
        _submit(listeners.__aenter__()).result()
        stack.callback(lambda: _submit(listeners.__aexit__()).result())
        stack.callback(_submit(listeners.serve()).result)
        stack.callback(listeners.http_server.request_shutdown)

        client = stack.enter_context(httpx2.Client(base_url=listeners.url, timeout=_CLIENT_TIMEOUT_SECONDS))
        yield RunningProxy(listeners.url, listeners.port, listeners.grpc_port, app.gateway, client)


@dataclass
class QdrantStub:
    """The REST API of a Qdrant without collections.

    Attributes:
        keys: The keys that it accepts. Without any, it accepts every request.
        is_available: If False, it responds to every request with status 503.
        release: A request for /aliases is blocked while this event is not set.
        paths: The path of each request that it has received.
    """

    keys: set[str]
    url: str = ""
    is_available: bool = True
    release: threading.Event = field(default_factory=threading.Event)
    paths: list[str] = field(default_factory=list)

    def handle_request(self, request):
        self.paths.append(request.path)
        key = request.headers.get("api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if not self.is_available:
            return HttpResponse(503, {}, b"not ready")
        if self.keys and key not in self.keys and request.path != "/readyz":
            return HttpResponse(401, {}, b"Invalid API key or JWT")
        if request.path.startswith("/collections/"):
            return HttpResponse(404, {}, b'{"status": {"error": "Not found"}}')

        if request.path == "/aliases":
            assert self.release.wait(_CLIENT_TIMEOUT_SECONDS)
        body = {"result": {"collections": [], "aliases": []}, "request_bytes": len(request.body)}
        return HttpResponse(200, {"content-type": "application/json"}, json.dumps(body).encode())


@contextmanager
def run_qdrant_stub(*keys):
    """Yield a running QdrantStub that accepts these keys."""
    stub = QdrantStub(set(keys))
    with run_http_server(stub.handle_request) as stub.url:
        try:
            yield stub
        finally:
            stub.release.set()


def _submit(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _start_event_loop())


@cache
def _start_event_loop():
    """Start the loop that all proxies share, because grpc.aio supports only one loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
