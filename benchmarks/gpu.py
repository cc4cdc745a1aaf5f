"""Times vecpact's GPU runtimes and sentence-transformers in bfloat16."""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import transformers
from harness import format_median, print_table, sample_texts, time_call
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, pre_tokenizers

import vecpact
import vecpact.serving.modeling.architectures  # registers llama_bidirec
from vecpact.contract.vectors import compute_row_cosines
from vecpact.serving.devices import require_gpu
from vecpact.serving.parity import verify_parity
from vecpact.serving.runtimes import tensorrt
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.registry import RUNTIMES

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())
VOCABULARY = [f"w{number}" for number in range(32_000)]
PEER = "sentence-transformers"
PEER_BATCH_SIZES = (32, 128, 512)
COMPARED_LONG_COUNT = 64
COMPARED_SHORT_COUNT = 512


class Workload(NamedTuple):
    long_texts: list[str]
    short_texts: list[str]
    queries: list[str]


def save_random_checkpoint(directory, shape_name):
    """Save a model with the shape of a real one and random weights, so that nothing is downloaded."""
    shape = SHAPES[shape_name]
    config = transformers.AutoConfig.for_model(vocab_size=len(VOCABULARY), pad_token_id=0, **shape["config"])
    with torch.device("cuda"):
        transformers.AutoModel.from_config(config).save_pretrained(directory)

    token_ids = {word: token_id for token_id, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.TokenizersBackend(tokenizer_object=tokenizer, pad_token="w0").save_pretrained(directory)

    transformer = modules.Transformer(str(directory), max_seq_length=512)
    pooling = modules.Pooling(transformer.get_embedding_dimension(), shape["pooling"])
    SentenceTransformer(modules=[transformer, pooling], device="cpu").save(str(directory), create_model_card=False)
    return str(directory)


def generate_workload():
    rng = random.Random(0)

    def generate_texts(count, min_words, max_words):
        return [" ".join(rng.choices(VOCABULARY[2:], k=rng.randint(min_words, max_words))) for _ in range(count)]

    return Workload(generate_texts(1024, 100, 500), generate_texts(8192, 5, 60), generate_texts(50, 5, 30))


def read_workload(data_directory):
    return Workload(
        long_texts=sample_texts(data_directory / "scifact/corpus.jsonl", 4096),
        short_texts=sample_texts(data_directory / "nl2bash/corpus.jsonl", 8192),
        queries=sample_texts(data_directory / "scifact/queries.jsonl", 100),
    )


def time_embedding(embed, *arguments):
    """Return the seconds of one call. Its result is an array on the host, so the GPU has finished."""
    return time_call(embed, *arguments)[0]


def embed_with_vecpact(embedder, texts):
    return embedder.embed(texts).vectors


def load_vecpact_contenders(bundle):
    """Return an embedding function for each GPU runtime that can run the bundle."""
    contenders = {}
    for runtime, spec in RUNTIMES.items():
        if spec.device is not Device.CUDA or not spec.is_installed:
            continue
        try:
            if runtime in tensorrt.LIBRARIES:
                vecpact.build_engine(bundle.path, library=runtime)
            embedder = vecpact.load(bundle.path, runtime, "bfloat16")
            verify_parity(embedder)
            contenders[f"vecpact, {runtime}"] = partial(embed_with_vecpact, embedder)
        except vecpact.VecpactError as error:
            print(f"{runtime} is skipped: {error}")
    if not contenders:
        raise SystemExit("No GPU runtime could load this model. Run `vecpact doctor` for details.")
    return contenders


def load_peer(model, prompt, workload):
    """Return an embedding function that uses the peer's best batch size for each of the workload's bulk inputs."""
    peer = SentenceTransformer(model, device="cuda", model_kwargs={"dtype": torch.bfloat16})

    def encode(texts, batch_size):
        return peer.encode(texts, prompt=prompt, batch_size=batch_size)

    batch_size_by_count = {}
    for texts in (workload.long_texts, workload.short_texts):
        encode(texts, PEER_BATCH_SIZES[0])  # warm-up
        batch_size_by_count[len(texts)] = min(PEER_BATCH_SIZES, key=partial(time_embedding, encode, texts))
    return lambda texts: encode(texts, batch_size_by_count.get(len(texts), 1))


def measure_min_cosines(contenders, model, prompt, workload):
    """Return each contender's lowest cosine similarity to sentence-transformers in float32. This warms them up."""
    reference = SentenceTransformer(model, device="cuda", model_kwargs={"dtype": torch.float32})
    texts = workload.long_texts[:COMPARED_LONG_COUNT] + workload.short_texts[:COMPARED_SHORT_COUNT] + workload.queries
    expected = reference.encode(texts, prompt=prompt)

    min_cosines = {}
    for name, embed in contenders.items():
        parts = [embed(workload.long_texts)[:COMPARED_LONG_COUNT], embed(workload.short_texts)[:COMPARED_SHORT_COUNT]]
        parts += [embed([query]) for query in workload.queries]
        min_cosines[name] = compute_row_cosines(expected, np.concatenate(parts)).min()
    return min_cosines


def measure_model(title, model, bundle, workload, round_count):
    prompt = bundle.records.prompts.get_prompt("document")
    contenders = load_vecpact_contenders(bundle)
    contenders[PEER] = load_peer(model, prompt, workload)
    min_cosines = measure_min_cosines(contenders, model, prompt, workload)

    results = defaultdict(list)
    for _ in range(round_count):
        for name, embed in contenders.items():
            query_milliseconds = 1000 * median(time_embedding(embed, [query]) for query in workload.queries)
            long_rate = len(workload.long_texts) / time_embedding(embed, workload.long_texts)
            short_rate = len(workload.short_texts) / time_embedding(embed, workload.short_texts)
            results[name].append((long_rate, short_rate, query_milliseconds))

    rows = [[title, "long, texts/s", "short, texts/s", "query, ms", "lowest cosine"]]
    for name, rounds in results.items():
        rows.append([name, *map(format_median, zip(*rounds, strict=True)), f"{min_cosines[name]:.5f}"])
    print_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    model_help = f"a checkpoint, or one of the shapes {', '.join(SHAPES)}; default: all shapes"
    parser.add_argument("--model", action="append", help=model_help)
    parser.add_argument("--data", type=Path, help="for a checkpoint: directory with scifact/ and nl2bash/")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(require_gpu("this benchmark").name)

    for name in options.model or SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            model = save_random_checkpoint(Path(directory, "model"), name) if name in SHAPES else name
            workload = read_workload(options.data) if options.data and name not in SHAPES else generate_workload()
            bundle = vecpact.export(model, Path(directory, "bundle"), media=False)
            measure_model(name, model, bundle, workload, options.rounds)


if __name__ == "__main__":
    main()
