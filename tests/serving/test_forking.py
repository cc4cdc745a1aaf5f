"""After a fork, each call gives the correct result or an error, and never deadlocks."""

import json
import subprocess
import sys

import pytest

from helpers import servers, stores

PROGRAM = """
import json, os, signal, sys, numpy, vecpact

model, runtime, location = sys.argv[1:]
embedder = vecpact.load(model, runtime)
texts = [f"red fox {number} " * 10 for number in range(300)]
expected = embedder.embed(texts).vectors
index = vecpact.Index.create(location, embedder)
index.add([vecpact.Document("a", "red fox")])
calls = {
    "embed": lambda: bool(numpy.allclose(embedder.embed(texts).vectors, expected, atol=1e-2)),
    "search": lambda: index.search("red fox")[0].id == "a",
    "add": lambda: index.add([vecpact.Document("b", "blue sea")]).stored == 1,
}

if os.fork() == 0:
    signal.alarm(60)
    results = {}
    for name, call in calls.items():
        try:
            results[name] = call()
        except vecpact.VecpactError as error:
            results[name] = "error" if "forked child" in str(error) else str(error)
    print(json.dumps(results))
    index.close()
    sys.exit()

_, child_status = os.wait()
assert child_status == 0, child_status
assert calls["embed"]()
assert calls["search"]()
index.close()
"""


def run_in_forked_child(model, runtime, location):
    command = [sys.executable, "-c", PROGRAM, str(model), runtime, str(location)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("runtime", "expected"), [("onnxruntime", True), ("openvino", "error"), ("torch", "error")])
def test_local_model_and_directory_index_work_or_raise_after_fork(bundle, tmp_path, runtime, expected):
    results = run_in_forked_child(bundle, runtime, tmp_path / "kb")
    assert results == {"embed": expected, "search": "error", "add": "error"}


@stores.parametrize_stores("server")
def test_endpoint_and_qdrant_server_work_after_fork(make_location, embedder):
    with servers.run_vecpact_server({"tiny": embedder}) as server:
        results = run_in_forked_child(server.url, "auto", make_location("kb"))
    assert results == {"embed": True, "search": True, "add": True}
