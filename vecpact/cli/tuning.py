"""Commands that fine-tune a model: sdg, prep, train, and tune, which runs all three."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

import vecpact
from vecpact.cli.errors import ExitStatus
from vecpact.cli.option_groups import fields_option_group, local_load_option_group, to_load_keywords
from vecpact.cli.options import NON_NEGATIVE_INT, format_option, json_option
from vecpact.cli.output import print_result
from vecpact.cli.summaries import format_comparison
from vecpact.cli.tuning_options import generation_option_group, label_fields_option_group, training_option_group
from vecpact.serving.load_options import LoadOptions
from vecpact.utils.settings import is_main_process

if TYPE_CHECKING:
    from vecpact.pipeline.sdg.generate import GenerationOptions, GenerationResult
    from vecpact.pipeline.training_config import TrainingOptions
    from vecpact.pipeline.tune import TuningResult

_model_option = click.option(
    "--model",
    required=True,
    metavar="MODEL",
    help="Embedding model to tune: Hugging Face Hub id, checkpoint directory or bundle.",
)

_output_option = click.option(
    "-o",
    "--output",
    required=True,
    metavar="DIR",
    help="Directory to write to. Running the command again with the same inputs resumes from its content.",
)


@click.command()
@click.argument("documents", nargs=-1, required=True, metavar="DOCS...", help="File or directory with documents.")
@_model_option
@_output_option
@generation_option_group
@format_option
@fields_option_group
@local_load_option_group
@json_option
def sdg(
    documents: tuple[str, ...],
    model: str,
    output: str,
    generation_options: GenerationOptions,
    input_format: str | None,
    fields: vecpact.Fields,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Generate synthetic training questions from documents.

    A language model writes questions about each passage and scores them. The output is a data set in BEIR format.
    """
    embedder = vecpact.load(model, **to_load_keywords(load_options))
    options: GenerationOptions = {**generation_options, "format": input_format, "fields": fields}
    result = vecpact.sdg(documents, embedder, output, progress=True, **options)
    print_result(result.to_json(), _format_generation(result), as_json=as_json)


@click.command()
@click.argument(
    "data",
    nargs=-1,
    required=True,
    metavar="DATA...",
    help="Output of `vecpact sdg`, directory in BEIR format, file of pairs or triplets, or NVIDIA's train.json.",
)
@_model_option
@_output_option
@click.option(
    "--negatives", type=NON_NEGATIVE_INT, default=5, metavar="N", help="Number of hard negatives for each query."
)
@click.option(
    "--margin",
    type=click.FloatRange(0, 1),
    default=0.05,
    metavar="X",
    help="A hard negative must score at least this fraction below the query's lowest-scoring positive.",
)
@label_fields_option_group
@local_load_option_group
@json_option
def prep(
    data: tuple[str, ...],
    model: str,
    output: str,
    negatives: int,
    margin: float,
    label_fields: vecpact.LabelFields,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Split labeled data for training, and mine hard negatives.

    A hard negative is a passage that the model ranks highly for a query although it is not labeled as an answer.
    """
    embedder = vecpact.load(model, **to_load_keywords(load_options))
    result = vecpact.prep(
        data, embedder, output, negatives=negatives, margin=margin, label_fields=label_fields, progress=True
    )
    lines = [
        *_format_counts("queries", result.queries),
        f"{result.rows} training pairs from {result.passages} passages; {result.short_of_negatives} queries have fewer "
        "hard negatives than requested",
        *_format_counts("dropped", result.dropped),
    ]
    print_result(result.to_json(), lines, as_json=as_json)


@click.command()
@click.argument("data", help="Output directory of `vecpact prep`.")
@_model_option
@_output_option
@training_option_group
@local_load_option_group
@json_option
def train(
    data: str, model: str, output: str, training_options: TrainingOptions, load_options: LoadOptions, as_json: bool
) -> None:
    """Fine-tune a checkpoint on the output of `vecpact prep`.

    To train in several processes, run: torchrun --nproc-per-node N -m vecpact train ...
    """
    embedder = vecpact.load(model, **to_load_keywords(load_options))
    result = vecpact.train(data, embedder, output, progress=True, **training_options)
    if not is_main_process():
        return

    best_score = dict(result.validation)[result.best_step]
    lines = [
        f"trained for {len(result.losses)} steps; {result.rows_used} of {result.rows} pairs had at least one negative",
        f"saved step {result.best_step} to {result.checkpoint}; its validation nDCG@10 is {best_score:.4f}",
    ]
    print_result(result.to_json(), lines, as_json=as_json)


@click.command()
@click.argument(
    "data",
    nargs=-1,
    required=True,
    metavar="DOCS|DATA...",
    help="Documents as `vecpact sdg` accepts them, or labeled data as `vecpact prep` accepts it.",
)
@_model_option
@_output_option
@generation_option_group
@format_option
@fields_option_group
@label_fields_option_group
@training_option_group
@local_load_option_group
@json_option
def tune(
    data: tuple[str, ...],
    model: str,
    output: str,
    generation_options: GenerationOptions,
    input_format: str | None,
    fields: vecpact.Fields,
    label_fields: vecpact.LabelFields,
    training_options: TrainingOptions,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Fine-tune and export a model, from documents or labeled data.

    This runs sdg if the data has no labels, then prep, train and export, and compares the tuned model with the base
    model on the test split. Exits with 3 unless the tuned model is significantly better.
    """
    from vecpact.reports.tuning import write_tuning_report

    embedder = vecpact.load(model, **to_load_keywords(load_options))
    result = vecpact.tune(
        data,
        embedder,
        output,
        generation={**generation_options, "format": input_format, "fields": fields},
        label_fields=label_fields,
        progress=True,
        **training_options,
    )
    report_path = Path(output) / "report.html"
    write_tuning_report(report_path, embedder.name, result)

    migrate_command = f"vecpact migrate run INDEX --model {shlex.quote(result.bundle)}"
    print_result(
        {**result.to_json(), "report": str(report_path), "migrate": migrate_command},
        _format_tuning(result, report_path, migrate_command),
        as_json=as_json,
    )
    if not result.better:
        raise SystemExit(ExitStatus.REFUSED)


def _format_tuning(result: TuningResult, report_path: Path, migrate_command: str) -> list[str]:
    lines = _format_generation(result.generated) if result.generated else []
    lines += format_comparison(result.comparison)
    if result.note:
        lines.append(result.note)

    lines += [f"report: {report_path}", f"bundle: {result.bundle}"]
    if result.better:
        lines.append(f"to migrate an index to the tuned model, run: {migrate_command}")
    else:
        lines.append("The tuned model is not better than the base model. Keep using the base model.")
    return lines


def _format_generation(result: GenerationResult) -> list[str]:
    return [
        f"generated {result.questions} model-labelled questions about {result.passages} passages",
        *_format_counts("dropped", result.dropped),
        *_format_counts("language model tokens", result.tokens),
    ]


def _format_counts(label: str, counts: Mapping[str, int]) -> list[str]:
    """Return one line with all counts, or no line if there are none."""
    if not counts:
        return []
    formatted_counts = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    return [f"{label}: {formatted_counts}"]
