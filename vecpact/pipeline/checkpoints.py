"""The files from which an interrupted training run resumes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch.optim import Optimizer

from vecpact.contract.json_types import JsonObject
from vecpact.pipeline.trainable_encoder import TrainableEncoder
from vecpact.utils.filesystem import write_atomically

_LATEST_FILE = "latest.pt"


@dataclass
class TrainingHistory:
    """The progress of a training run.

    Attributes:
        losses: The loss of each completed step.
        validation: The step and the nDCG@10 of each validation.
        best_step: The step with the highest nDCG@10, or the latest of those that are tied.
        row_count: The number of rows in all completed steps.
        used_row_count: The number of those rows that had a negative.
    """

    losses: list[float] = field(default_factory=list)
    validation: list[tuple[int, float]] = field(default_factory=list)
    best_step: int = 0
    row_count: int = 0
    used_row_count: int = 0

    @property
    def completed_steps(self) -> int:
        """The number of completed steps."""
        return len(self.losses)

    def record_step(self, loss: float, row_count: int, used_row_count: int) -> None:
        """Add a completed step."""
        self.losses.append(loss)
        self.row_count += row_count
        self.used_row_count += used_row_count

    def record_validation(self, ndcg: float) -> None:
        """Add the validation score of the last completed step."""
        self.validation.append((self.completed_steps, ndcg))
        _, self.best_step = max((score, step) for step, score in self.validation)

    def to_json(self) -> JsonObject:
        """Return the history as a checkpoint stores it."""
        return {
            "losses": self.losses,
            "validation": self.validation,
            "best_step": self.best_step,
            "rows": self.row_count,
            "rows_used": self.used_row_count,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            losses=data["losses"],
            validation=data["validation"],
            best_step=data["best_step"],
            row_count=data["rows"],
            used_row_count=data["rows_used"],
        )


def save_checkpoint(directory: Path, encoder: TrainableEncoder, optimizer: Optimizer, history: TrainingHistory) -> None:
    """Save the state after the last completed step, and also its weights if they are the best.

    The best weights have their step in the file name, and older ones are deleted last. The file that the latest
    state refers to therefore exists even if the process is killed between two writes.
    """
    weights = encoder.get_weights()
    best_path = _get_best_weights_path(directory, history.best_step)
    if history.best_step == history.completed_steps:
        with write_atomically(best_path) as file:
            torch.save(weights, file)

    with write_atomically(directory / _LATEST_FILE) as file:
        torch.save({"weights": weights, "optimizer": optimizer.state_dict(), "history": history.to_json()}, file)

    for outdated_path in set(directory.glob("best-*.pt")) - {best_path}:
        outdated_path.unlink()


def restore_checkpoint(directory: Path, encoder: TrainableEncoder, optimizer: Optimizer) -> TrainingHistory | None:
    """Load the latest state into `encoder` and `optimizer`, and return its history. Return None if there is none."""
    path = directory / _LATEST_FILE
    if not path.exists():
        return None

    state = torch.load(path, map_location="cpu")
    encoder.load_weights(state["weights"])
    optimizer.load_state_dict(state["optimizer"])
    return TrainingHistory.from_json(state["history"])


def load_best_weights(directory: Path, encoder: TrainableEncoder, best_step: int) -> None:
    """Load the weights that were saved as the best into `encoder`."""
    encoder.load_weights(torch.load(_get_best_weights_path(directory, best_step)))


def delete_checkpoints(directory: Path) -> None:
    """Delete the latest state and the best weights."""
    for path in directory.glob("*.pt"):
        path.unlink()


def _get_best_weights_path(directory: Path, step: int) -> Path:
    return directory / f"best-{step}.pt"
