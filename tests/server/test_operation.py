"""The request queue, the API key, startup and shutdown."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

import vecpact
from vecpact.serving.bundle import WEIGHTS_FILE, Bundle

from helpers import servers, tiny_models

BULK_REQUEST = {"input": [tiny_models.make_text(50)] * 40, "input_type": "passage"}
QUERY_REQUEST = {"input": "hi", "input_type": "query"}


class BlockingServer:
    """A server whose batches of one role are blocked until `release` is set."""

    def __init__(self, client, request_pool, embed_batch, blocked_role):
        self.client = client
        self.release = threading.Event()
        self.batch_sizes = []
        self._request_pool = request_pool
        self._embed_batch = embed_batch
        self._blocked_role = blocked_role

    def embed_batch(self, texts, role, *, low_latency=False):
        self.batch_sizes.append(len(texts))
        if role == self._blocked_role:
            assert self.release.wait(30)
        return self._embed_batch(texts, role, low_latency=low_latency)

    def post(self, body):
        return self.client.post("embeddings", json=body)

    def post_in_background(self, body):
        return self._request_pool.submit(self.post, body)

    def wait_for_texts(self, text_count):
        """Wait until this many texts are in the queue or have reached the model."""
        servers.wait_until(lambda: servers.count_waiting_texts(self.client) + sum(self.batch_sizes) >= text_count)


@contextmanager
def run_blocking_server(embedder, monkeypatch, blocked_role):
    with servers.run_vecpact_server({"tiny": embedder}, max_queue=64) as client, ThreadPoolExecutor(40) as request_pool:
        server = BlockingServer(client, request_pool, embedder.backend.embed_batch, blocked_role)
        monkeypatch.setattr(embedder.backend, "embed_batch", server.embed_batch)
        try:
            yield server
        finally:
            server.release.set()


def test_query_does_not_wait_for_bulk_requests_and_full_queue_gives_429(embedder, monkeypatch):
    with run_blocking_server(embedder, monkeypatch, "document") as server:
        bulk_future = server.post_in_background({**BULK_REQUEST, "input": BULK_REQUEST["input"] * 10})
        server.wait_for_texts(400)

        assert server.post(QUERY_REQUEST).status_code == 200
        rejected = server.post(BULK_REQUEST)
        assert rejected.status_code == 429
        assert rejected.headers["retry-after"] == "1"
        assert not bulk_future.done()

        server.release.set()
        assert bulk_future.result().status_code == 200
        assert server.post(BULK_REQUEST).status_code == 200


def test_waiting_requests_are_batched_together(embedder, monkeypatch):
    with run_blocking_server(embedder, monkeypatch, "query") as server:
        futures = [server.post_in_background(QUERY_REQUEST) for _ in range(32)]
        server.wait_for_texts(32)
        server.release.set()

        assert {future.result().status_code for future in futures} == {200}
        assert len(server.batch_sizes) <= embedder.backend.max_concurrent_batches + 1


def test_truncate_flag_sets_the_default_of_requests(bundle):
    command = [sys.executable, "-m", "vecpact", "serve", bundle, "--port", "0", "--truncate", "END"]
    long_request = {"input": tiny_models.make_text(2000), "input_type": "passage"}

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = servers.read_server_url(process)
            assert httpx2.post(f"{url}/embeddings", json=long_request, timeout=60).json()["truncated"] == 1
        finally:
            process.kill()


def test_address_other_than_loopback_requires_an_api_key(cli, bundle, monkeypatch):
    monkeypatch.delenv("VECPACT_SERVER_KEY", raising=False)

    assert "VECPACT_SERVER_KEY" in cli("serve", bundle, "--host", "0.0.0.0", status=1).stderr


def test_api_key_is_required_for_all_routes_but_health(embedder, monkeypatch):
    with servers.run_vecpact_server({"tiny": embedder}, key="secret") as server:
        assert [server.get(path).status_code for path in ("health/live", "models", "metrics")] == [200, 401, 401]

        monkeypatch.setenv("VECPACT_API_KEY", "wrong-key")
        with pytest.raises(vecpact.VecpactError, match="Set VECPACT_API_KEY") as error_info:
            vecpact.load(server.url)
        assert "wrong-key" not in str(error_info.value)

        monkeypatch.setenv("VECPACT_API_KEY", "secret")
        assert vecpact.load(server.url).contract == embedder.contract


def test_server_without_an_api_key_rejects_requests_from_web_pages(embedder):
    with servers.run_vecpact_server({"tiny": embedder}) as server:
        assert server.get("models", headers={"host": "example.com"}).status_code == 403

        form_body = b'{"input": "hi", "input_type": "query"}'
        assert server.post("embeddings", content=form_body, headers={"content-type": "text/plain"}).status_code == 400


def test_model_that_fails_its_probes_is_not_served(cli, bundle, other_bundle, tmp_path):
    damaged_bundle = Bundle.open(shutil.copytree(bundle, tmp_path / "damaged"))
    shutil.copy(other_bundle / WEIGHTS_FILE, damaged_bundle.path)
    damaged_bundle.write_probes_and_manifest()  # so that the hashes match the wrong weights

    assert "fails parity" in cli("serve", damaged_bundle.path, "--port", 0, status=3).stderr


def test_sigterm_finishes_accepted_requests(bundle, tmp_path):
    command = [sys.executable, "-m", "vecpact", "serve", bundle, "--port", "0", "--index", tmp_path / "kb"]
    documents = [{"id": str(seed), "text": tiny_models.make_text(200, seed)} for seed in range(2000)]
    no_batches_metric = 'batch_texts_count{model="bundle"} 0.0'

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        try:
            url = servers.read_server_url(process)
            future = pool.submit(httpx2.post, f"{url}/documents", json={"documents": documents}, timeout=60)
            while not future.done() and no_batches_metric in httpx2.get(f"{url}/metrics").text:
                time.sleep(0.01)
        finally:
            process.send_signal(signal.SIGTERM)
        assert future.result().json()["stored"] == 2000
        assert process.wait() == 0

    assert vecpact.info(tmp_path / "kb")["documents"] == 2000
