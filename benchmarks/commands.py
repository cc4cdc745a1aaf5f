"""Times ingest, a cold search, a migration and eval as complete processes, beside two peers with qdrant-client."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import httpx2
from harness import (
    ENVIRONMENT_BY_PEER,
    MINILM,
    copy_dataset_subset,
    create_parser,
    export_bundle,
    format_median,
    get_default_dtype,
    install_peer,
    log_progress,
    make_index_location,
    print_table,
    time_process,
    time_vecpact,
)

OPENVINO_PEER = "sentence-transformers, OpenVINO"
PEERS = ("FastEmbed", OPENVINO_PEER)
QUERY = "does coffee harm sleep?"
SEARCHES_PER_ROUND = 3
CONVERSION_PROGRAM = """import sys, sentence_transformers
sentence_transformers.SentenceTransformer(sys.argv[1], backend="openvino").save(sys.argv[2])"""


class PeerCommands:
    def __init__(self, peer, model_directory):
        python = install_peer(ENVIRONMENT_BY_PEER[peer])
        self._command = [python, Path(__file__).with_name("peer_commands.py"), peer, model_directory]

    def time_job(self, job, *arguments):
        return time_process(*self._command, job, *arguments)


class VecpactCommands:
    def __init__(self, bundle, dtype):
        self._bundle = bundle
        self._dtype = dtype

    def time_job(self, job, *arguments):
        if job == "search":  # it uses the dtype of the index
            return time_vecpact("search", *arguments)
        commands = {
            "ingest": ["ingest", *arguments, "--model", self._bundle, "--no-chunk"],
            "migrate": ["migrate", "run", *arguments, "--model", self._bundle],
            "eval": ["eval", self._bundle, *arguments, "--no-chunk"],
        }
        return time_vecpact(*commands[job], "--dtype", self._dtype)


class CommandBenchmark:
    def __init__(self, options, work_directory):
        bundle = export_bundle(MINILM, options.bundles)
        default_dtype = get_default_dtype(bundle)
        converted_model = work_directory / "converted"  # converted once and untimed, like the bundle
        python = install_peer(ENVIRONMENT_BY_PEER[OPENVINO_PEER])
        time_process(python, "-c", CONVERSION_PROGRAM, MINILM, converted_model)

        self._dataset = copy_dataset_subset(options.data / "scifact", options.documents, work_directory / "data")
        self._contenders = {peer: PeerCommands(peer, converted_model) for peer in PEERS}
        self._contenders |= {dtype: VecpactCommands(bundle, dtype) for dtype in (default_dtype, "w8a8")}
        self._other_dtypes = {default_dtype: "w8a8", "w8a8": default_dtype}
        self._seconds = defaultdict(lambda: defaultdict(list))  # by row and contender
        self._ndcg = {}

    def measure_index_jobs(self, store_kind, parent, with_migration):
        locations = {name: make_index_location(parent) for name in self._contenders}
        for name, location in locations.items():
            self._measure_job(f"ingest, {store_kind}", name, "ingest", location, self._dataset / "corpus.jsonl")
        for _ in range(SEARCHES_PER_ROUND):
            for name, location in locations.items():
                self._measure_job(f"cold search, {store_kind}", name, "search", location, QUERY)
        if with_migration:
            for name in self._contenders:
                source = self._other_dtypes.get(name, name)  # vecpact migrates the index of its other dtype
                self._measure_job(f"migration, {store_kind}", name, "migrate", locations[source])
        if store_kind == "server":
            for location in locations.values():
                collection = location.rpartition("/")[2]
                httpx2.delete(f"{parent}/collections/{collection}")
                httpx2.delete(f"{parent}/collections/{collection}-new")

    def measure_evaluation(self):
        for name in self._contenders:
            output = self._measure_job("eval", name, "eval", self._dataset)
            self._ndcg[name] = json.loads(output)["metrics"]["ndcg@10"]

    def print_results(self, title):
        rows = [[title, *self._contenders]]
        for row_name, seconds in self._seconds.items():
            rows.append([row_name, *(format_median(seconds[name]) for name in self._contenders)])
        rows.append(["nDCG@10", *(f"{self._ndcg[name]:.4f}" for name in self._contenders)])
        print_table(rows)

    def _measure_job(self, row_name, contender_name, job, *arguments):
        seconds, output = self._contenders[contender_name].time_job(job, *arguments)
        self._seconds[row_name][contender_name].append(seconds)
        return output


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--documents", type=int, default=500, help="number of SciFact documents")
    parser.add_argument("--qdrant", metavar="URL", help="also measure on this Qdrant server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = CommandBenchmark(options, Path(work_directory))
        for round_index in range(options.rounds):
            log_progress(f"Round {round_index + 1} of {options.rounds}")
            benchmark.measure_index_jobs("directory", work_directory, with_migration=not options.qdrant)
            if options.qdrant:
                benchmark.measure_index_jobs("server", options.qdrant, with_migration=True)
            benchmark.measure_evaluation()
        benchmark.print_results(f"{options.documents} documents, s")


if __name__ == "__main__":
    main()
