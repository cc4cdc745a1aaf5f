"""Clients that stall or disconnect do not affect other clients, and readiness follows the server's dependencies."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

import vecpact
from vecpact.server import request_limits
from vecpact.server.request_limits import RequestTracker

from helpers import servers, stores, tiny_models

QUERY_REQUEST = {"input": "hi", "input_type": "query"}
QUERY_BODY = json.dumps(QUERY_REQUEST).encode()
BULK_REQUEST = {"input": [tiny_models.make_text(50)] * 400, "input_type": "passage"}


@pytest.fixture
def server(embedder):
    with servers.run_vecpact_server({"tiny": embedder}) as client:
        yield client


@pytest.fixture
def connections(server):
    """An ExitStack that is closed before the server stops."""
    with ExitStack() as stack:
        yield stack


def start_post(url, first_chunk):
    """Start a POST with chunked encoding, send its first chunk, and return the socket."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)
    headers = "Host: localhost\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
    connection.sendall(f"POST /v1/embeddings HTTP/1.1\r\n{headers}\r\n{len(first_chunk):x}\r\n".encode())
    connection.sendall(first_chunk + b"\r\n")
    return connection


def finish_post(connection):
    connection.sendall(b"0\r\n\r\n")


def read_status(connection):
    return int(connection.recv(len("HTTP/1.1 200")).split()[1])


def test_stalled_uploads_do_not_block_bulk_requests(server, connections):
    for _ in range(8):
        connections.enter_context(start_post(server.url, b"{"))

    assert server.post("embeddings", json=BULK_REQUEST).status_code == 200


def test_small_chunked_requests_are_all_served(server, connections):
    open_connections = [connections.enter_context(start_post(server.url, QUERY_BODY)) for _ in range(16)]
    server.get("models")
    for connection in open_connections:
        finish_post(connection)

    assert [read_status(connection) for connection in open_connections] == [200] * 16


def test_stalled_upload_times_out(server, connections, monkeypatch):
    monkeypatch.setattr(request_limits, "IDLE_TIMEOUT_SECONDS", 0.1)

    connection = connections.enter_context(start_post(server.url, b"{"))

    assert read_status(connection) == 408


def test_bodies_in_progress_are_limited_by_the_bytes_that_have_arrived(server, connections, monkeypatch):
    body_size = 8 * 2**20 - 2**14
    counted_sizes = []
    add_body = RequestTracker.add_body

    def add_and_record_body(tracker, size):
        add_body(tracker, size)
        counted_sizes.append(size)

    monkeypatch.setattr(RequestTracker, "add_body", add_and_record_body)
    monkeypatch.setattr(request_limits, "IDLE_TIMEOUT_SECONDS", 60)
    for _ in range(4):
        connections.enter_context(start_post(server.url, b" " * body_size))
    servers.wait_until(lambda: counted_sizes.count(body_size) >= 4)

    assert server.post("embeddings", json=BULK_REQUEST).status_code == 429
    assert server.post("embeddings", json=QUERY_REQUEST).status_code == 200

    connections.close()
    servers.wait_until(lambda: server.post("embeddings", json=BULK_REQUEST).status_code == 200)


def test_texts_of_a_disconnected_client_are_removed_from_the_queue(server, embedder, monkeypatch):
    embed_batch = embedder.backend.embed_batch
    release = threading.Event()

    def embed_batch_after_release(texts, role, *, low_latency=False):
        assert release.wait(30)
        return embed_batch(texts, role, low_latency=low_latency)

    monkeypatch.setattr(embedder.backend, "embed_batch", embed_batch_after_release)
    try:
        with start_post(server.url, json.dumps(BULK_REQUEST).encode()) as connection:
            finish_post(connection)
            servers.wait_until(lambda: servers.count_waiting_texts(server) > 300)
        servers.wait_until(lambda: servers.count_waiting_texts(server) == 0)
    finally:
        release.set()

    assert server.post("embeddings", json=BULK_REQUEST).status_code == 200


def test_sigterm_does_not_wait_for_a_client_that_keeps_sending_slowly(bundle):
    command = [sys.executable, "-m", "vecpact", "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = servers.read_server_url(process)
            with start_post(url, b" ") as slow_connection, start_post(url, QUERY_BODY) as fast_connection:
                finish_post(fast_connection)
                assert read_status(fast_connection) == 200

                process.send_signal(signal.SIGTERM)
                with pytest.raises(ConnectionError):
                    for _ in range(300):
                        slow_connection.sendall(b"1\r\n \r\n")
                        time.sleep(0.1)
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.parametrize("host", ["a{b.example.test", "localhost@example.test", "localhost.example.test", "a b:80"])
def test_malformed_host_header_is_not_loopback(server, host):
    assert server.get("models", headers={"host": host}).status_code == 403


@stores.collection_stores
def test_readiness_fails_while_the_collection_cannot_be_read(make_location, embedder):
    with servers.run_vecpact_server({"tiny": embedder}, index=make_location("kb")) as server:
        assert server.get("health/ready").status_code == 200

        make_location.client.delete_collection(make_location.collection("kb"))

        assert server.get("health/ready").status_code == 503
        assert server.get("health/live").status_code == 200


def test_readiness_fails_while_a_model_endpoint_is_down(embedder):
    with ExitStack() as upstream_stack:
        upstream_server = upstream_stack.enter_context(servers.run_vecpact_server({"tiny": embedder}))
        remote_embedder = vecpact.load(upstream_server.url)
        with servers.run_vecpact_server({"tiny": remote_embedder}) as server:
            assert server.get("health/ready").status_code == 200

            upstream_stack.close()

            assert server.get("health/ready").status_code == 503
