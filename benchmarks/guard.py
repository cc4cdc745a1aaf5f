"""Measures the cost of the guard on a Qdrant server: client CPU time of a bulk upload, and latency of a search."""

import argparse
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from statistics import median

import numpy as np
from harness import MINILM, compute_relative_spread, make_index_location
from qdrant_client import models

import vecpact
from vecpact.index.points import build_point

TEXT = "Flour comes on Fridays, and the oven is lit at four. " * 4


@contextmanager
def create_temporary_index(url, embedder):
    with vecpact.Index.create(make_index_location(url), embedder) as index:
        try:
            yield index
        finally:
            index.store.client.qdrant.delete_collection(index.store.name)


def measure_upload(url, embedder, point_count, round_count):
    """qdrant-client gets the same ids and payloads, which are built before its timing starts."""
    vectors = np.random.default_rng(0).normal(size=(point_count, embedder.contract.dimension)).astype(np.float32)
    ids = [str(number) for number in range(point_count)]
    metadata = [{"n": number, "lang": "en"} for number in range(point_count)]
    points = [build_point(id, TEXT, labels, {}) for id, labels in zip(ids, metadata, strict=True)]
    point_ids = [point.id for point in points]
    point_payloads = [point.payload for point in points]

    def upload_with_vecpact(index):
        index.add_vectors(ids, vectors, contract=index.contract, texts=[TEXT] * point_count, metadata=metadata)

    def upload_with_qdrant_client(batch_size, payloads, index):
        named_vectors = {index.states.state.active.name: vectors}
        index.store.client.qdrant.upload_collection(
            index.store.name, named_vectors, payloads, point_ids, batch_size=batch_size, wait=True
        )

    contenders = {
        "Index.add_vectors": upload_with_vecpact,
        "upload_collection, batches of 64": partial(upload_with_qdrant_client, 64, point_payloads),
        "upload_collection, batches of 1024": partial(upload_with_qdrant_client, 1024, point_payloads),
        "upload_collection with no payloads": partial(upload_with_qdrant_client, 1024, None),
    }
    cpu_seconds = defaultdict(list)
    wall_seconds = defaultdict(list)
    for _ in range(round_count):
        for name, upload in contenders.items():
            with create_temporary_index(url, embedder.contract) as index:
                client = index.store.client.qdrant
                assert client.init_options["prefer_grpc"], "gRPC is not reachable; set QDRANT_GRPC_PORT"
                client.update_collection(index.store.name, hnsw_config=models.HnswConfigDiff(m=0))
                cpu_start = time.process_time()
                wall_start = time.perf_counter()
                upload(index)
                cpu_seconds[name].append(time.process_time() - cpu_start)
                wall_seconds[name].append(time.perf_counter() - wall_start)
                assert index.store.count_points() == point_count

    for name in contenders:
        print(
            f"{name}: {1e6 * median(cpu_seconds[name]) / point_count:.1f} µs CPU per point "
            f"±{compute_relative_spread(cpu_seconds[name]):.0%}, {point_count / median(wall_seconds[name]):,.0f}/s"
        )


def measure_search(url, embedder, query_count):
    with create_temporary_index(url, embedder) as index:
        client = index.store.client.qdrant
        active_name = index.states.state.active.name
        vectors = np.random.default_rng(0).normal(size=(2000, embedder.contract.dimension))
        index.add_vectors([str(number) for number in range(len(vectors))], vectors, contract=embedder.contract)

        def embed_unguarded(text):
            return active_name, embedder.embed([text], "query").vectors[0].tolist()

        guard = vecpact.Guard.attach(client, index.store.name, embedder)
        contenders = [("unguarded", embed_unguarded), ("guarded", guard.query)]
        seconds = {"unguarded": 0.0, "guarded": 0.0}
        for number in range(query_count):
            contenders.reverse()  # neither one always runs first
            for name, embed_query in contenders:
                start = time.perf_counter()
                vector_name, vector = embed_query(f"When does delivery number {number} arrive?")
                client.query_points(index.store.name, vector, using=vector_name)
                seconds[name] += time.perf_counter() - start

    for name, total in seconds.items():
        print(f"{name} search: {1000 * total / query_count:.2f} ms ({total / seconds['unguarded'] - 1:+.1%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="URL of a Qdrant server, such as http://localhost:6333")
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--points", type=int, default=50_000)
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    embedder = vecpact.load(options.model)
    measure_upload(options.url, embedder, options.points, options.rounds)
    measure_search(options.url, embedder, options.queries)


if __name__ == "__main__":
    main()
