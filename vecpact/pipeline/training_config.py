"""The settings of a training run, and their presets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter

PRECISIONS = ("auto", "float32", "bfloat16")


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of a training run.

    Attributes:
        epochs: The number of passes over the training rows.
        steps: The number of optimizer steps. If it is set, `epochs` is ignored.
        batch_size: The number of rows in a step, summed over all processes.
        learning_rate: The peak learning rate. The default decreases with the model's size.
        negatives: The number of hard negatives for each row.
        in_batch: Whether the passages of the batch's other rows are negatives too.
        two_way: Whether the loss is symmetric: passage to query as well as query to passage.
        temperature: The temperature of the InfoNCE loss.
        matryoshka: Smaller dimensions to train in addition to the model's own.
        lora: The rank of a LoRA adapter. 0 trains all weights.
        precision: "float32", "bfloat16", or "auto" for bfloat16 if the hardware supports it.
        save_every: The number of steps between validations and checkpoints. The default is one epoch.
        seed: The seed for shuffling the rows and initializing the adapter.
    """

    epochs: int = 2
    steps: int | None = None
    batch_size: int = 64
    learning_rate: float | None = None
    negatives: int = 0
    in_batch: bool = True
    two_way: bool = True
    temperature: float = 0.02
    matryoshka: Sequence[int] = ()
    lora: int = 0
    precision: str = "auto"
    save_every: int | None = None
    seed: int = 0

    def to_json(self) -> JsonObject:
        """Return the settings as the stage file stores them."""
        return {
            "epochs": self.epochs,
            "steps": self.steps,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "negatives": self.negatives,
            "in_batch": self.in_batch,
            "two_way": self.two_way,
            "temperature": self.temperature,
            "matryoshka": list(self.matryoshka),
            "lora": self.lora,
            "precision": self.precision,
            "save_every": self.save_every,
            "seed": self.seed,
        }


class TrainingOptions(TypedDict, total=False):
    """The keywords of `train` and `tune`: the name of a preset, and fields of `TrainingConfig` that override it.

    A value of None keeps the preset's value.
    """

    preset: str
    epochs: int | None
    steps: int | None
    batch_size: int | None
    learning_rate: float | None
    negatives: int | None
    in_batch: bool | None
    two_way: bool | None
    temperature: float | None
    matryoshka: Sequence[int] | None
    lora: int | None
    precision: str | None
    save_every: int | None
    seed: int | None


PRESETS = {
    "default": TrainingConfig(),
    "nvidia": TrainingConfig(epochs=3, learning_rate=1e-5, negatives=4, in_batch=False, two_way=False),
    "fireworks": TrainingConfig(steps=150, learning_rate=1e-5, negatives=0),
}


def build_training_config(options: TrainingOptions) -> TrainingConfig:
    """Apply options to their preset.

    Raises:
        InputError: If an option has an invalid value, or if no row would have a negative.
        TypeError: If an option is unknown.
    """
    preset = options.get("preset", "default")
    if preset not in PRESETS:
        raise InputError(f"unknown preset {format_value(preset)}; choose one of {', '.join(PRESETS)}")

    overrides: dict[str, Any] = {
        name: value for name, value in options.items() if name != "preset" and value not in (None, ())
    }
    if "epochs" in overrides:
        overrides.setdefault("steps", None)  # otherwise a preset's steps would take precedence
    config = replace(PRESETS[preset], **overrides)

    if config.precision not in PRECISIONS:
        raise InputError(f"unknown precision {format_value(config.precision)}; choose one of {', '.join(PRECISIONS)}")
    if config.epochs < 1:
        raise InputError(f"{format_parameter('epochs')} is {config.epochs}, but it must be at least 1")
    has_in_batch_negatives = config.in_batch and config.batch_size > 1
    if not config.negatives and not has_in_batch_negatives:
        raise InputError(
            "these settings provide neither hard negatives nor in-batch negatives. Increase "
            f"{format_parameter('negatives')} or {format_parameter('batch_size')}."
        )
    return config
