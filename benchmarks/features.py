"""Times each feature through the command line, Python and HTTP, at one input size and at ten times that size."""

import json
import random
import re
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path

import httpx2
from harness import MINILM, VECPACT_COMMAND, create_parser, log_progress, print_table, run_server, time_vecpact

import vecpact
import vecpact.pipeline.trainable_encoder  # imports torch before any timing starts
from vecpact.serving.bundle import is_bundle_directory

SEARCH_COUNT = 100
HTTP_BATCH_SIZE = 256


@dataclass(frozen=True)
class Workload:
    model: Path
    data_directory: Path
    corpus: list[dict]
    queries: list[str]
    output_directory: Path
    index_prefix: str  # of the locations of its indexes

    @property
    def deleted_ids(self):
        return [record["_id"] for record in self.corpus[::10]]


def export_small_bundle(directory):
    """Export one small random layer with MiniLM's tokenizer and dimension, so that the model takes almost no time."""
    path = directory / "small"
    if not is_bundle_directory(path):
        import transformers
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        checkpoint = str(directory / "small-checkpoint")
        config = transformers.BertConfig(
            hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
        )
        transformers.BertModel(config).save_pretrained(checkpoint)
        transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(checkpoint)
        transformer = modules.Transformer(checkpoint, max_seq_length=256)
        model = SentenceTransformer(modules=[transformer, modules.Pooling(16), modules.Dense(16, 384, bias=False)])
        model.save(checkpoint, create_model_card=False)
        vecpact.export(checkpoint, path)
    return path.resolve()


def read_paragraphs(data_directory):
    """Return the paragraphs of FastAPI's documentation and of XQuAD in Chinese and Thai, shuffled."""
    paragraphs = []
    for page in sorted(data_directory.glob("fastapi-docs/docs/**/*.md")):
        paragraphs += [text for text in re.split(r"\n\s*\n", page.read_text()) if len(text.split()) >= 12]
    for path in sorted(data_directory.glob("xquad-*/corpus.jsonl")):
        paragraphs += [json.loads(line)["text"] for line in path.read_text().splitlines()]
    random.Random(0).shuffle(paragraphs)
    return paragraphs


def write_dataset(paragraphs, document_count, directory):
    """Write a BEIR data set, and its documents as Markdown files. Returns the corpus and the texts to search for."""
    corpus = []
    for number, text in enumerate(islice(cycle(paragraphs), document_count)):
        corpus.append({"_id": f"d{number}", "text": f"{number} {text}", "part": number % 10})
    queries = [{"_id": f"q{number}", "text": corpus[number]["text"][:60]} for number in range(document_count // 5)]

    (directory / "qrels").mkdir(parents=True)
    (directory / "corpus.jsonl").write_text("\n".join(map(json.dumps, corpus)))
    (directory / "queries.jsonl").write_text("\n".join(map(json.dumps, queries)))
    for split, first_number in (("train", 0), ("test", 1)):
        labels = [f"q{number}\td{number}\t1" for number in range(first_number, len(queries), 2)]
        (directory / f"qrels/{split}.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *labels]))

    (directory / "pages").mkdir()
    for page_number, records in enumerate(batched(corpus, 50, strict=False)):
        (directory / f"pages/{page_number}.md").write_text("\n\n".join(record["text"] for record in records))
    return corpus, [query["text"] for query in islice(cycle(queries), SEARCH_COUNT)]


def measure_commands(time_feature, workload):
    model = workload.model
    data = workload.data_directory
    output = workload.output_directory
    index = f"{workload.index_prefix}-kb"
    commands = {
        "embed": ["embed", model, data / "corpus.jsonl", "-o", output / "vectors.npy"],
        "ingest": ["ingest", index, data / "corpus.jsonl", "--model", model],
        "ingest again": ["ingest", index, data / "corpus.jsonl"],
        "ingest Markdown": ["ingest", f"{workload.index_prefix}-pages", data / "pages", "--model", model],
        "one search": ["search", index, workload.queries[0]],
        "one search with a filter": ["search", index, workload.queries[0], "--where", "part=3"],
        "eval of an index": ["eval", index, data],
        "eval of a model": ["eval", model, data],
        "audit --reembed": ["audit", index, "--reembed"],
        "certify": ["certify", index, "--runtime", "openvino", "--dtype", "float32"],
        "copy": ["copy", index, f"{workload.index_prefix}-copy"],
        "migrate plan": ["migrate", "plan", index, "--dim", 256],
        "migrate run": ["migrate", "run", index, "--dim", 256],
        "migrate cutover": ["migrate", "cutover", index, "--max-drop", 1],
        "migrate finish": ["migrate", "finish", index, "--yes"],
        "delete a tenth": ["delete", index, *workload.deleted_ids],
        "prep": ["prep", data, "--model", model, "-o", output / "prep"],
        "train": ["train", output / "prep", "--model", model, "-o", output / "train", "--epochs", 1],
    }
    for feature, arguments in commands.items():
        with time_feature(feature):
            time_vecpact(*arguments)


def measure_python_api(time_feature, workload):
    embedder = vecpact.load(workload.model)
    data = workload.data_directory
    output = workload.output_directory
    sources = vecpact.Sources(data / "corpus.jsonl")
    with vecpact.Index.create(f"{workload.index_prefix}-pages", embedder) as index, time_feature("ingest Markdown"):
        index.ingest(vecpact.Sources(data / "pages"))

    with vecpact.Index.create(f"{workload.index_prefix}-kb", embedder) as index:
        migration = vecpact.Migration(index)

        def search_all(where=None):
            for query in workload.queries:
                index.search(query, where=where)

        calls = {
            "embed": lambda: embedder.embed([record["text"] for record in workload.corpus]),
            "ingest": lambda: index.ingest(sources),
            "ingest again": lambda: index.ingest(sources),
            f"{SEARCH_COUNT} searches": search_all,
            f"{SEARCH_COUNT} searches with a filter": lambda: search_all(where={"part": 3}),
            "eval of an index": lambda: vecpact.evaluate(index, data),
            "eval of a model": lambda: vecpact.evaluate(workload.model, data),
            "audit --reembed": lambda: vecpact.audit(index, reembed=True),
            "copy": lambda: vecpact.copy(index, f"{workload.index_prefix}-copy"),
            "migrate plan": lambda: migration.plan(dim=256),
            "migrate run": lambda: migration.run(dim=256),
            "migrate cutover": lambda: migration.cutover(max_drop=1),
            "migrate finish": migration.finish,
            "delete a tenth": lambda: index.delete(workload.deleted_ids),
            "prep": lambda: vecpact.prep(data, embedder, output / "prep"),
            "train": lambda: vecpact.train(output / "prep", embedder, output / "train", epochs=1),
        }
        for feature, call in calls.items():
            with time_feature(feature):
                call()

    with time_feature("certify"):
        vecpact.certify(f"{workload.index_prefix}-copy", vecpact.load(workload.model, "openvino", "float32"))


def measure_http_api(time_feature, workload):
    embedding_bodies = []
    document_bodies = []
    for records in batched(workload.corpus, HTTP_BATCH_SIZE, strict=False):
        texts = [record["text"] for record in records]
        embedding_bodies.append({"input": texts, "truncate": "END", "encoding_format": "base64"})
        documents = [
            {"id": record["_id"], "text": record["text"], "metadata": {"part": record["part"]}} for record in records
        ]
        document_bodies.append({"documents": documents})
    search_bodies = [{"query": query} for query in workload.queries]
    delete_bodies = [{"ids": ids} for ids in batched(workload.deleted_ids, HTTP_BATCH_SIZE, strict=False)]
    requests = {
        "embed": ("embeddings", embedding_bodies),
        "ingest": ("documents", document_bodies),
        "ingest again": ("documents", document_bodies),
        f"{SEARCH_COUNT} searches": ("search", search_bodies),
        f"{SEARCH_COUNT} searches with a filter": ("search", [body | {"where": {"part": 3}} for body in search_bodies]),
        "delete a tenth": ("documents/delete", delete_bodies),
    }

    command = [*VECPACT_COMMAND, "serve", workload.model, "--index", f"{workload.index_prefix}-kb"]
    with run_server(command, "/v1") as (base_url, _), httpx2.Client(base_url=base_url, timeout=None) as client:
        for feature, (path, bodies) in requests.items():
            with time_feature(feature):
                for body in bodies:
                    client.post(path, json=body).raise_for_status()


INTERFACES = {"command": measure_commands, "Python": measure_python_api, "HTTP": measure_http_api}


def measure_features(options, root):
    model = options.model or export_small_bundle(options.bundles)
    paragraphs = read_paragraphs(options.data)
    sizes = (options.documents, 10 * options.documents)
    seconds = defaultdict(dict)  # by feature and column

    @contextmanager
    def time_feature(column, feature):
        start = time.perf_counter()
        yield
        seconds[feature][column] = f"{time.perf_counter() - start:.2f}"
        log_progress(f"{column}, {feature}: {seconds[feature][column]} s")

    for size in sizes:
        data_directory = root / f"data-{size}"
        corpus, queries = write_dataset(paragraphs, size, data_directory)
        for interface, measure_interface in INTERFACES.items():
            output_directory = root / f"{root.name}-{interface}-{size}"
            output_directory.mkdir()
            index_prefix = f"{options.qdrant or output_directory}/{output_directory.name}"
            workload = Workload(model, data_directory, corpus, queries, output_directory, index_prefix)
            measure_interface(partial(time_feature, f"{interface}, {size:,}"), workload)
            if options.qdrant:
                for suffix in ("kb", "pages", "copy"):
                    httpx2.delete(f"{options.qdrant}/collections/{output_directory.name}-{suffix}")

    columns = [f"{interface}, {size:,}" for interface in INTERFACES for size in sizes]
    rows = [[feature, *(figures.get(column, "-") for column in columns)] for feature, figures in seconds.items()]
    print_table([["seconds", *columns], *rows])


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", type=Path, help="bundle to use; default: a model that takes almost no time")
    parser.add_argument("--documents", type=int, default=3000, help="number of documents at the smaller size")
    parser.add_argument("--qdrant", metavar="URL", help="store the indexes on this server instead of in directories")
    with tempfile.TemporaryDirectory() as directory:
        measure_features(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()
