"""Behavior that only a separate process shows: imports, locks, signals and installation."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import vecpact

from helpers import stores, tiny_models

REPOSITORY_ROOT = Path(__file__).parents[2]
VECPACT_COMMAND = [sys.executable, "-m", "vecpact"]


def run_command(*command, **options):
    """Run a command, assert that it succeeds, and return the completed process."""
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def list_imported_packages(*arguments):
    """Return the top-level packages that `vecpact ARGUMENTS` imports."""
    lines = run_command(sys.executable, "-X", "importtime", "-m", "vecpact", *arguments).stderr.splitlines()
    module_names = [line.rpartition("|")[2].strip() for line in lines]
    return {name.partition(".")[0] for name in module_names}


def read_index_content(directory):
    """Return the payloads, without their random write tokens, and the vectors of all chunks."""
    with vecpact.Index.open(directory) as index:
        points = stores.read_chunks(index)
    payloads = [{**point.payload, "write_token": None} for point in points]
    return payloads, np.array([point.vector for point in points])


def build_wheel(source_directory):
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=source_directory)  # builds it from the sdist
    (wheel_path,) = source_directory.glob("dist/*.whl")
    return wheel_path


def create_git_requirement(source_directory):
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run_command("git", *arguments.split(), cwd=source_directory)
    return f"git+{source_directory.as_uri()}"


def test_help_imports_no_heavy_library():
    packages = list_imported_packages("--help")

    assert "click" in packages
    assert not packages & {"numpy", "torch", "openvino", "onnxruntime", "tokenizers", "qdrant_edge", "pyarrow"}


def test_search_imports_neither_torch_nor_the_hub_client(index):
    index.close()

    packages = list_imported_packages("search", index.store.directory, "hi")

    assert packages & {"openvino", "onnxruntime"}
    assert not packages & {"torch", "transformers", "huggingface_hub"}


def test_second_process_is_refused_in_one_line_until_the_index_is_closed(index):
    command = [*VECPACT_COMMAND, "info", index.store.directory]

    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1
    assert len(refused.stderr.splitlines()) == 1
    assert f"in use by process {os.getpid()}" in refused.stderr

    index.close()
    assert index.contract.fingerprint in run_command(*command).stdout


def test_ctrl_c_prints_one_line_and_keeps_the_stored_documents(tmp_path, bundle):
    records = "".join(json.dumps({"id": number, "text": f"fox {number}"}) + "\n" for number in range(4000))
    command = [*VECPACT_COMMAND, "ingest", tmp_path / "kb", "-", "--model", bundle]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's child would inherit SIG_IGN

    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        print(records + "{", file=process.stdin, flush=True)
        assert any("invalid JSON" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().splitlines()[-1].startswith("interrupted.")
        assert process.wait() == 1

    rerun = json.loads(run_command(*command, "--json", input=records).stdout)
    assert rerun["unchanged"] >= 2048
    assert rerun["documents"] == 4000


def test_cached_hub_model_is_resolved_without_a_connection(tmp_path, checkpoint):
    model_cache = tmp_path / "hub/models--acme--tiny"
    commit = "0" * 40
    snapshot = shutil.copytree(checkpoint, model_cache / "snapshots" / commit)
    for relative_path, text in {"refs/main": commit, f"trees/{commit}.json": "{}"}.items():
        (model_cache / relative_path).parent.mkdir()
        (model_cache / relative_path).write_text(text)

    script = f"""
import os
import sys

def exit_on_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(9)

sys.addaudithook(exit_on_network_access)
from vecpact.serving.hub import resolve_checkpoint
assert str(resolve_checkpoint("acme/tiny")) == {str(snapshot)!r}
"""
    run_command(sys.executable, "-c", script, env={"HF_HUB_CACHE": str(model_cache.parent)})


def test_characters_outside_the_terminal_encoding_are_escaped(index):
    index.add([vecpact.Document("a", "向量")])
    index.close()

    environment = {**os.environ, "PYTHONIOENCODING": "latin-1"}
    result = run_command(*VECPACT_COMMAND, "search", index.store.directory, "hi", env=environment)

    assert r"\u5411" in result.stdout


def test_rerun_after_sigkill_gives_the_same_index_as_an_uninterrupted_run(tmp_path, bundle):
    lines = []
    for number in range(6000):
        lines.append(json.dumps({"id": str(number), "text": tiny_models.make_text(1 + number % 90, number)}) + "\n")
    records = "".join(lines)
    run_command(*VECPACT_COMMAND, "ingest", tmp_path / "clean", "-", "--model", bundle, input=records)

    command = [*VECPACT_COMMAND, "ingest", tmp_path / "killed", "-", "--model", bundle]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        # The invalid line is reported when some batches have been written and another is being embedded.
        partial_records = "".join(lines[:4500]) + "{"
        writer = threading.Thread(target=lambda: print(partial_records, file=process.stdin, flush=True))
        writer.start()
        assert any("invalid JSON" in line for line in process.stderr)
        process.kill()
        writer.join()

    rerun = json.loads(run_command(*command, "--json", input=records).stdout)
    assert rerun["unchanged"]
    assert rerun["stored"]
    payloads, vectors = read_index_content(tmp_path / "killed")
    expected_payloads, expected_vectors = read_index_content(tmp_path / "clean")
    assert payloads == expected_payloads
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-6)


@pytest.mark.parametrize("make_requirement", [build_wheel, create_git_requirement], ids=["wheel", "git"])
def test_installed_package_ingests_and_searches_outside_the_checkout(tmp_path, bundle, make_requirement):
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source_directory = shutil.copytree(REPOSITORY_ROOT, tmp_path / "source", symlinks=True, ignore=ignore)
    site_directory = tmp_path / "site"
    pip_install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run_command(*pip_install, "--target", site_directory, make_requirement(source_directory))
    assert {path.name.partition("-")[0] for path in site_directory.iterdir()} == {"vecpact", "bin"}

    (tmp_path / "pipeline.py").write_text("raise SystemExit('a module of the user shadows a module of vecpact')")
    (tmp_path / "a.txt").write_text("red fox")
    command = [sys.executable, "-S", "-m", "vecpact"]  # -S omits the import hook of the editable install
    environment = {"PYTHONPATH": ":".join([str(site_directory), *site.getsitepackages()])}
    run_command(*command, "ingest", "kb", "a.txt", "--model", bundle, cwd=tmp_path, env=environment)
    result = run_command(*command, "search", "kb", "fox", "--json", cwd=tmp_path, env=environment)
    assert json.loads(result.stdout)[0]["id"] == "a.txt"


def test_first_batches_of_a_process_run_concurrently_without_deadlock(bundle):
    """A slow import keeps the first thread in a library's lazy initialization until the second thread enters it."""
    script = f"""
import builtins
import time
import vecpact

embedder = vecpact.load({str(bundle)!r}, "openvino")
original_import = builtins.__import__

def import_slowly(name, *args, **kwargs):
    time.sleep(0.2 if name == "numpy" else 0)
    return original_import(name, *args, **kwargs)

builtins.__import__ = import_slowly
embedder.embed(["red fox " * 20] * 64)
"""
    run_command(sys.executable, "-c", script, timeout=60)
