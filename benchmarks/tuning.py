"""Times training and hard negative mining on NL2Bash, beside sentence-transformers. It needs `pip install datasets`."""

import tempfile
import time
from collections import defaultdict
from statistics import median

import torch
from accelerate import Accelerator
from datasets import Dataset, disable_progress_bars
from harness import MINILM, compute_relative_spread, create_parser, export_bundle, time_call
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    util,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import vecpact
from vecpact.pipeline.dataset import Passage, read_beir
from vecpact.pipeline.hard_negatives import embed_passages, mine_hard_negatives
from vecpact.pipeline.trainable_encoder import TrainableEncoder
from vecpact.pipeline.training_config import TrainingConfig
from vecpact.pipeline.training_loop import build_training_rows, train_step

BATCH_SIZE = 64
LEARNING_RATE = 1e-5
NUM_NEGATIVES = 5
RELATIVE_MARGIN = 0.05
HAS_GPU = torch.cuda.is_available()
BASE_DTYPE = "bfloat16" if HAS_GPU else "float32"  # of both contenders


def sample_rows(dataset, count):
    """Return evenly spaced training rows, and the same rows as pairs of texts."""
    all_rows = build_training_rows(dataset, 0)
    rows = all_rows[:: len(all_rows) // count][:count]
    queries = [dataset.queries[row.query_id] for row in rows]
    positives = [dataset.passages[row.positive_id].text for row in rows]
    return rows, Dataset.from_dict({"query": queries, "positive": positives})


def time_vecpact_training(embedder, dataset, rows):
    config = TrainingConfig(precision=BASE_DTYPE)
    encoder = TrainableEncoder(embedder, config, Accelerator())
    optimizer = torch.optim.AdamW(encoder.parameters.values(), LEARNING_RATE, fused=True)
    start_time = time.perf_counter()
    for start in range(0, len(rows), BATCH_SIZE):
        train_step(encoder, optimizer, dataset, config, rows[start : start + BATCH_SIZE])
    return time.perf_counter() - start_time


def time_peer_training(pairs):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}  # vecpact trains without it too
    model = SentenceTransformer(MINILM, config_kwargs=no_dropout)
    loss = MultipleNegativesRankingLoss(
        model, 50, directions=("query_to_doc", "doc_to_query"), partition_mode="per_direction"
    )
    with tempfile.TemporaryDirectory() as directory:
        arguments = SentenceTransformerTrainingArguments(
            directory,
            per_device_train_batch_size=BATCH_SIZE,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            bf16=HAS_GPU,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        return SentenceTransformerTrainer(model, arguments, pairs, loss=loss).train().metrics["train_runtime"]


def mine_with_vecpact(embedder, pairs):
    """Return the mined (query, negative) pairs."""
    passage_indices = {}
    positives_by_query = defaultdict(list)
    for query, positive in zip(pairs["query"], pairs["positive"], strict=True):
        positives_by_query[query].append(passage_indices.setdefault(positive, len(passage_indices)))
    passages = list(passage_indices)

    query_vectors = embed_passages(embedder, list(map(Passage, positives_by_query)), "query", False)
    corpus_vectors = embed_passages(embedder, list(map(Passage, passages)), "document", False)
    positives = list(positives_by_query.values())
    negatives = mine_hard_negatives(
        query_vectors, corpus_vectors, positives, range(len(passages)), NUM_NEGATIVES, RELATIVE_MARGIN
    )

    mined_pairs = set()
    for query, indices in zip(positives_by_query, negatives, strict=True):
        mined_pairs.update((query, passages[index]) for index in indices)
    return mined_pairs


def mine_with_peer(model, pairs, batch_size):
    """Return the mined (query, negative) pairs."""
    mined = util.mine_hard_negatives(
        pairs,
        model,
        relative_margin=RELATIVE_MARGIN,
        num_negatives=NUM_NEGATIVES,
        # With fewer candidates, it would miss the negatives of a query whose positive ranks low.
        range_max=len(set(pairs["positive"])) - 20,
        batch_size=batch_size,
        verbose=False,
    )
    return set(zip(mined["query"], mined["negative"], strict=True))


def print_throughput(task, pair_count, seconds_by_contender):
    for name, seconds in seconds_by_contender.items():
        throughput = pair_count / median(seconds)
        print(f"{task}, {name}: {throughput:.1f} pairs/s ±{compute_relative_spread(seconds):.0%}", flush=True)


def measure_training(embedder, dataset, options):
    rows, pairs = sample_rows(dataset, options.steps * BATCH_SIZE)
    seconds = defaultdict(list)
    for _ in range(options.rounds):
        seconds["vecpact"].append(time_vecpact_training(embedder, dataset, rows))
        seconds["sentence-transformers"].append(time_peer_training(pairs))
    print_throughput("training", len(rows), seconds)


def measure_mining(embedders_by_dtype, dataset, options):
    _, pairs = sample_rows(dataset, options.pairs)
    peer = SentenceTransformer(MINILM, model_kwargs={"dtype": BASE_DTYPE})
    peer_batch_sizes = (128, 512) if HAS_GPU else (16, 32)
    seconds = defaultdict(list)
    mined_by_dtype = {}
    for _ in range(options.rounds):
        for dtype, embedder in embedders_by_dtype.items():
            elapsed, mined_by_dtype[dtype] = time_call(mine_with_vecpact, embedder, pairs)
            seconds[f"vecpact, {dtype}"].append(elapsed)
        for batch_size in peer_batch_sizes:
            elapsed, expected = time_call(mine_with_peer, peer, pairs, batch_size)
            seconds[f"sentence-transformers, batches of {batch_size}"].append(elapsed)
    print_throughput("mining", len(pairs), seconds)
    mined = mined_by_dtype[BASE_DTYPE]
    print(f"{len(mined & expected)} of vecpact's {len(mined)} negatives are among the peer's {len(expected)}")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, default=8, help="number of training steps")
    parser.add_argument("--pairs", type=int, default=2000, help="number of pairs to mine negatives for")
    options = parser.parse_args()
    disable_progress_bars()
    bundle = export_bundle(MINILM, options.bundles)
    dtypes = [BASE_DTYPE] if HAS_GPU else ["w8a8", BASE_DTYPE]
    embedders_by_dtype = {dtype: vecpact.load(bundle, dtype=dtype) for dtype in dtypes}
    dataset = read_beir(options.data / "nl2bash")
    measure_training(embedders_by_dtype[BASE_DTYPE], dataset, options)
    measure_mining(embedders_by_dtype, dataset, options)


if __name__ == "__main__":
    main()
