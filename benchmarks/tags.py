"""Measures the share of provenance tags in embedding time, and an audit of SciFact with and without --reembed."""

import json
import tempfile
from collections import defaultdict
from statistics import median
from unittest import mock

from harness import (
    MINILM,
    create_parser,
    format_median,
    log_progress,
    make_index_location,
    print_table,
    sample_texts,
    time_call,
    time_vecpact,
)

import vecpact
from vecpact.contract.provenance import compute_text_ids, normalize_and_tag
from vecpact.contract.vectors import validate_and_normalize
from vecpact.serving import embedder as embedder_module


def normalize_without_tags(vectors, contract, role, text_ids):
    return validate_and_normalize(vectors, contract.dimension)


def time_last_steps(embedder, texts, role, *, has_tags):
    """Return the seconds of an `embed` call, and of its steps after the model.

    Those steps are timed inside the call, because a loop that repeats only them would find their data in the CPU cache.
    """
    step_seconds = []

    def add_timer(function):
        def call_function(*arguments):
            seconds, result = time_call(function, *arguments)
            step_seconds.append(seconds)
            return result

        return call_function

    with mock.patch.multiple(
        embedder_module,
        compute_text_ids=add_timer(compute_text_ids) if has_tags else lambda texts, titles: None,
        normalize_and_tag=add_timer(normalize_and_tag if has_tags else normalize_without_tags),
    ):
        total_seconds, _ = time_call(embedder.embed, texts, role)
    assert step_seconds, "Embedder.embed did not call the timed functions"
    return total_seconds, sum(step_seconds)


def measure_tagging(model, data_directory, round_count):
    embedder = vecpact.load(model)
    queries = sample_texts(data_directory / "scifact/queries.jsonl", 100)
    workloads = [
        ("32 long texts", "document", [sample_texts(data_directory / "scifact/corpus.jsonl", 32)]),
        ("192 short texts", "document", [sample_texts(data_directory / "nl2bash/corpus.jsonl", 192)]),
        ("one query", "query", [[query] for query in queries]),
    ]

    rows = [["input", "embed, ms", "normalize and tag, µs", "share", "normalize only, µs", "added by tags"]]
    for name, role, batches in workloads:
        time_last_steps(embedder, batches[0], role, has_tags=True)  # warm-up
        total_seconds = []
        step_seconds = defaultdict(list)
        for texts in batches * round_count:
            for has_tags in (True, False):
                seconds, last_step_seconds = time_last_steps(embedder, texts, role, has_tags=has_tags)
                total_seconds.append(seconds)
                step_seconds[has_tags].append(last_step_seconds)

        total = median(total_seconds)
        tagged = median(step_seconds[True])
        untagged = median(step_seconds[False])
        tagged_cells = [f"{1e6 * tagged:.0f}", f"{tagged / total:.3%}"]
        untagged_cells = [f"{1e6 * untagged:.0f}", f"{(tagged - untagged) / total:+.3%}"]
        rows.append([name, f"{1e3 * total:.4g}", *tagged_cells, *untagged_cells])
    print_table(rows)


def measure_audit(model, corpus_path, location, round_count):
    """Time whole commands. The ingest embeds nothing if the index already holds the corpus."""
    log_progress(f"Ingesting {corpus_path} into {location}")
    time_vecpact("ingest", location, corpus_path, "--model", model, "--no-chunk")

    rows = [["command", "points", "verified by tag", "embedded", "seconds"]]
    median_seconds = []
    for flags, run_count in [([], round_count), (["--reembed"], 1)]:
        runs = [time_vecpact("audit", location, *flags) for _ in range(run_count)]
        seconds = [run_seconds for run_seconds, _ in runs]
        result = json.loads(runs[0][1])
        counts = [result["points"], result["tagged"], result["embedded"]]
        rows.append([" ".join(["audit", *flags]), *counts, format_median(seconds)])
        median_seconds.append(median(seconds))
    print_table(rows)
    print(f"audit is {median_seconds[1] / median_seconds[0]:.1f} times as fast as audit --reembed")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument(
        "--index",
        help="directory or collection URL for SciFact, which is kept for later runs; default: a temporary one",
    )
    options = parser.parse_args()

    measure_tagging(options.model, options.data, options.rounds)
    with tempfile.TemporaryDirectory() as directory:
        location = options.index or make_index_location(directory)
        measure_audit(options.model, options.data / "scifact/corpus.jsonl", location, options.rounds)


if __name__ == "__main__":
    main()
