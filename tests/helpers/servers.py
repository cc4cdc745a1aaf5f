"""Servers on a loopback address: vecpact's own, a real Triton, and a mock of a third-party endpoint."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import override

import httpx2
import uvicorn

from vecpact.server.app import DEFAULT_MAX_QUEUE, open_application
from vecpact.utils.settings import get_cache_directory

# None if Triton is not installed.
TRITON = next(Path(sys.prefix).glob("triton/lib/*/site-packages/pytriton/tritonserver"), None)
TRITON_PYTHON = Path(sys.prefix, "triton/bin/python")

_ANY_FREE_PORT = ("127.0.0.1", 0)
_CLIENT_TIMEOUT_SECONDS = 60


@contextmanager
def run_vecpact_server(embedders, *, index=None, key=None, max_queue=DEFAULT_MAX_QUEUE):
    """Serve `embedders` in a thread. Yields an HTTP client whose base URL, also in `.url`, ends in /v1/."""
    with (
        open_application(embedders, index_location=index, api_key=key, max_queue=max_queue) as app,
        socket.create_server(_ANY_FREE_PORT) as server_socket,
    ):
        base_url = f"http://127.0.0.1:{server_socket.getsockname()[1]}/v1"
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        thread = threading.Thread(target=server.run, args=([server_socket],))
        thread.start()
        try:
            with httpx2.Client(base_url=base_url, timeout=_CLIENT_TIMEOUT_SECONDS) as client:
                client.url = str(client.base_url)
                yield client
        finally:
            server.should_exit = True
            thread.join()


def read_server_url(process):
    """Read the stderr of a `vecpact serve` process until it logs its URL, and return that URL."""
    for line in process.stderr:
        if line.startswith("Serving"):
            return line.split()[-1]
    raise AssertionError("the server exited before it opened its port")


def count_waiting_texts(client):
    """Return the length of the queue of a vecpact server that has one model."""
    return float(re.search(r"^vecpact_waiting_texts{.*} (.*)", client.get("metrics").text, re.MULTILINE)[1])


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.01)


@contextmanager
def run_triton_server(repository, *options):
    """Run Triton with LANG=C and numpy 1. Yields an HTTP client with vecpact's "http" and "grpc" URLs in `.urls`."""
    _install_python_backend_stub()
    http_port, grpc_port = _find_two_free_ports()
    command = [
        TRITON / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={TRITON}/backends",
        f"--http-port={http_port}",
        f"--grpc-port={grpc_port}",
        "--http-address=127.0.0.1",
        "--grpc-address=127.0.0.1",
        "--allow-metrics=false",
        "--exit-timeout-secs=5",
        *options,
    ]
    environment = {
        "PATH": f"{sys.prefix}/triton/bin:{os.environ['PATH']}",
        "VECPACT_CACHE": str(get_cache_directory()),
        "LD_LIBRARY_PATH": _query_triton_python("get_config_var('LIBDIR')"),
        "LANG": "C",
    }
    with (
        tempfile.NamedTemporaryFile() as log_file,
        subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{http_port}/v2", timeout=_CLIENT_TIMEOUT_SECONDS) as client,
    ):
        try:
            _wait_for_triton(process, client, Path(log_file.name))
            client.urls = {
                "http": f"triton+http://127.0.0.1:{http_port}",
                "grpc": f"triton+grpc://127.0.0.1:{grpc_port}",
            }
            yield client
        finally:
            process.terminate()


def _query_triton_python(sysconfig_call):
    script = f"import sysconfig; print(sysconfig.{sysconfig_call}, end='')"
    return subprocess.check_output([TRITON_PYTHON, "-c", script], text=True)


def _install_python_backend_stub():
    """Give Triton's Python backend the stub for the version of Python that it runs on."""
    python_version = _query_triton_python("get_python_version()")
    stub_path = TRITON / "python_backend_stubs" / python_version / "triton_python_backend_stub"
    if not (TRITON / "backends/python" / stub_path.name).exists():
        shutil.copy(stub_path, TRITON / "backends/python")


def _find_two_free_ports():
    with socket.create_server(_ANY_FREE_PORT) as first_socket, socket.create_server(_ANY_FREE_PORT) as second_socket:
        return first_socket.getsockname()[1], second_socket.getsockname()[1]


def _wait_for_triton(process, client, log_path):
    while True:
        assert process.poll() is None, log_path.read_text(errors="replace")[-4000:]
        try:
            client.get("health/live")
        except httpx2.TransportError:
            time.sleep(0.1)
        else:
            return


@dataclass
class Failure:
    """An error response of a mock server."""

    status: int
    message: str = "no"
    headers: dict = field(default_factory=dict)


@contextmanager
def run_mock_server(answer, pages=None):
    """Run a mock of an OpenAI-compatible endpoint, and yield its URL.

    Args:
        answer: Is called with the JSON body of each POST. It returns the vectors, a complete response body as a dict,
            an HTTP error status, or a Failure.
        pages: The JSON body or the Failure for each path that accepts GET.
    """
    pages = {"/v1/models": {"data": [{"id": "theirs"}]}, **(pages or {})}
    with ThreadingHTTPServer(_ANY_FREE_PORT, partial(_MockHandler, answer, pages)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


class _MockHandler(BaseHTTPRequestHandler):
    def __init__(self, answer, pages, *args):
        self._answer = answer
        self._pages = pages
        super().__init__(*args)  # handles the request

    def do_GET(self):
        page = self._pages.get(self.path.partition("?")[0])
        if isinstance(page, Failure):
            self._send_failure(page)
        else:
            self._send_json(200 if page else 404, page)

    def do_POST(self):
        request_body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        result = self._answer(request_body)
        if isinstance(result, Failure):
            self._send_failure(result)
        elif isinstance(result, int):
            self._send_failure(Failure(result))
        elif isinstance(result, dict):
            self._send_json(200, result)
        else:
            self._send_vectors(result)

    @override
    def log_message(self, *args):
        pass

    def _send_vectors(self, vectors):
        data = [{"index": index, "embedding": list(map(float, vector))} for index, vector in enumerate(vectors)]
        data.reverse()  # a client must order the vectors by their index
        fingerprint = self._pages.get("/v1/contract", {}).get("fingerprint")
        self._send_json(200, {"data": data, "fingerprint": fingerprint})

    def _send_failure(self, failure):
        self._send_json(failure.status, {"error": {"message": failure.message}}, failure.headers)

    def _send_json(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
