"""Migrates SciFact through the command line: to a smaller dimension, to another model, and to random weights."""

import argparse
import json
import tempfile
from pathlib import Path

from harness import MINILM, copy_dataset_subset, time_vecpact
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from vecpact.api.load import resolve_bundle

NEW_MODEL = "intfloat/e5-small-v2"


def try_cutover(index, labels_directory=None):
    """Print the decision of the quality gate, and roll back if it passed."""
    query_options = ["--queries", labels_directory] if labels_directory else []
    _, output = time_vecpact("migrate", "cutover", index, *query_options, exit_statuses=(0, 3))
    result = json.loads(output)
    ndcg = result["gate"]["changes"]["ndcg@10"]
    decision = "switched" if result["switched"] else "refused"
    query_kind = "labeled" if labels_directory else "generated"
    print(
        f"  {decision} on {query_kind} queries: nDCG@10 {ndcg['baseline']:.4f} to {ndcg['value']:.4f} "
        f"({ndcg['low']:+.4f} to {ndcg['high']:+.4f}), top-10 agreement {result['gate']['agreement']:.2f}",
        flush=True,
    )
    if result["switched"]:
        time_vecpact("migrate", "rollback", index)


def measure_migration(index, labels_directory, *options):
    seconds, output = time_vecpact("migrate", "run", index, *options)
    print(f"migrate run {' '.join(map(str, options))}: {seconds:.1f} s, {json.loads(output)}", flush=True)
    try_cutover(index, labels_directory)
    try_cutover(index)
    time_vecpact("migrate", "finish", index, "--yes")


def export_random_model(directory):
    model = SentenceTransformer(MINILM)
    transformer = model[0].auto_model
    transformer.load_state_dict(AutoModel.from_config(transformer.config).state_dict())
    model.save(str(directory / "random"), create_model_card=False)
    time_vecpact("export", directory / "random", "-o", directory / "random-bundle")
    return directory / "random-bundle"


def measure_migrations(dataset, subset_size, work_directory):
    old_bundle = resolve_bundle(MINILM).path
    new_bundle = resolve_bundle(NEW_MODEL).path
    random_bundle = export_random_model(work_directory)

    full_index = work_directory / "full"
    seconds, _ = time_vecpact("ingest", full_index, dataset / "corpus.jsonl", "--model", old_bundle, "--no-chunk")
    print(f"embedding the corpus: {seconds:.1f} s", flush=True)
    measure_migration(full_index, dataset, "--dim", 256)

    subset_index = work_directory / "subset"
    subset_corpus = copy_dataset_subset(dataset, subset_size, work_directory / "data") / "corpus.jsonl"
    time_vecpact("ingest", subset_index, subset_corpus, "--model", old_bundle, "--no-chunk")
    seconds, _ = time_vecpact("embed", new_bundle, subset_corpus, "-o", work_directory / "subset.npy")
    print(f"embed, {subset_size} documents: {seconds:.1f} s")
    measure_migration(subset_index, dataset, "--model", new_bundle)
    measure_migration(subset_index, dataset, "--model", random_bundle)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with scifact/ in BEIR format")
    parser.add_argument("--part", type=int, default=1000, help="number of documents that another model embeds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measure_migrations(options.data / "scifact", options.part, Path(directory))


if __name__ == "__main__":
    main()
