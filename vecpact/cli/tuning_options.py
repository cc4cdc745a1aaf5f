"""The option groups of the tuning commands."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import click

import vecpact
from vecpact.cli.option_groups import group_options
from vecpact.cli.options import NON_NEGATIVE_INT, POSITIVE_FLOAT, POSITIVE_INT
from vecpact.contract.json_types import JsonObject

if TYPE_CHECKING:
    from vecpact.pipeline.sdg.generate import GenerationOptions
    from vecpact.pipeline.training_config import TrainingOptions


def _parse_json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> JsonObject | None:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise click.BadParameter('expected a JSON object, such as {"temperature": 0.7}')
    return value


def _build_generation_options(
    llm: str | None,
    llm_options: JsonObject | None,
    concurrency: int,
    max_passages: int,
    tokens_per_question: int,
    max_hops: int,
    threshold: float | None,
) -> GenerationOptions:
    options: GenerationOptions = {
        "llm": llm,
        "llm_options": llm_options,
        "concurrency": concurrency,
        "max_passages": max_passages,
        "tokens_per_question": tokens_per_question,
        "max_hops": max_hops,
    }
    if threshold is not None:
        options["threshold"] = threshold
    return options


generation_option_group = group_options(
    "generation_options",
    _build_generation_options,
    click.option(
        "--llm",
        metavar="URL|MODEL",
        show_default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="Language model that writes and scores the questions: an OpenAI-compatible endpoint "
        "(http(s)://HOST/v1#MODEL, with its key in VECPACT_LLM_KEY), or a model to run in this process.",
    ),
    click.option(
        "--llm-options",
        callback=_parse_json_object,
        metavar="JSON",
        show_default="none",
        help="JSON object with additional fields for each request to the language model.",
    ),
    click.option(
        "--concurrency",
        type=POSITIVE_INT,
        default=8,
        metavar="N",
        help="Maximum number of concurrent requests to the language model.",
    ),
    click.option(
        "--max-passages",
        type=POSITIVE_INT,
        default=1000,
        metavar="N",
        help="Maximum number of passages to generate questions for.",
    ),
    click.option(
        "--tokens-per-question",
        type=POSITIVE_INT,
        default=100,
        metavar="N",
        help="Generate one question for every N tokens of text.",
    ),
    click.option(
        "--max-hops",
        type=click.IntRange(1, 3),
        default=3,
        metavar="N",
        help="Maximum number of passages that are needed to answer one question.",
    ),
    click.option(
        "--threshold",
        type=click.FloatRange(1, 10),
        metavar="X",
        show_default="7",
        help="Minimum score, from 1 to 10, that the language model must give a question for it to be kept.",
    ),
)


def _build_training_options(
    preset: str,
    epochs: int | None,
    steps: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    negatives: int | None,
    temperature: float | None,
    matryoshka: tuple[int, ...],
    lora: int | None,
    precision: str | None,
    save_every: int | None,
    seed: int | None,
) -> TrainingOptions:
    """Return the options. The preset provides the value of each one that is None."""
    return {
        "preset": preset,
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "negatives": negatives,
        "temperature": temperature,
        "matryoshka": matryoshka,
        "lora": lora,
        "precision": precision,
        "save_every": save_every,
        "seed": seed,
    }


training_option_group = group_options(
    "training_options",
    _build_training_options,
    click.option(
        "--preset",
        type=click.Choice(["default", "nvidia", "fireworks"]),
        default="default",
        help="Set of default hyperparameters. The other training options override it.",
    ),
    click.option(
        "--epochs",
        type=POSITIVE_INT,
        metavar="N",
        show_default="2; 3 with the nvidia preset",
        help="Number of passes over the training data.",
    ),
    click.option(
        "--steps",
        type=POSITIVE_INT,
        metavar="N",
        show_default="from --epochs; 150 with the fireworks preset",
        help="Number of optimizer steps. It takes precedence over --epochs.",
    ),
    click.option(
        "--batch-size",
        type=POSITIVE_INT,
        metavar="N",
        show_default="64",
        help="Number of query-passage pairs in one step, over all processes. A batch that does not fit in memory is "
        "computed in parts.",
    ),
    click.option(
        "--learning-rate",
        type=POSITIVE_FLOAT,
        metavar="X",
        show_default="from the model's size; 1e-5 with the nvidia and fireworks presets",
        help="Peak learning rate.",
    ),
    click.option(
        "--negatives",
        type=NON_NEGATIVE_INT,
        metavar="N",
        show_default="0; 4 with the nvidia preset",
        help="Number of hard negatives for each query-passage pair.",
    ),
    click.option(
        "--temperature", type=POSITIVE_FLOAT, metavar="X", show_default="0.02", help="Temperature of the InfoNCE loss."
    ),
    click.option(
        "--matryoshka",
        type=POSITIVE_INT,
        multiple=True,
        metavar="N",
        show_default="none",
        help="Also apply the loss to the first N dimensions, so that vectors can be truncated to N. Can be repeated.",
    ),
    click.option(
        "--lora",
        type=POSITIVE_INT,
        metavar="RANK",
        show_default="train all weights",
        help="Train a LoRA adapter of this rank, and merge it into the model at the end.",
    ),
    click.option(
        "--precision",
        type=click.Choice(["auto", "float32", "bfloat16"]),
        show_default="auto",
        help="Precision of the training computation. auto selects bfloat16 if the hardware supports it.",
    ),
    click.option(
        "--save-every",
        type=POSITIVE_INT,
        metavar="N",
        show_default="once per epoch",
        help="Validate and save a checkpoint every N steps.",
    ),
    click.option("--seed", type=int, metavar="N", show_default="0", help="Seed of the random number generators."),
)


def _build_label_fields(
    query_field: str | None, positive_field: str | None, negative_field: tuple[str, ...], label_field: str | None
) -> vecpact.LabelFields:
    return vecpact.LabelFields(query_field, positive_field, negative_field, label_field)


label_fields_option_group = group_options(
    "label_fields",
    _build_label_fields,
    click.option(
        "--query-field", metavar="NAME", show_default="query, anchor or question", help="Column with the query."
    ),
    click.option(
        "--positive-field",
        metavar="NAME",
        show_default="positive, positive_document, passage, document, context or answer",
        help="Column with the passage that answers the query.",
    ),
    click.option(
        "--negative-field",
        multiple=True,
        metavar="NAME",
        show_default="columns such as negative and hard_negatives",
        help="Column with hard negatives: passages that resemble an answer but are not one. Can be repeated.",
    ),
    click.option(
        "--label-field",
        metavar="NAME",
        show_default="label",
        help="Column with 1 if the passage answers the query, and 0 if it does not.",
    ),
)
