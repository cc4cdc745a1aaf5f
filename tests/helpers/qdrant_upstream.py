"""The Qdrant behind a proxy under test: a process of its own, and a relay that records what the proxy sends."""

import json
import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple, override
from urllib.parse import urlsplit

import grpc
import httpx2
import pytest

from helpers.servers import wait_until

QDRANT_BINARY = os.environ.get("QDRANT_BINARY")
GRPC_METHOD = "GRPC"

needs_binary = pytest.mark.skipif(not QDRANT_BINARY, reason="needs Qdrant's executable: set QDRANT_BINARY")

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 60
_GRPC_OPTIONS = [("grpc.max_receive_message_length", -1)]
_GRPC_THREADS = 16
_CONNECTION_HEADERS = {"connection", "content-length", "host", "keep-alive", "transfer-encoding"}


class QdrantAddress(NamedTuple):
    url: str
    grpc_port: int

    @property
    def grpc_target(self):
        return f"{urlsplit(self.url).hostname}:{self.grpc_port}"


class RecordedRequest(NamedTuple):
    """One request. For gRPC, `method` is GRPC_METHOD and `path` is the method, such as "/qdrant.Points/Upsert"."""

    method: str
    path: str
    headers: dict
    body: bytes
    query: str = ""

    def json(self):
        return json.loads(self.body)

    @property
    def is_guard_request(self):
        """Whether this is one of the reads, or the check of write access, that the proxy makes for its own checks."""
        if self.method == "POST" and self.path.endswith("/points/delete"):
            return self.json() == {"points": []}
        return self.method == "GET" or (self.method == "POST" and self.path.endswith("/points"))


class HttpResponse(NamedTuple):
    status: int
    headers: dict
    body: bytes


@dataclass
class Upstream:
    """A recording relay.

    Attributes:
        url: The URL of its REST port.
        grpc_port: Its gRPC port.
        address: The Qdrant behind it. Requests to that address are not recorded.
        requests: The requests that it has received.
    """

    url: str
    grpc_port: int
    address: QdrantAddress
    requests: list[RecordedRequest] = field(default_factory=list)

    @property
    def grpc_target(self):
        return f"{_HOST}:{self.grpc_port}"

    def list_vector_requests(self):
        """Return the requests that the proxy has forwarded for its clients, without those for its own checks."""
        return [request for request in self.requests if not request.is_guard_request]


@contextmanager
def record_requests(address):
    """Relay REST and gRPC requests to the Qdrant at `address`. Yields an Upstream."""
    requests = []

    def relay_http(request):
        requests.append(request)
        target = f"{request.path}?{request.query}" if request.query else request.path
        headers = _remove_connection_headers(request.headers)
        with http_client.stream(request.method, target, headers=headers, content=request.body) as response:
            body = b"".join(response.iter_raw())
        return HttpResponse(response.status_code, _remove_connection_headers(response.headers), body)

    def relay_grpc(request, context):
        requests.append(request)
        metadata = [(name, value) for name, value in request.headers.items() if name != "user-agent"]
        try:
            return channel.unary_unary(request.path)(request.body, metadata=metadata, timeout=_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())

    with (
        httpx2.Client(base_url=address.url, timeout=_TIMEOUT_SECONDS) as http_client,
        grpc.insecure_channel(address.grpc_target, _GRPC_OPTIONS) as channel,
        run_http_server(relay_http) as url,
        run_grpc_server(relay_grpc) as grpc_port,
    ):
        http_client.headers.clear()  # its Accept-Encoding would compress a response that the proxy must parse
        yield Upstream(url, grpc_port, address, requests)


@contextmanager
def run_qdrant_binary(directory, api_key=None, read_only_api_key=None):
    """Run QDRANT_BINARY with its storage in `directory`. Yields its QdrantAddress."""
    with socket.create_server((_HOST, 0)) as http_socket, socket.create_server((_HOST, 0)) as grpc_socket:
        http_port = http_socket.getsockname()[1]
        grpc_port = grpc_socket.getsockname()[1]
    settings = {
        "QDRANT__SERVICE__HOST": _HOST,
        "QDRANT__SERVICE__HTTP_PORT": str(http_port),
        "QDRANT__SERVICE__GRPC_PORT": str(grpc_port),
        "QDRANT__SERVICE__API_KEY": api_key,
        "QDRANT__SERVICE__READ_ONLY_API_KEY": read_only_api_key,
        "QDRANT__TELEMETRY_DISABLED": "true",
    }
    environment = os.environ | {name: value for name, value in settings.items() if value is not None}
    log_path = directory / "qdrant.log"

    def is_listening():
        assert process.poll() is None, log_path.read_text(errors="replace")
        return _is_port_open(http_port) and _is_port_open(grpc_port)

    with (
        log_path.open("wb") as log_file,
        subprocess.Popen([QDRANT_BINARY], cwd=directory, env=environment, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            wait_until(is_listening, _TIMEOUT_SECONDS)
            yield QdrantAddress(f"http://{_HOST}:{http_port}", grpc_port)
        finally:
            process.kill()


@contextmanager
def run_http_server(handle_request):
    """Serve `handle_request`, a function from a RecordedRequest to an HttpResponse, and yield the URL."""
    with _HttpServer((_HOST, 0), partial(_HttpHandler, handle_request)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield f"http://{_HOST}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def run_grpc_server(handle_request):
    """Serve `handle_request`, a function from a RecordedRequest and its context to bytes, and yield the port."""
    with ThreadPoolExecutor(_GRPC_THREADS) as executor:
        server = grpc.server(executor, [_GrpcHandler(handle_request)], options=_GRPC_OPTIONS)
        port = server.add_insecure_port(f"{_HOST}:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 128


class _HttpHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, handle_request, *args):
        self._handle_request = handle_request
        super().__init__(*args)  # handles the connection

    def send_result(self):
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        response = self._handle_request(RecordedRequest(self.command, path, headers, body, query))

        self.send_response_only(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.send_header("content-length", len(response.body))
        self.end_headers()
        self.wfile.write(response.body)

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = send_result

    @override
    def log_message(self, *args):
        pass


class _GrpcHandler(grpc.GenericRpcHandler):
    def __init__(self, handle_request):
        self._handle_request = handle_request

    @override
    def service(self, handler_call_details):
        def handle_call(body, context):
            metadata = dict(handler_call_details.invocation_metadata)
            request = RecordedRequest(GRPC_METHOD, handler_call_details.method, metadata, body)
            return self._handle_request(request, context)

        return grpc.unary_unary_rpc_method_handler(handle_call)


def _remove_connection_headers(headers):
    return {name: value for name, value in headers.items() if name not in _CONNECTION_HEADERS}


def _is_port_open(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex((_HOST, port)) == 0
