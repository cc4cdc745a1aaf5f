"""Times ingest, audit and a migration by truncation on a Qdrant server as the index grows, each in its own process.

A table lookup replaces the model behind its real tokenizer, and the server builds no HNSW index, because the cost of
either one would hide that of the client.
"""

import argparse
import resource
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
from harness import MINILM, make_index_location
from qdrant_client import models

import vecpact
from vecpact.api.load import resolve_bundle
from vecpact.contract.spec import EmbeddingSpec
from vecpact.serving.backends.base import EmbeddingBackend
from vecpact.serving.batching import BatchLimits

TABLE_SIZE = 1024


class LookupBackend(EmbeddingBackend):
    max_concurrent_batches = 0
    batch_limits = BatchLimits(max_batch_tokens=2**20)

    def __init__(self, dimension):
        self._tables = np.random.default_rng(0).normal(size=(2, TABLE_SIZE, dimension)).astype(np.float32)

    def embed_batch(self, texts, role, *, low_latency=False):
        keys = np.array([zlib.crc32(text.text.encode()) for text in texts])
        return self._tables[0, keys % TABLE_SIZE] + self._tables[1, keys // TABLE_SIZE % TABLE_SIZE]


def create_lookup_embedder(model):
    bundle = resolve_bundle(model)
    contract = replace(bundle.build_spec("table-1", "float32").contract, model_revision="lookup")
    backend = LookupBackend(bundle.dimension)
    return vecpact.Embedder("lookup", EmbeddingSpec(contract), bundle.load_preprocessor(), backend)


def generate_documents(count):
    for number in range(count):
        yield vecpact.Document(str(number), f"Delivery {number} brings flour on Friday, and the oven is lit at four.")


def run_stage(stage, location, model, point_count):
    """Return the wall seconds, the CPU seconds and the peak memory in MB of one stage."""
    with vecpact.Index.create(location, create_lookup_embedder(model)) as index:
        client = index.store.client.qdrant
        client.update_collection(index.store.name, hnsw_config=models.HnswConfigDiff(m=0))
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        if stage == "ingest":
            assert index.add(generate_documents(point_count)).stored == point_count
        elif stage == "audit":
            result = vecpact.audit(index, reembed=True)
            assert (result.embedded, result.left) == (point_count, 0)
        elif stage == "migration":
            result = vecpact.Migration(index).run(dim=256)
            assert (result.derived, result.embedded, result.left) == (point_count, 0, 0)
        else:
            client.delete_collection(index.store.name)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - wall_start, time.process_time() - cpu_start, peak_megabytes


def run_stage_in_new_process(*arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(run_stage, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="URL of a Qdrant server, such as http://localhost:6333")
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--points", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    for point_count in options.points:
        location = make_index_location(options.url)
        try:
            for stage in ("ingest", "audit", "migration"):
                seconds, cpu_seconds, megabytes = run_stage_in_new_process(stage, location, options.model, point_count)
                figures = f"{seconds:.1f} s, {cpu_seconds:.1f} s client CPU, {megabytes:.0f} MB"
                print(f"{point_count:,} {stage}: {figures}", flush=True)
        finally:
            run_stage_in_new_process("delete", location, options.model, point_count)


if __name__ == "__main__":
    main()
