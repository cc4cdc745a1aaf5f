"""The proxy as a server: its ports, health checks, limits, metrics, TLS and shutdown."""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import grpc
import httpx2
import pytest
from qdrant_client import QdrantClient, models

from vecpact.contract.errors import UnavailableError
from vecpact.proxy import access, app, runner
from vecpact.proxy.addresses import ListenOptions, QdrantAddress
from vecpact.proxy.listeners import ProxyListeners
from vecpact.proxy.options import ProxyOptions
from vecpact.server import request_limits
from vecpact.server.http_server import TlsFiles

from helpers.fake_embedder import FakeEmbedder
from helpers.proxy import run_proxy, run_qdrant_stub
from helpers.qdrant_upstream import needs_binary, run_grpc_server, run_qdrant_binary
from helpers.servers import wait_until

KEY = "key-that-must-not-be-logged"
KEY_HEADERS = {"api-key": KEY}
LIST_ALIASES_METHOD = "/qdrant.Collections/ListAliases"
MIB = 2**20


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("QDRANT_GRPC_PORT", raising=False)


@pytest.fixture
def stub():
    with run_qdrant_stub(KEY) as stub:
        yield stub


@pytest.fixture
def proxy(stub):
    with run_proxy(stub.url, [FakeEmbedder("fake")]) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    directory = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=directory, check=True)
    return TlsFiles(directory / "cert.pem", directory / "key.pem")


@pytest.fixture
def run_command(cli, monkeypatch):
    """Run `vecpact proxy` in this process, and stop it as soon as it listens."""
    monkeypatch.setattr("vecpact.utils.http.MIN_ATTEMPTS", 1)
    monkeypatch.setattr(runner, "load_named_embedders", lambda *_: {"fake": FakeEmbedder("fake")})
    options = []

    async def record_options(listeners):
        options.append(listeners._app.gateway.options)

    def run(url, *arguments, status=0):
        result = cli("proxy", url, "--model", "fake", "--port", 0, *arguments, status=status)
        result.options = options[-1] if options else None
        return result

    monkeypatch.setattr(ProxyListeners, "serve", record_options)
    return run


def get_qdrant_error(response, status):
    assert response.status_code == status, response.text
    return response.json()["status"]["error"]


def send_headers(proxy, path, headers):
    """Send a POST without its body, and return the response."""
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as connection:
        lines = [f"POST {path} HTTP/1.1", "host: localhost", *(f"{name}: {value}" for name, value in headers.items())]
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        response = b""
        while not response.endswith(b"}"):
            data = connection.recv(4096)
            assert data, response
            response += data
    return response.decode()


def test_default_ports_are_not_those_of_qdrant():
    qdrant = QdrantAddress.parse("http://localhost:6333")

    assert qdrant.grpc_port == 6334
    assert (ListenOptions().port, ListenOptions().select_grpc_port(qdrant)) == (7333, 7334)
    assert ListenOptions(port=6333).select_grpc_port(qdrant) == 6334


def test_grpc_port_of_qdrant_is_never_guessed(run_command, stub, monkeypatch):
    assert "gRPC is off" in run_command(stub.url).stderr
    assert "Pass --qdrant-grpc-port" in run_command(stub.url, "--grpc-port", 0, status=1).stderr

    monkeypatch.setenv("QDRANT_GRPC_PORT", "6334")
    log = run_command(stub.url).stderr

    grpc_port = log.partition("Guarding 127.0.0.1:6334 over gRPC at 127.0.0.1:")[2].split()[0]
    assert f"must also set grpc_port={grpc_port}" in log
    assert "bypasses the guard" in log


def test_address_other_than_loopback_requires_a_qdrant_with_a_key(run_command, stub, monkeypatch):
    monkeypatch.setattr(runner, "is_loopback", lambda host: False)  # so that the test opens no port to other machines
    run_command(stub.url)

    stub.keys.clear()
    assert "QDRANT__SERVICE__API_KEY" in run_command(stub.url, status=1).stderr

    stub.is_available = False
    assert "must verify" in run_command(stub.url, status=1).stderr


def test_proxy_on_loopback_starts_before_qdrant(run_command, stub):
    stub.is_available = False

    assert "will not be ready until" in run_command(stub.url).stderr


def test_invalid_settings_are_refused_with_advice(run_command, stub, tls):
    assert KEY not in run_command(f"http://user:{KEY}@127.0.0.1:1", status=1).stderr
    assert "requires --tls-cert" in run_command(stub.url, "--tls-key", tls.key_file, status=2).stderr
    assert "PEM format" in run_command(stub.url, "--tls-cert", tls.cert_file, status=1).stderr
    assert "--assume-contract is 'abc'" in run_command(stub.url, "--assume-contract", "abc", status=1).stderr

    used_port = stub.url.rpartition(":")[2]
    assert "cannot listen on" in run_command(stub.url, "--port", used_port, status=1).stderr
    grpc_arguments = ["--qdrant-grpc-port", used_port, "--grpc-port", used_port]
    assert "cannot listen for gRPC" in run_command(stub.url, *grpc_arguments, status=1).stderr

    stub.keys.clear()
    assert "without a collection's name" in run_command(f"{stub.url}/collections/kb", status=1).stderr


def test_flags_reach_the_guard(run_command, stub):
    arguments = [
        "--assume-contract",
        "fake",
        "--text-field",
        "body",
        "--allow-unguarded",
        "a*",
        "--allow-unguarded",
        "b",
    ]

    options = run_command(stub.url, *arguments).options

    assert options == ProxyOptions("body", FakeEmbedder("fake").contract.fingerprint, ("a*", "b"))
    assert run_command(stub.url).options == ProxyOptions()


def test_proxy_is_ready_only_while_qdrant_responds(proxy, stub):
    assert proxy.client.get("/readyz").status_code == 200

    stub.is_available = False

    assert "unavailable" in get_qdrant_error(proxy.client.get("/readyz"), 503)
    assert proxy.client.get("/v1/health/ready").status_code == 503
    assert proxy.client.get("/livez").status_code == 200


def test_proxy_is_ready_only_while_its_models_respond(stub):
    embedder = FakeEmbedder("fake")

    def fail():
        raise UnavailableError("the endpoint is down")

    with run_proxy(stub.url, [embedder]) as proxy:
        embedder.backend.check_available = fail

        assert proxy.client.get("/readyz").status_code == 503


def test_other_host_names_are_accepted_only_if_qdrant_requires_a_key(proxy, stub, monkeypatch):
    monkeypatch.setattr(access, "REFRESH_SECONDS", 0)
    headers = {"host": "proxy.example.test", **KEY_HEADERS}
    assert proxy.client.get("/collections", headers=headers).status_code == 200

    stub.keys.clear()

    assert "Host header" in get_qdrant_error(proxy.client.get("/collections", headers=headers), 403)
    assert "Host header" in proxy.client.get("/v1/models", headers=headers).json()["error"]["message"]
    assert proxy.client.get("/collections").status_code == 200


def test_each_api_has_its_own_body_limit_and_error_format(proxy):
    response = proxy.client.request("GET", "/collections", content=b" " * 32 * MIB, headers=KEY_HEADERS)
    assert response.json()["request_bytes"] == 32 * MIB

    qdrant_response = send_headers(proxy, "/collections/kb/points", {"content-length": 32 * MIB + 1, **KEY_HEADERS})
    assert qdrant_response.startswith("HTTP/1.1 413")
    assert '{"status": {"error": "vecpact: the request body exceeds the limit of 32 MiB' in qdrant_response

    openai_response = send_headers(proxy, "/v1/embeddings", {"content-length": 8 * MIB + 1, **KEY_HEADERS})
    assert openai_response.startswith("HTTP/1.1 413")
    assert '{"error": {"message": "the request body exceeds the limit of 8 MiB' in openai_response


@pytest.mark.parametrize("headers", [{"content-length": MIB}, {"transfer-encoding": "chunked"}], ids=str)
def test_large_body_without_a_key_is_refused_before_it_is_read(proxy, headers):
    assert send_headers(proxy, "/collections/kb/points", headers).startswith("HTTP/1.1 401")


def test_stalled_upload_times_out(proxy, monkeypatch):
    monkeypatch.setattr(request_limits, "IDLE_TIMEOUT_SECONDS", 0.1)

    response = send_headers(proxy, "/collections/kb/points", {"content-length": 10})

    assert response.startswith("HTTP/1.1 408")
    assert "connection: close" in response
    assert '{"status": {"error": "vecpact: timed out' in response


def test_requests_beyond_the_limit_are_rejected_and_health_checks_are_not(stub, monkeypatch):
    monkeypatch.setattr(app, "MAX_RUNNING_REQUESTS", 3)
    with run_proxy(stub.url, [FakeEmbedder("fake")]) as proxy, ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(proxy.client.get, "/aliases", headers=KEY_HEADERS) for _ in range(3)]
        wait_until(lambda: stub.paths.count("/aliases") == 3)
        rejected = proxy.client.get("/collections", headers=KEY_HEADERS)
        readiness = proxy.client.get("/readyz")
        stub.release.set()

        assert "too many requests" in get_qdrant_error(rejected, 429)
        assert rejected.headers["retry-after"] == "1"
        assert readiness.status_code == 200
        assert [future.result().status_code for future in futures] == [200] * 3
        assert proxy.client.get("/collections", headers=KEY_HEADERS).status_code == 200


def test_large_bodies_in_progress_are_limited_and_do_not_block_small_ones(stub):
    options = ProxyOptions(max_body_bytes=MIB)
    with run_proxy(stub.url, [FakeEmbedder("fake")], options) as proxy, ThreadPoolExecutor(4) as pool:

        def send_large_body(path):
            return proxy.client.request("GET", path, content=b" " * (MIB - 4096), headers=KEY_HEADERS).status_code

        statuses = pool.map(send_large_body, ["/aliases"] * 4)
        wait_until(lambda: stub.paths.count("/aliases") == 4)
        large_status = send_large_body("/collections")
        small_status = proxy.client.get("/collections", headers=KEY_HEADERS).status_code
        stub.release.set()

        assert (large_status, small_status) == (429, 200)
        assert list(statuses) == [200] * 4
        assert send_large_body("/collections") == 200


def test_metrics_have_route_templates_and_outlast_an_outage(proxy, stub, monkeypatch):
    monkeypatch.setattr(access, "REFRESH_SECONDS", 0)
    proxy.client.get("/collections/private-name/exists", headers=KEY_HEADERS)
    proxy.client.put("/collections/private-name/snapshots/recover", json={}, headers=KEY_HEADERS)
    assert proxy.client.get("/metrics", headers=KEY_HEADERS).status_code == 200
    stub.is_available = False

    metrics = proxy.client.get("/metrics", headers=KEY_HEADERS).text

    assert 'vecpact_request_seconds_count{route="/collections/{collection_name}/exists",status="404"} 1.0' in metrics
    assert 'vecpact_proxy_refusals_total{reason="ForbiddenOperation"} 1.0' in metrics
    assert "private-name" not in metrics
    assert proxy.client.get("/metrics", headers={"api-key": "unknown"}).status_code == 503
    assert proxy.client.get("/v1/models", headers=KEY_HEADERS).status_code == 503


@contextmanager
def run_proxy_process(qdrant_url, model, *arguments):
    """Yield the process of `vecpact proxy`, with `.url`, `.grpc_target` and its `.log` so far."""
    command = [sys.executable, "-m", "vecpact", "proxy", qdrant_url, "--model", model, "--port", 0, *arguments]
    environment = os.environ | {"QDRANT_API_KEY": KEY}  # the proxy must not lend it to a caller
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            process.log = ""
            while "\nServing" not in process.log:
                line = process.stderr.readline()
                assert line, process.log
                process.log += line
            process.url = process.log.partition("over REST at ")[2].split()[0]
            process.grpc_target = process.log.partition("over gRPC at ")[2].split()[0]
            yield process
        finally:
            process.kill()


def is_listening(address):
    host, _, port = address.removeprefix("https://").partition(":")
    with socket.socket() as connection:
        return connection.connect_ex((host, int(port))) == 0


def test_process_serves_tls_finishes_both_protocols_on_sigterm_and_logs_no_key(stub, bundle, tls):
    grpc_started = Event()

    def respond_after_release(request, context):
        grpc_started.set()
        assert stub.release.wait(60)
        return b""

    tls_arguments = ["--tls-cert", tls.cert_file, "--tls-key", tls.key_file]
    with (
        run_grpc_server(respond_after_release) as grpc_port,
        run_proxy_process(stub.url, bundle, "--qdrant-grpc-port", grpc_port, *tls_arguments) as process,
        httpx2.Client(
            base_url=process.url, verify=ssl.create_default_context(cafile=tls.cert_file), timeout=60
        ) as client,
        grpc.secure_channel(process.grpc_target, grpc.ssl_channel_credentials(tls.cert_file.read_bytes())) as channel,
        grpc.insecure_channel(process.grpc_target) as insecure_channel,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            embedding_request = {"input": "private text", "input_type": "query"}
            assert client.post("/v1/embeddings", json=embedding_request, headers=KEY_HEADERS).status_code == 200
            assert (
                client.post("/v1/embeddings", json=embedding_request, headers={"api-key": KEY * 2}).status_code == 401
            )
            assert client.get("/collections").status_code == 401
            with pytest.raises(httpx2.TransportError):
                httpx2.get(f"{process.url.replace('https', 'http')}/collections", headers=KEY_HEADERS)
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                insecure_channel.unary_unary(LIST_ALIASES_METHOD)(b"", metadata=[("api-key", KEY)], timeout=60)

            rest_future = pool.submit(client.get, "/aliases", headers=KEY_HEADERS)
            grpc_future = channel.unary_unary(LIST_ALIASES_METHOD).future(b"", metadata=[("api-key", KEY)], timeout=60)
            wait_until(lambda: grpc_started.is_set() and "/aliases" in stub.paths)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(process.url) and not is_listening(process.grpc_target))
        finally:
            stub.release.set()

        assert rest_future.result().status_code == 200
        assert grpc_future.result() == b""
        assert process.wait(60) == 0
        log = process.log + process.stderr.read()

    assert KEY not in log
    assert "private text" not in log
    assert "Traceback" not in log


@needs_binary
def test_qdrant_with_tls_is_reached_over_both_protocols_if_its_certificate_is_trusted(tls, tmp_path, monkeypatch):
    monkeypatch.setenv("QDRANT__SERVICE__ENABLE_TLS", "true")
    monkeypatch.setenv("QDRANT__TLS__CERT", str(tls.cert_file))
    monkeypatch.setenv("QDRANT__TLS__KEY", str(tls.key_file))
    embedder = FakeEmbedder("fake")
    point = models.PointStruct(id=1, vector=embedder.vector("red fox").tolist(), payload={"text": "red fox"})

    with run_qdrant_binary(tmp_path) as address:
        url = address.url.replace("http", "https")
        with run_proxy(url, [embedder]) as proxy:
            assert proxy.client.get("/readyz").status_code == 503

        monkeypatch.setenv("SSL_CERT_FILE", str(tls.cert_file))
        with run_proxy(url, [embedder], qdrant_grpc_port=address.grpc_port) as proxy:
            client = QdrantClient(proxy.url, grpc_port=proxy.grpc_port, prefer_grpc=True, check_compatibility=False)
            client.create_collection("kb", models.VectorParams(size=32, distance=models.Distance.COSINE))
            client.upsert("kb", [point])

            assert proxy.client.post("/collections/kb/points/count", json={}).json()["result"]["count"] == 1
