"""The train stage: fine-tune a checkpoint on the output of `prep`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, Unpack

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.pipeline.base_model import require_trainable_bundle
from vecpact.pipeline.prepare import read_prepared_data
from vecpact.pipeline.stage import get_model_key, open_stage
from vecpact.pipeline.training_config import TrainingConfig, TrainingOptions, build_training_config
from vecpact.serving.embedder import Embedder
from vecpact.utils.filesystem import replace_directory_atomically


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a `train` run.

    Attributes:
        checkpoint: The directory of the sentence-transformers checkpoint with the best weights.
        losses: The loss of each step.
        validation: The step and the nDCG@10 of each validation, which searches a sample of the corpus.
        best_step: The step whose weights are in the checkpoint.
        rows: The number of rows in all steps.
        rows_used: The number of those rows that had a negative.
    """

    checkpoint: str
    losses: list[float]
    validation: list[tuple[int, float]]
    best_step: int
    rows: int
    rows_used: int

    def to_json(self) -> JsonObject:
        """Return the result as the stage file stores it and `vecpact train --json` prints it."""
        return {
            "checkpoint": self.checkpoint,
            "losses": self.losses,
            "validation": [[step, ndcg] for step, ndcg in self.validation],
            "best_step": self.best_step,
            "rows": self.rows,
            "rows_used": self.rows_used,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            checkpoint=data["checkpoint"],
            losses=data["losses"],
            validation=[(step, ndcg) for step, ndcg in data["validation"]],
            best_step=data["best_step"],
            rows=data["rows"],
            rows_used=data["rows_used"],
        )


def train(
    data: str | Path,
    embedder: Embedder,
    output: str | Path,
    *,
    progress: bool = False,
    **options: Unpack[TrainingOptions],
) -> TrainingResult:
    """Fine-tune a model, and save the weights with the best validation score.

    Under torchrun, the processes share each batch.

    Args:
        data: The output directory of `prep`.
        embedder: The base model. It must be a local model whose checkpoint still exists.
        output: The directory in which `checkpoint` is written. A rerun with the same inputs resumes in it.
        progress: Whether to show a progress bar.
        **options: `preset` ("default", "nvidia" or "fireworks"), and fields of `TrainingConfig` that override it.

    Returns:
        The path of the checkpoint, the losses and the validation scores.

    Raises:
        InputError: If an option is invalid, `embedder` is an endpoint, `data` is incomplete, or `output` belongs to
            a run with other inputs.
        VecpactError: If the extra `train` is not installed, or if training diverges.
    """
    config = build_training_config(options)
    require_trainable_bundle(embedder)
    _check_matryoshka_dimensions(config, embedder.contract.dimension)

    import torch
    from accelerate import Accelerator

    from vecpact.pipeline.checkpoints import delete_checkpoints, load_best_weights
    from vecpact.pipeline.trainable_encoder import TrainableEncoder
    from vecpact.pipeline.training_loop import run_training_loop

    dataset = read_prepared_data(Path(data)).dataset
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    inputs = {"data": dataset.compute_hash(), "model": get_model_key(embedder), **config.to_json()}
    with accelerator.main_process_first():
        stage = open_stage(output, "train", inputs)
    checkpoint_directory = stage.directory / "checkpoint"
    if stage.result:  # the directory may have been moved since the result was stored
        return replace(TrainingResult.from_json(stage.result), checkpoint=str(checkpoint_directory))

    encoder = TrainableEncoder(embedder, config, accelerator)
    is_main_process = accelerator.is_main_process
    history = run_training_loop(
        encoder,
        dataset,
        config,
        stage.directory,
        is_main_process=is_main_process,
        progress=progress and is_main_process,
    )
    result = TrainingResult(
        checkpoint=str(checkpoint_directory),
        losses=history.losses,
        validation=history.validation,
        best_step=history.best_step,
        rows=history.row_count,
        rows_used=history.used_row_count,
    )

    if is_main_process:
        load_best_weights(stage.directory, encoder, history.best_step)
        with replace_directory_atomically(checkpoint_directory) as temporary_directory:
            encoder.save(temporary_directory)
        stage.save_result(result.to_json())
        delete_checkpoints(stage.directory)
    accelerator.wait_for_everyone()
    return result


def _check_matryoshka_dimensions(config: TrainingConfig, model_dimension: int) -> None:
    for dimension in config.matryoshka:
        if not 0 < dimension < model_dimension:
            raise InputError(
                f"{format_parameter('matryoshka')} contains {dimension}, but each value must be positive and below "
                f"the model's dimension, {model_dimension}"
            )
