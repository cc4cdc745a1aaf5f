"""The optimization loop, with its batches, learning rate and validation."""

import itertools
import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_linear_schedule_with_warmup

from vecpact.contract.errors import VecpactError
from vecpact.contract.parameters import format_parameter
from vecpact.data.beir import Qrels
from vecpact.evaluation.exact_search import rank_documents
from vecpact.evaluation.metrics import compute_query_scores
from vecpact.pipeline.checkpoints import TrainingHistory, restore_checkpoint, save_checkpoint
from vecpact.pipeline.dataset import Passage, RetrievalDataset
from vecpact.pipeline.loss import ContrastiveBatch, TrainingRow
from vecpact.pipeline.trainable_encoder import TrainableEncoder
from vecpact.pipeline.training_config import TrainingConfig
from vecpact.utils.progress import create_progress_bar

logger = logging.getLogger("vecpact")

# The default learning rate up to MiniLM's size. Above it, the rate falls with the square root of the size.
_REFERENCE_LEARNING_RATE = 4e-4
_REFERENCE_PARAMETER_COUNT = 23e6
_LORA_LEARNING_RATE_FACTOR = 5
_MIN_GENERATED_STEPS_FOR_FULL_RATE = 300
_STEPS_PER_WARMUP_STEP = 10
_MAX_GRADIENT_NORM = 1.0

_MAX_VALIDATION_QUERIES = 1000
_VALIDATION_CORPUS_CHARACTERS = 200_000  # the judged passages are all included, even if they exceed this
_VALIDATION_SEED = 0


@dataclass(frozen=True)
class StepResult:
    """The outcome of one optimizer step.

    Attributes:
        loss: The loss before the update.
        used_row_count: The number of rows that had a negative.
    """

    loss: float
    used_row_count: int


def run_training_loop(
    encoder: TrainableEncoder,
    dataset: RetrievalDataset,
    config: TrainingConfig,
    directory: Path,
    *,
    is_main_process: bool,
    progress: bool,
) -> TrainingHistory:
    """Train `encoder`, starting from the latest checkpoint in `directory` if there is one.

    Args:
        encoder: The model to update.
        dataset: The output of `prep`.
        config: The settings.
        directory: The directory for checkpoints.
        is_main_process: Whether this process logs the validation scores and saves the checkpoints.
        progress: Whether to show a progress bar.

    Returns:
        The history of all steps, including those before a resumption.
    """
    rows = build_training_rows(dataset, config.negatives)
    steps_per_epoch = math.ceil(len(rows) / config.batch_size)
    total_steps = config.steps or config.epochs * steps_per_epoch
    checkpoint_interval = config.save_every or steps_per_epoch
    peak_learning_rate = config.learning_rate or _compute_default_learning_rate(encoder, dataset, config, total_steps)

    optimizer = AdamW(encoder.parameters.values(), weight_decay=0, fused=True)
    history = restore_checkpoint(directory, encoder, optimizer) or TrainingHistory()
    if history.completed_steps:
        logger.info("Resuming after step %d of %d", history.completed_steps, total_steps)
    scheduler = create_scheduler(optimizer, peak_learning_rate, total_steps, history.completed_steps)

    batches = itertools.islice(_iter_batches(rows, steps_per_epoch, config.seed), history.completed_steps, total_steps)
    with create_progress_bar(progress, "Training", total_steps - history.completed_steps, " steps") as progress_bar:
        for step, batch_rows in enumerate(batches, history.completed_steps + 1):
            result = train_step(encoder, optimizer, dataset, config, batch_rows)
            scheduler.step()
            history.record_step(result.loss, len(batch_rows), result.used_row_count)
            progress_bar.set_postfix_str(f"loss {result.loss:.3f}", refresh=False)
            progress_bar.update()

            if step % checkpoint_interval == 0 or step == total_steps:
                ndcg = compute_validation_ndcg(encoder, dataset)
                history.record_validation(ndcg)
                if is_main_process:
                    logger.info("Step %d of %d: validation nDCG@10 %.4f", step, total_steps, ndcg)
                    save_checkpoint(directory, encoder, optimizer, history)
    return history


def build_training_rows(dataset: RetrievalDataset, num_negatives: int) -> list[TrainingRow]:
    """Return a row for each positive of each training query, with at most `num_negatives` hard negatives."""
    canonical_ids = dataset.map_duplicates()
    known_positives = dataset.find_known_positives(canonical_ids)

    rows = []
    for query_id, positive_ids in dataset.get_positives("train").items():
        negative_ids = dataset.negatives.get(query_id, [])[:num_negatives]
        for positive_id in positive_ids:
            rows.append(TrainingRow(query_id, canonical_ids[positive_id], negative_ids, known_positives[query_id]))
    return rows


def create_scheduler(
    optimizer: Optimizer, peak_learning_rate: float, total_steps: int, completed_steps: int
) -> LRScheduler:
    """Create a linear warm-up and decay, and set the optimizer's rate for the step after `completed_steps`.

    transformers' schedule has a rate of 0 at its first and last position. Steps are numbered from 1 on a schedule
    that ends at `total_steps + 1`, so that every step updates the weights.
    """
    for group in optimizer.param_groups:
        group["initial_lr"] = peak_learning_rate
    scheduler: LRScheduler = get_linear_schedule_with_warmup(
        optimizer,
        num_warmup_steps=math.ceil(total_steps / _STEPS_PER_WARMUP_STEP),
        num_training_steps=total_steps + 1,
        last_epoch=completed_steps,
    )
    return scheduler


def train_step(
    encoder: TrainableEncoder,
    optimizer: Optimizer,
    dataset: RetrievalDataset,
    config: TrainingConfig,
    rows: Sequence[TrainingRow],
) -> StepResult:
    """Update the weights of `encoder` on one batch of rows, or raise VecpactError if a gradient is not finite."""
    batch = ContrastiveBatch(rows, config.in_batch)
    queries = encoder.tokenize([Passage(dataset.queries[query_id]) for query_id in batch.query_ids], "query")
    passages = encoder.tokenize([dataset.passages[passage_id] for passage_id in batch.passage_ids], "document")

    def compute_loss(vectors: Tensor) -> Tensor:
        return batch.compute_loss(vectors[: len(queries)], vectors[len(queries) :], config)

    loss = encoder.backward(queries + passages, compute_loss)
    gradient_norm = torch.nn.utils.clip_grad_norm_(encoder.parameters.values(), _MAX_GRADIENT_NORM)
    if not gradient_norm.isfinite():
        raise VecpactError(f"training diverged: a gradient is not finite. Lower {format_parameter('learning_rate')}.")

    optimizer.step()
    optimizer.zero_grad()
    return StepResult(loss, batch.used_row_count)


def compute_validation_ndcg(encoder: TrainableEncoder, dataset: RetrievalDataset) -> float:
    """Return the mean nDCG@10 of a fixed sample of the validation queries on a fixed sample of the corpus."""
    all_qrels = dataset.splits["dev"]
    query_ids = random.Random(_VALIDATION_SEED).sample(sorted(all_qrels), min(len(all_qrels), _MAX_VALIDATION_QUERIES))
    qrels = {query_id: all_qrels[query_id] for query_id in query_ids}
    corpus = _sample_validation_corpus(dataset, qrels)

    queries = [Passage(dataset.queries[query_id]) for query_id in query_ids]
    query_vectors = encoder.embed(encoder.tokenize(queries, "query")).cpu().numpy()
    corpus_vectors = encoder.embed(encoder.tokenize(list(corpus.values()), "document")).cpu().numpy()

    rankings = rank_documents(query_ids, query_vectors, list(corpus), corpus_vectors)
    return float(compute_query_scores(qrels, rankings, "ndcg@10").mean())


def _sample_validation_corpus(dataset: RetrievalDataset, qrels: Qrels) -> dict[str, Passage]:
    """Return the judged passages, and random passages up to the size limit."""
    corpus = {}
    for grades in qrels.values():
        for passage_id in grades:
            corpus[passage_id] = dataset.passages[passage_id]

    remaining_characters = _VALIDATION_CORPUS_CHARACTERS - sum(len(passage.text) for passage in corpus.values())
    shuffled_ids = random.Random(_VALIDATION_SEED).sample(list(dataset.passages), len(dataset.passages))
    for passage_id in shuffled_ids:
        passage = dataset.passages[passage_id]
        remaining_characters -= len(passage.text)
        if remaining_characters < 0:
            break
        corpus[passage_id] = passage
    return corpus


def _compute_default_learning_rate(
    encoder: TrainableEncoder, dataset: RetrievalDataset, config: TrainingConfig, total_steps: int
) -> float:
    size_factor = min(1, math.sqrt(_REFERENCE_PARAMETER_COUNT / encoder.base_parameter_count))
    learning_rate = _REFERENCE_LEARNING_RATE * size_factor
    if config.lora:
        learning_rate *= _LORA_LEARNING_RATE_FACTOR
    if dataset.is_generated:
        # At the full rate, a few generated questions cause forgetting that their own validation split does not show.
        learning_rate *= min(1, total_steps / _MIN_GENERATED_STEPS_FOR_FULL_RATE)
    return learning_rate


def _iter_batches(rows: list[TrainingRow], steps_per_epoch: int, seed: int) -> Iterator[list[TrainingRow]]:
    """Yield batches endlessly. Their sizes differ by at most one, because a small last batch would be a noisy step."""
    for epoch in itertools.count():
        shuffled_rows = random.Random(f"{seed} {epoch}").sample(rows, len(rows))
        for offset in range(steps_per_epoch):
            yield shuffled_rows[offset::steps_per_epoch]
