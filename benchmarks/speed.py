"""Times vecpact's embedding and that of its peers, interleaved in one run. docs/performance.md gives the method."""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

import numpy as np
import onnx_ir
from harness import (
    ENVIRONMENT_BY_PEER,
    MINILM,
    create_parser,
    export_bundle,
    format_median,
    get_default_dtype,
    install_peer,
    log_progress,
    print_table,
    sample_texts,
)

import vecpact
from vecpact.contract.probes import ROLES
from vecpact.contract.vectors import compute_row_cosines
from vecpact.exporter.onnx_nodes import group_linear_layers
from vecpact.serving.manifest import GraphKind
from vecpact.serving.runtimes.registry import RUNTIMES

VECPACT_CONTENDERS = ("vecpact", "vecpact, w8a8")
REFERENCE_CONTENDER = "sentence-transformers"
# For each model: the Hub repository of the ONNX file that FastEmbed runs, and the number of long texts.
MODELS = {
    MINILM: ("Xenova/all-MiniLM-L6-v2", 128),
    "nomic-ai/modernbert-embed-base": ("nomic-ai/modernbert-embed-base", 16),
    "google/embeddinggemma-2": (None, 16),
}
PEER_BATCH_SIZES = {"long": (1, 4, 16), "short": (4, 16, 64)}
# The texts differ, because vecpact embeds equal texts only once.
WARM_UP_CALLS = [["warm up"], [f"warm up {number} " * 150 for number in range(4)]]
QUERIES_PER_TURN = 20  # on a shared machine, latency drifts within seconds


class Contender:
    """A process that runs contenders.py, and the measurements of it."""

    def __init__(self, name, model):
        python = install_peer(ENVIRONMENT_BY_PEER[name]) if name in ENVIRONMENT_BY_PEER else sys.executable
        command = [python, Path(__file__).with_name("contenders.py"), name, json.dumps(model)]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self.batch_sizes = {}  # by text length; vecpact has no such setting
        self.results = defaultdict(list)  # by "long", "short" and "query": one value for each round
        self.vectors = []

    def run_job(self, calls, batch_size=None, role="document"):
        time.sleep(0.3)  # until the threads of the previous contender stop spinning
        job = {"calls": calls, "batch_size": batch_size, "role": role}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            self._log.seek(0)
            raise RuntimeError(self._log.read().strip().splitlines()[-1][:200])
        return json.loads(reply)

    def find_best_batch_size(self, texts, batch_sizes):
        return min(batch_sizes, key=lambda batch_size: self.run_job([texts], batch_size)["seconds"][0])

    def close(self):
        self._process.communicate()


def estimate_peak_throughput(embedder, texts):
    """Return the texts per second if the linear layers ran as fast as a large float32 product and all else was free."""
    graph = onnx_ir.load(embedder.bundle.get_graph_path("float32", GraphKind.FAST))
    weight_count = 0
    for nodes in group_linear_layers(graph).values():
        weight_count += sum(math.prod(node.inputs[1].shape) for node in nodes)
    mean_token_count = mean(len(text.token_ids) for text in embedder.preprocessor.tokenize(texts, "document"))

    matrix = np.ones((2048, 2048), np.float32)
    products_per_second = 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))
    return products_per_second / weight_count / mean_token_count


def start_contenders(embedder, model_name, allow_emulated_bfloat16):
    onnx_repository, _ = MODELS[model_name]
    model = {
        "name": model_name,
        "onnx": onnx_repository,
        "bundle": str(embedder.bundle.path),
        "dtype": embedder.contract.dtype,
        "dimension": embedder.contract.dimension,
        "max_tokens": embedder.preprocessor.max_tokens,
        "prompts": {role: embedder.preprocessor.get_prompt(role) for role in ROLES},
    }
    has_bfloat16 = "bfloat16" in RUNTIMES["openvino"].load_class().list_dtypes(embedder.bundle)

    contenders = {}
    for name in (*VECPACT_CONTENDERS, *ENVIRONMENT_BY_PEER):
        if name == "FastEmbed" and not onnx_repository:
            print("FastEmbed is skipped: no ONNX file of this model is known")
            continue
        if "bf16" in name and not (has_bfloat16 or allow_emulated_bfloat16):
            print(f"{name} is skipped: this CPU only emulates bfloat16 (--emulated-bf16 runs it)")
            continue
        log_progress(f"Loading {name}")
        try:
            contender = Contender(name, model)
            contender.run_job(WARM_UP_CALLS)
            contenders[name] = contender
        except RuntimeError as error:
            print(f"{name} does not run this model on this host: {error}")
    return contenders


def measure_round(contenders, texts_by_length, queries):
    for contender in contenders:
        for length, texts in texts_by_length.items():
            reply = contender.run_job([texts], contender.batch_sizes.get(length))
            contender.results[length].append(len(texts) / reply["seconds"][0])
            contender.vectors += reply["vectors"]

    query_seconds = defaultdict(list)
    for start in range(0, len(queries), QUERIES_PER_TURN):
        calls = [[query] for query in queries[start : start + QUERIES_PER_TURN]]
        for contender in contenders:
            reply = contender.run_job(calls, role="query")
            query_seconds[contender] += reply["seconds"]
            contender.vectors += reply["vectors"]
    for contender, seconds in query_seconds.items():
        contender.results["query"].append(1000 * median(seconds))


def measure_model(model_name, options):
    _, long_count = MODELS[model_name]
    bundle = export_bundle(model_name, options.bundles)
    embedder = vecpact.load(bundle, dtype=get_default_dtype(bundle))
    contenders = start_contenders(embedder, model_name, options.emulated_bf16)
    texts_by_length = {
        "long": sample_texts(options.data / "scifact/corpus.jsonl", long_count),
        "short": sample_texts(options.data / "nl2bash/corpus.jsonl", 6 * long_count),
    }
    queries = sample_texts(options.data / "scifact/queries.jsonl", min(long_count, 100))

    for name in ENVIRONMENT_BY_PEER.keys() & contenders.keys():
        log_progress(f"Finding the best batch sizes of {name}")
        peer = contenders[name]
        for length, texts in texts_by_length.items():
            peer.batch_sizes[length] = peer.find_best_batch_size(texts[: len(texts) // 2], PEER_BATCH_SIZES[length])

    for round_index in range(options.rounds):
        log_progress(f"Round {round_index + 1} of {options.rounds}")
        shuffled_names = random.Random(round_index).sample(sorted(contenders), len(contenders))
        measure_round([contenders[name] for name in shuffled_names], texts_by_length, queries)
    for contender in contenders.values():
        contender.close()
    print_results(model_name, embedder, contenders, texts_by_length)


def print_results(model_name, embedder, contenders, texts_by_length):
    reference_vectors = np.array(contenders[REFERENCE_CONTENDER].vectors)
    rows = [["", "long, texts/s", "short, texts/s", "query, ms", "lowest cosine", "batch sizes"]]
    for name in sorted(contenders, reverse=True):
        contender = contenders[name]
        figures = [format_median(contender.results[column]) for column in ("long", "short", "query")]
        min_cosine = compute_row_cosines(reference_vectors, np.array(contender.vectors)).min()
        rows.append([name, *figures, f"{min_cosine:.5f}", "/".join(map(str, contender.batch_sizes.values()))])
    peaks = [f"{estimate_peak_throughput(embedder, texts):.4g}" for texts in texts_by_length.values()]
    rows.append(["at numpy's float32 rate", *peaks, "", "", ""])

    print(f"\n{model_name} on {embedder.contract.runtime_revision} in {embedder.contract.dtype}")
    print_table(rows)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="model to measure; default: all")
    parser.add_argument("--emulated-bf16", action="store_true", help="run the bfloat16 peer on a CPU that emulates it")
    options = parser.parse_args()
    for model_name in options.model or MODELS:
        measure_model(model_name, options)


if __name__ == "__main__":
    main()
