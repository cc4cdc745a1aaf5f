"""Times an ingest of SciFact in one process, and on two Ray nodes that share the same cores."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import MINILM, ROOT, create_parser, export_bundle, format_median, get_default_dtype, time_vecpact

import vecpact

sys.path.append(str(ROOT / "tests"))
from helpers import ray_cluster, stores


def compare_indexes(expected_location, actual_location):
    with vecpact.Index.open(expected_location) as expected_index, vecpact.Index.open(actual_location) as actual_index:
        pairs = list(zip(stores.read_chunks(expected_index), stores.read_chunks(actual_index), strict=True))
    for expected, actual in pairs:
        assert (expected.id, expected.payload["hash"]) == (actual.id, actual.payload["hash"])
    max_difference = max(np.abs(expected.vector - actual.vector).max() for expected, actual in pairs)
    print(f"{len(pairs)} points; the vectors differ by {max_difference:.1g}")


def main():
    options = create_parser(__doc__).parse_args()
    bundle = export_bundle(MINILM, options.bundles)
    corpus = options.data / "scifact/corpus.jsonl"
    arguments = [corpus, "--model", bundle, "--dtype", get_default_dtype(bundle), "--no-chunk"]
    os.environ.update(ray_cluster.LOOPBACK)

    local_seconds = []
    cluster_seconds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as directory:
            local_index = Path(directory, "local")
            cluster_index = Path(directory, "cluster")
            local_seconds.append(time_vecpact("ingest", local_index, *arguments)[0])
            with ray_cluster.start_two_nodes() as (address, _):
                cluster_seconds.append(time_vecpact("ingest", cluster_index, *arguments, "--ray", address)[0])
            compare_indexes(local_index, cluster_index)
    print(f"one process: {format_median(local_seconds)} s; on Ray: {format_median(cluster_seconds)} s")


if __name__ == "__main__":
    main()
