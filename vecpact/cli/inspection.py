"""Commands that only read: info, diff, verify, eval and doctor."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import vecpact
from vecpact.cli.errors import ExitStatus
from vecpact.cli.option_groups import load_option_group, load_option_group_without_dim, to_load_keywords
from vecpact.cli.options import (
    MODEL_HELP,
    index_model_option,
    json_option,
    no_chunk_option,
    report_option,
    split_option,
)
from vecpact.cli.output import format_table, print_result
from vecpact.cli.summaries import format_comparison, format_info
from vecpact.contract.json_types import JsonObject
from vecpact.serving.load_options import LoadOptions

if TYPE_CHECKING:
    from vecpact.evaluation.comparison import Comparison
    from vecpact.evaluation.metrics import EvaluationResult

_TARGET_HELP = "Index directory or collection URL, or a model: Hub id, checkpoint directory, bundle or endpoint URL."
_METRIC_NAMES = ("nDCG", "Recall", "MRR", "MAP")


@click.command()
@click.argument("target", metavar="INDEX|MODEL", help=_TARGET_HELP)
@load_option_group
@json_option
def info(target: str, load_options: LoadOptions, as_json: bool) -> None:
    """Show the contract and settings of an index or a model.

    A model's contract has the runtime and dtype that this host would use.
    """
    description = vecpact.info(target, **to_load_keywords(load_options))
    print_result(description, format_info(description), as_json=as_json)


@click.command()
@click.argument("expected", metavar="A", help="Index or model whose contract is the expected one.")
@click.argument("actual", metavar="B", help="Index or model to compare with A.")
@load_option_group_without_dim
@json_option
def diff(expected: str, actual: str, load_options: LoadOptions, as_json: bool) -> None:
    """Compare the contracts of two models or indexes.

    Exits with 3 if they differ.
    """
    differences = vecpact.diff(
        expected,
        actual,
        load_options.runtime,
        load_options.dtype,
        like=load_options.like,
        contract=load_options.contract,
    )
    heading = f"the contract of {actual} differs from that of {expected}:" if differences else "the contracts are equal"
    print_result(
        {"equal": not differences, "differences": [difference.to_json() for difference in differences]},
        [heading, *(str(difference) for difference in differences)],
        as_json=as_json,
    )
    if differences:
        raise SystemExit(ExitStatus.REFUSED)


@click.command()
@click.argument("model", help=MODEL_HELP)
@click.option(
    "--against",
    metavar="BUNDLE|INDEX",
    show_default="the model's own reference vectors",
    help="Bundle or index whose contract and reference vectors the model must match.",
)
@report_option
@load_option_group
@json_option
def verify(model: str, against: str | None, report_path: Path | None, load_options: LoadOptions, as_json: bool) -> None:
    """Check that a model reproduces its reference vectors on this host.

    The model's file hashes, and the token ids and vectors of its probe texts, are compared with the recorded ones.
    With --against INDEX, this is a read-only check before a deployment: it exits with 0 if the index accepts or has
    certified the model's contract, with 3 if it refuses the model, and with 1 if it cannot be reached.
    """
    from vecpact.serving.parity import build_parity_table

    results = vecpact.verify(model, against, **to_load_keywords(load_options))
    notes = []
    for result in results:
        notes += result.notes
    measured_results = [result for result in results if result.cases]  # none for a variant that this host cannot run
    failed_results = [result for result in measured_results if not result.passed]

    if report_path and measured_results:
        from vecpact.reports.parity import write_parity_report

        write_parity_report(report_path, model, measured_results)

    table_lines = format_table(build_parity_table(measured_results)) if measured_results else []
    print_result(
        {"passed": not failed_results, "variants": [result.to_json() for result in measured_results], "notes": notes},
        [*table_lines, *notes],
        as_json=as_json,
    )
    if failed_results:
        raise failed_results[0].build_error()


@click.command("eval")
@click.argument("target", metavar="INDEX|MODEL", help=_TARGET_HELP)
@click.argument(
    "data", metavar="BEIR_DIR", help="Data set in BEIR format: queries.jsonl, qrels/ and, for a model, corpus.jsonl."
)
@split_option
@click.option(
    "--baseline",
    metavar="INDEX|MODEL",
    show_default="none",
    help="Also score this index or model, and compare the two query by query. It is loaded with the default runtime, "
    "dtype and dimension.",
)
@report_option
@no_chunk_option
@index_model_option
@load_option_group
@json_option
def evaluate(
    target: str,
    data: str,
    split: str,
    baseline: str | None,
    report_path: Path | None,
    no_chunk: bool,
    model: str | None,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Measure retrieval quality on labeled queries.

    A model is scored on a temporary index of the data set's corpus.
    """
    if report_path and not baseline:
        raise click.UsageError("--report requires --baseline, because the report shows a comparison")

    baseline_result = vecpact.evaluate(baseline, data, split, no_chunk=no_chunk, progress=True) if baseline else None
    result = vecpact.evaluate(
        target, data, split, model=model, no_chunk=no_chunk, progress=True, **to_load_keywords(load_options)
    )
    json_result = result.to_json()
    lines = _format_metrics(result)

    if baseline_result is not None:
        comparison = vecpact.compare(baseline_result, result, data, split)
        json_result |= {"baseline": {"metrics": baseline_result.metrics}, "comparison": comparison.to_json()}
        lines += ["", *format_comparison(comparison)]
        if report_path:
            _write_evaluation_report(report_path, f"{target} compared with {baseline}", comparison)
    print_result(json_result, lines, as_json=as_json)


def _format_metrics(result: EvaluationResult) -> list[str]:
    from vecpact.evaluation.metrics import DEPTHS

    rows: list[Sequence[str]] = [[f"{result.queries} queries", *(f"@{depth}" for depth in DEPTHS)]]
    for name in _METRIC_NAMES:
        values = [result.metrics[f"{name.lower()}@{depth}"] for depth in DEPTHS]
        rows.append([name, *(f"{value:.4f}" for value in values)])
    return format_table(rows)


def _write_evaluation_report(path: Path, title: str, comparison: Comparison) -> None:
    from vecpact.evaluation.comparison import Verdict
    from vecpact.reports.comparison import write_comparison_report

    write_comparison_report(path, title, comparison, passed=comparison.verdict is not Verdict.WORSE)


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Show which devices, extras and runtimes work on this host."""
    diagnosis = vecpact.doctor()
    print_result(diagnosis, _format_diagnosis(diagnosis), as_json=as_json)


def _format_diagnosis(diagnosis: JsonObject) -> list[str]:
    rows = [(key, diagnosis[key] or "none") for key in ("vecpact", "python", "cpu", "gpu")]
    for name, extra in diagnosis["extras"].items():
        status = f"missing packages: {', '.join(extra['missing'])}" if extra["missing"] else "installed"
        rows.append((f"extra {name}", status))
    for name, runtime in diagnosis["runtimes"].items():
        status = "available" if runtime["works"] else "unavailable"
        rows.append((f"runtime {name}", f"{status}: {runtime['detail']}"))
    rows.append(("default runtime", diagnosis["auto"] or "none; install one with `pip install 'vecpact[cpu]'`"))
    return format_table(rows)
