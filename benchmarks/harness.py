"""What the benchmarks share: inputs, bundles, the peers' environments, servers, timing and reporting."""

import argparse
import json
import os
import random
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx2

from vecpact.cli.output import format_table
from vecpact.data.beir import read_labels
from vecpact.evaluation.metrics import list_relevant_documents
from vecpact.serving.bundle import Bundle, is_bundle_directory
from vecpact.serving.preprocessing import join_title_and_text
from vecpact.serving.runtimes.registry import list_variants

ROOT = Path(__file__).parents[1]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VECPACT_COMMAND = [sys.executable, "-m", "vecpact"]

_PEER_COMMAND_PACKAGES = ["qdrant-client~=1.21.0", "pytrec-eval-terrier"]
PACKAGES_BY_ENVIRONMENT = {
    "sentence-transformers": ["sentence-transformers==6.3.0", "torch==2.16.0", "torchvision==0.29.2"],
    # The OpenVINO backend needs an older transformers, so it has an environment of its own.
    "openvino-backend": ["sentence-transformers[openvino]==6.3.0", "torch==2.16.0", *_PEER_COMMAND_PACKAGES],
    "infinity": ["infinity-emb[server,torch,logging]==0.0.78", "click==8.1.8", "torch==2.16.0"],
    "fastembed": ["fastembed==0.10.1", *_PEER_COMMAND_PACKAGES],
}
ENVIRONMENT_BY_PEER = {
    "sentence-transformers": "sentence-transformers",
    "sentence-transformers, bf16": "sentence-transformers",
    "sentence-transformers, OpenVINO": "openvino-backend",
    "FastEmbed": "fastembed",
}


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="directory with scifact/ and nl2bash/ in BEIR format")
    parser.add_argument("--bundles", type=Path, default=ROOT / ".peers/bundles", help="directory for exported models")
    parser.add_argument("--rounds", type=int, default=3, help="number of times that each measurement is repeated")
    return parser


def log_progress(message):
    print(message, file=sys.stderr)


def print_table(rows):
    print(*format_table(rows), sep="\n")


def compute_relative_spread(values):
    """Return half of the range of `values`, as a fraction of their median."""
    return (max(values) - min(values)) / 2 / median(values)


def format_median(values):
    if not values:
        return "-"
    return f"{median(values):.4g} ±{compute_relative_spread(values):.0%}"


def time_call(function, *arguments):
    """Return the seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_process(*command, exit_statuses=(0,)):
    """Return the seconds from the start of a process to its end, and its stdout."""
    start = time.perf_counter()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert process.returncode in exit_statuses, process.stderr
    return seconds, process.stdout


def time_vecpact(*arguments, exit_statuses=(0,)):
    """Return the seconds that a vecpact command takes, and its output with --json."""
    return time_process(*VECPACT_COMMAND, *arguments, "--json", exit_statuses=exit_statuses)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        return unused_socket.getsockname()[1]


@contextmanager
def run_server(command, path_prefix):
    """Start a server on a free loopback port. Yields its base URL and its process id once it responds."""
    port = find_free_port()
    base_url = f"http://127.0.0.1:{port}{path_prefix}"
    environment = {**os.environ, "DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until_responding(f"{base_url}/models", process)
            yield base_url, process.pid
        finally:
            process.terminate()


def wait_until_responding(url, process):
    while process.poll() is None:
        with suppress(httpx2.TransportError):
            httpx2.get(url)
            return
        time.sleep(0.5)
    raise SystemExit(f"this server did not start: {' '.join(map(str, process.args))}")


def read_peak_megabytes(pid):
    """Return the peak resident memory of a process. It reads /proc, so it works only on Linux."""
    peak_kibibytes = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return peak_kibibytes * 1024 // 10**6


def install_peer(environment):
    """Return the Python interpreter of a peer's virtual environment, which is created on first use."""
    directory = ROOT / ".peers" / environment
    packages = PACKAGES_BY_ENVIRONMENT[environment]
    marker = directory / "installed"
    if not marker.exists() or marker.read_text() != str(packages):
        log_progress(f"Installing {environment} in {directory}")
        python = ROOT / ".venv/triton/bin/python" if environment == "infinity" else sys.executable  # it needs numpy 1
        subprocess.run([python, "-m", "venv", "--clear", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "-q", *packages], check=True)
        marker.write_text(str(packages))
    return directory / "bin/python"


def export_bundle(model, bundles_directory):
    """Return the path of a bundle with the default dtypes and w8a8, which is exported on first use."""
    path = bundles_directory / model.partition("/")[2]
    if not is_bundle_directory(path):
        subprocess.run([*VECPACT_COMMAND, "export", model, "-o", path, "--dtype", "w8a8", "--no-media"], check=True)
    return path.resolve()


def get_default_dtype(bundle_path):
    """Return the dtype that "auto" would select if the bundle had been exported without --dtype."""
    return next(list_variants(Bundle.open(bundle_path))).dtype


def make_index_location(parent):
    """Return the location of a new index in a directory or on a server."""
    return f"{parent}/vecpact-bench-{secrets.token_hex(4)}"


def sample_texts(path, count):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    sample = random.Random(7).sample(records, count)
    return [join_title_and_text(record.get("title", ""), record["text"]) for record in sample]


def copy_dataset_subset(dataset_directory, document_count, output_directory):
    """Copy a BEIR data set with only `document_count` documents, starting with the relevant ones."""
    shutil.copytree(dataset_directory, output_directory, copy_function=shutil.copyfile)
    relevant_ids = set(list_relevant_documents(read_labels(dataset_directory, "test").qrels))
    lines = (dataset_directory / "corpus.jsonl").read_text().splitlines()
    lines.sort(key=lambda line: json.loads(line)["_id"] not in relevant_ids)
    (output_directory / "corpus.jsonl").write_text("\n".join(lines[:document_count]))
    return output_directory
