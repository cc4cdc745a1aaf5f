"""The proxy's gRPC server by itself, a scripted gRPC server to put behind it, and builders of Qdrant's messages."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import pytest
from qdrant_client import grpc as pb

from vecpact.proxy.gateway import Gateway
from vecpact.proxy.grpc.server import GrpcProxy
from vecpact.proxy.grpc.upstream import GrpcUpstream
from vecpact.proxy.options import DEFAULT_PROXY_OPTIONS
from vecpact.proxy.upstream import Upstream
from vecpact.server.metrics import ServerMetrics
from vecpact.server.request_limits import RequestTracker

from helpers.stores import needs_server

CALL_TIMEOUT_SECONDS = 30

fake_only = pytest.mark.parametrize("upstream", ["fake"], indirect=True)
server_only = pytest.mark.parametrize("upstream", [pytest.param("server", marks=needs_server)], indirect=True)


@dataclass
class RunningProxy:
    server: GrpcProxy
    loop: asyncio.AbstractEventLoop
    port: int
    channel: grpc.Channel
    tracker: RequestTracker
    metrics: ServerMetrics

    @property
    def points(self):
        return pb.PointsStub(self.channel)

    @property
    def collections(self):
        return pb.CollectionsStub(self.channel)

    def send_bytes(self, method, request=b"", **options):
        return self.channel.unary_unary(method)(request, timeout=CALL_TIMEOUT_SECONDS, **options)

    def count_calls(self, route, status):
        labels = {"route": route, "status": str(status)}
        return self.metrics.registry.get_sample_value("vecpact_request_seconds_count", labels)


@contextmanager
def run_grpc_proxy(rest_url, grpc_upstream: GrpcUpstream, embedders=(), options=DEFAULT_PROXY_OPTIONS, **tls_files):
    """Run the gRPC server on an event loop in a thread, and yield a RunningProxy."""
    gateway = Gateway(Upstream(rest_url), embedders, options)
    tracker = RequestTracker()
    metrics = ServerMetrics()
    server = GrpcProxy(gateway, grpc_upstream, tracker, metrics.request_seconds)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        port = asyncio.run_coroutine_threadsafe(server.start("127.0.0.1", 0, **tls_files), loop).result()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            yield RunningProxy(server, loop, port, channel, tracker, metrics)
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(0), loop).result()
        asyncio.run_coroutine_threadsafe(gateway.upstream.close(), loop).result()
        gateway.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class ScriptedServer(grpc.GenericRpcHandler):
    """Responds to each message of any method with `respond(message, context)`, which is an echo by default."""

    def __init__(self):
        self.methods = []
        self.port = None
        self.respond = lambda message, context: message

    def service(self, handler_call_details):
        self.methods.append(handler_call_details.method)

        def respond_to_each(messages, context):
            for message in messages:
                yield self.respond(message, context)

        return grpc.stream_stream_rpc_method_handler(respond_to_each)


@contextmanager
def run_scripted_server(credentials=None):
    handler = ScriptedServer()
    with ThreadPoolExecutor(4) as executor:
        server = grpc.server(executor, [handler])
        if credentials is None:
            handler.port = server.add_insecure_port("127.0.0.1:0")
        else:
            handler.port = server.add_secure_port("127.0.0.1:0", credentials)
        server.start()
        try:
            yield handler
        finally:
            server.stop(None).wait()


@contextmanager
def expect_status(code, message=""):
    with pytest.raises(grpc.RpcError) as raised:
        yield raised
    assert raised.value.code() == code, raised.value.details()
    assert message in raised.value.details()


@contextmanager
def expect_refusal(upstream, message, code=grpc.StatusCode.INVALID_ARGUMENT):
    """Assert that the proxy refuses the call in the block, and makes no gRPC call to Qdrant."""
    upstream.requests.clear()
    with expect_status(code, message) as raised:
        yield
    assert raised.value.details().startswith("vecpact: ")
    assert list_grpc_requests(upstream) == []


def list_grpc_requests(upstream):
    return [request for request in upstream.requests if request.method == "GRPC"]


def build_vector(values):
    return pb.Vector(dense=pb.DenseVector(data=values))


def build_input(values):
    return pb.VectorInput(dense=pb.DenseVector(data=values))


def build_point(number, text, vector):
    """Return a point with `vector`, which is a Vector message, as its unnamed vector."""
    payload = {"text": pb.Value(string_value=text), "group": pb.Value(integer_value=number % 2)}
    return pb.PointStruct(id=pb.PointId(num=number), payload=payload, vectors=pb.Vectors(vector=vector))


def select_ids(*numbers):
    return pb.PointsSelector(points=pb.PointsIdsList(ids=[pb.PointId(num=number) for number in numbers]))


def build_has_vector_filter(name):
    return pb.Filter(must=[pb.Condition(has_vector=pb.HasVectorCondition(has_vector=name))])
