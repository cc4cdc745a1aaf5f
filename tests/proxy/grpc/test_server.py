import asyncio
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager

import grpc
import pytest
from grpc import StatusCode

from vecpact.contract.errors import InputError
from vecpact.proxy.grpc import dispatch, methods
from vecpact.proxy.grpc.upstream import GrpcUpstream
from vecpact.proxy.options import ProxyOptions

from helpers.grpc_proxy import CALL_TIMEOUT_SECONDS, expect_status, run_grpc_proxy, run_scripted_server
from helpers.servers import wait_until

LIST = "/qdrant.Collections/List"
MAX_BODY_BYTES = 2**20


@contextmanager
def run_proxy_to(port, tls_files=None, **upstream_options):
    """Run a proxy for methods that are passed through, which need nothing from Qdrant's REST port."""
    grpc_upstream = GrpcUpstream(f"127.0.0.1:{port}", **upstream_options)
    options = ProxyOptions(max_body_bytes=MAX_BODY_BYTES)
    with run_grpc_proxy(f"http://127.0.0.1:{port}", grpc_upstream, options=options, **(tls_files or {})) as proxy:
        yield proxy


@pytest.fixture
def server():
    with run_scripted_server() as server:
        yield server


@pytest.fixture
def proxy(server):
    with run_proxy_to(server.port) as proxy:
        yield proxy


@pytest.fixture
def release(server):
    """An event that the server waits for before it responds."""
    event = threading.Event()
    server.respond = lambda message, context: event.wait(CALL_TIMEOUT_SECONDS) and message
    yield event
    event.set()


@pytest.fixture
def stalled_requests():
    """The requests of a client that starts a call and sends nothing."""
    test_finished = threading.Event()

    def iter_requests():
        test_finished.wait()
        yield b""

    yield iter_requests()
    test_finished.set()


@pytest.fixture(scope="module")
def tls_files(tmp_path_factory):
    if shutil.which("openssl") is None:
        pytest.skip("needs openssl")
    directory = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout key.pem -out cert.pem "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return {"cert_file": directory / "cert.pem", "key_file": directory / "key.pem"}


def test_passed_methods_are_forwarded_byte_for_byte(proxy, server):
    for method in methods.PASSED_METHODS:
        assert proxy.send_bytes(method, b"\xff not protobuf") == b"\xff not protobuf"
    assert server.methods == list(methods.PASSED_METHODS)
    assert proxy.count_calls(LIST, 200) == 1


@pytest.mark.parametrize("method", sorted(methods.PASSED_STREAMING_METHODS))
def test_streams_are_forwarded_with_their_status(proxy, server, method):
    def respond(message, context):
        return message or context.abort(StatusCode.NOT_FOUND, "no such symbol")

    server.respond = respond
    assert list(proxy.channel.stream_stream(method)(iter([b"a", b"b"]))) == [b"a", b"b"]
    with expect_status(StatusCode.NOT_FOUND, "no such symbol"):
        list(proxy.channel.stream_stream(method)(iter([b"a", b""])))


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("/qdrant.PointsInternal/Upsert", "peers of a Qdrant cluster"),
        ("/qdrant.ShardSnapshots/Recover", "peers of a Qdrant cluster"),
        ("/qdrant.Points/BulkLoad", "does not know it"),
        ("/qdrant.points/upsert", "does not know it"),
    ],
)
def test_internal_and_unknown_methods_are_refused(proxy, server, method, reason):
    with expect_status(StatusCode.PERMISSION_DENIED, reason):
        proxy.send_bytes(method)
    assert server.methods == []
    assert proxy.count_calls("other", 403) == 1


def test_metadata_is_forwarded_and_no_key_is_added(proxy, server, monkeypatch):
    monkeypatch.setenv("QDRANT_API_KEY", "the operator's key")
    received = []

    def respond(message, context):
        received.append([tuple(item) for item in context.invocation_metadata() if item.key != "user-agent"])
        return message

    server.respond = respond
    metadata = [("api-key", "key"), ("authorization", "Bearer token"), ("trace-bin", b"\x00\xff")]
    proxy.send_bytes(LIST, metadata=metadata)
    proxy.send_bytes(LIST)
    assert received == [metadata, []]


def test_qdrants_error_is_returned_with_its_trailing_metadata(proxy, server):
    def respond(message, context):
        context.set_trailing_metadata([("retry-after", "7")])
        context.abort(StatusCode.RESOURCE_EXHAUSTED, "Rate limiting exceeded: für später")

    server.respond = respond
    with expect_status(StatusCode.RESOURCE_EXHAUSTED) as raised:
        proxy.send_bytes(LIST)
    assert raised.value.details() == "Rate limiting exceeded: für später"
    assert dict(raised.value.trailing_metadata()) == {"retry-after": "7"}
    assert proxy.count_calls(LIST, 429) == 1


@pytest.mark.parametrize(("client_timeout", "expected"), [(None, 2000), (5000, 2000), (1000, 1000)])
def test_deadline_is_the_earlier_of_the_clients_and_the_proxys(server, client_timeout, expected):
    server.respond = lambda message, context: str(context.time_remaining()).encode()
    with run_proxy_to(server.port, timeout=2000) as proxy:
        remaining_seconds = float(proxy.channel.unary_unary(LIST)(b"", timeout=client_timeout))
    assert remaining_seconds == pytest.approx(expected, rel=0.1)


def test_cancellation_reaches_qdrant_and_frees_the_request(proxy, server):
    has_started = threading.Event()
    has_ended = threading.Event()

    def respond(message, context):
        context.add_callback(has_ended.set)
        has_started.set()
        has_ended.wait(2 * CALL_TIMEOUT_SECONDS)
        return message

    server.respond = respond
    call = proxy.channel.unary_unary(LIST).future(b"")
    assert has_started.wait(CALL_TIMEOUT_SECONDS)
    assert proxy.tracker.running_count == 1

    call.cancel()
    assert has_ended.wait(CALL_TIMEOUT_SECONDS)
    wait_until(lambda: proxy.tracker.running_count == 0)


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_size_limit_applies_after_decompression(proxy, server, compression):
    request = bytes(MAX_BODY_BYTES)
    assert proxy.send_bytes(LIST, request, compression=compression) == request
    with expect_status(StatusCode.RESOURCE_EXHAUSTED):
        proxy.send_bytes(LIST, request + b"\0", compression=compression)
    assert server.methods == [LIST]


def test_overload_refuses_calls_but_not_health_checks(proxy, server):
    request = bytes(2**17)
    while proxy.tracker.has_capacity(len(request)):
        proxy.tracker.add_body(len(request))

    with expect_status(StatusCode.RESOURCE_EXHAUSTED, "too many requests") as raised:
        proxy.send_bytes(LIST, request)
    assert dict(raised.value.trailing_metadata()) == {"retry-after": "1"}
    assert server.methods == []
    assert proxy.send_bytes(LIST, b"small") == b"small"
    assert proxy.send_bytes("/grpc.health.v1.Health/Check", request) == request


def test_client_that_sends_no_request_times_out(proxy, stalled_requests, monkeypatch):
    monkeypatch.setattr(dispatch, "BODY_TIMEOUT_SECONDS", 0.01)
    with expect_status(StatusCode.DEADLINE_EXCEEDED, "timed out while reading"):
        proxy.channel.stream_unary(LIST)(stalled_requests)


def test_call_without_a_request_is_refused(proxy):
    with expect_status(StatusCode.INVALID_ARGUMENT, "without a request"):
        proxy.channel.stream_unary(LIST)(iter([]))


def test_unreachable_qdrant_is_unavailable():
    with socket.socket() as bound_socket:  # it holds a port and does not listen
        bound_socket.bind(("127.0.0.1", 0))
        with run_proxy_to(bound_socket.getsockname()[1]) as proxy:
            for method in (LIST, "/qdrant.Points/Upsert"):
                with expect_status(StatusCode.UNAVAILABLE):
                    proxy.send_bytes(method, b"\x0a\x04docs")


def test_shutdown_finishes_complete_requests_and_cancels_stalled_ones(proxy, server, release, stalled_requests):
    stalled_call = proxy.channel.stream_unary(LIST).future(stalled_requests)
    running_call = proxy.channel.unary_unary(LIST).future(b"request")
    wait_until(lambda: server.methods)

    shutdown = asyncio.run_coroutine_threadsafe(proxy.server.stop(0.2), proxy.loop)
    with pytest.raises(TimeoutError):
        shutdown.result(0.5)
    with expect_status(StatusCode.UNAVAILABLE):
        proxy.send_bytes(LIST)

    release.set()
    assert running_call.result(CALL_TIMEOUT_SECONDS) == b"request"
    shutdown.result(CALL_TIMEOUT_SECONDS)
    assert stalled_call.exception(CALL_TIMEOUT_SECONDS).code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)


def test_port_in_use_is_reported(proxy):
    second_start = asyncio.run_coroutine_threadsafe(proxy.server.start("127.0.0.1", proxy.port), proxy.loop)
    with pytest.raises(InputError, match="port is free"):
        second_start.result()


def test_tls_on_both_sides(tls_files):
    certificate = tls_files["cert_file"].read_bytes()
    credentials = grpc.ssl_server_credentials([(tls_files["key_file"].read_bytes(), certificate)])
    with run_scripted_server(credentials) as server:
        with (
            run_proxy_to(server.port, tls_files, use_tls=True, ca_file=tls_files["cert_file"]) as proxy,
            grpc.secure_channel(f"127.0.0.1:{proxy.port}", grpc.ssl_channel_credentials(certificate)) as channel,
        ):
            assert channel.unary_unary(LIST)(b"request") == b"request"
            with expect_status(StatusCode.UNAVAILABLE):
                proxy.send_bytes(LIST)  # in plain text

        with run_proxy_to(server.port, use_tls=True) as proxy, expect_status(StatusCode.UNAVAILABLE):
            proxy.send_bytes(LIST)  # the proxy does not trust the server's certificate
        assert server.methods == [LIST]


def test_invalid_certificate_is_reported(server, tls_files):
    swapped_files = {"cert_file": tls_files["key_file"], "key_file": tls_files["cert_file"]}
    with pytest.raises(InputError, match="PEM certificate"), run_proxy_to(server.port, swapped_files):
        pass
