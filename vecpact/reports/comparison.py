"""The report that compares the retrieval quality of two models or indexes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vecpact.evaluation.comparison import Comparison
from vecpact.reports.page import (
    BLUE,
    FIGURE_WIDTH_INCHES,
    REFERENCE_LINE_COLOR,
    VERMILION,
    ReportSection,
    remove_outer_spines,
    write_page,
)

_MAX_LISTED_QUERIES = 100
_MAX_QUERY_CHARACTERS = 300


def write_comparison_report(
    path: Path,
    title: str,
    comparison: Comparison,
    *,
    passed: bool,
    note: str = "",
    extra_sections: Sequence[ReportSection] = (),
) -> None:
    """Write the change of each metric, and the queries that got worse, to an HTML file.

    Args:
        path: The file to write.
        title: The page's title.
        comparison: The comparison of the new rankings with the baseline.
        passed: Whether to style the verdict as a success or as a failure.
        note: A sentence to append to the verdict.
        extra_sections: Sections to insert between the metrics and the list of queries.
    """
    ndcg = comparison.ndcg
    verdict = f"nDCG@10 changed from {ndcg.baseline:.4f} to {ndcg.value:.4f}: {comparison.verdict}. {note}"
    sections = [_build_metrics_section(comparison), *extra_sections, _build_regressions_section(comparison)]
    write_page(path, title, verdict, sections, passed=passed)


def _build_metrics_section(comparison: Comparison) -> ReportSection:
    figure = Figure((FIGURE_WIDTH_INCHES, 3), layout="constrained")
    metric_axes, query_axes = figure.subplots(1, 2)
    _plot_metric_deltas(metric_axes, comparison)
    _plot_query_deltas(query_axes, comparison)

    text = (
        "The baseline and the new model were scored on the same queries. Each interval is a 95% bootstrap confidence "
        "interval over the queries; if it contains zero, the change is not statistically significant. "
        f"{comparison.agreement:.0%} of the baseline's top 10 results are also in the new top 10."
    )
    return ReportSection("Change in each metric", text, comparison.to_table_rows(), figure)


def _build_regressions_section(comparison: Comparison) -> ReportSection:
    heading = "Queries that got worse"
    text = f"{len(comparison.worse)} queries got worse and {comparison.better} got better."
    if not comparison.worse:
        return ReportSection(heading, text)

    rows = [["query", "id", "baseline", "new"]]
    for query in comparison.worse[:_MAX_LISTED_QUERIES]:
        rows.append([query.text[:_MAX_QUERY_CHARACTERS], query.id, f"{query.baseline:.3f}", f"{query.value:.3f}"])
    return ReportSection(heading, f"{text} The table lists those with the largest decrease in nDCG@10.", rows)


def _plot_metric_deltas(axes: Axes, comparison: Comparison) -> None:
    """Plot each metric's mean change as a point on its confidence interval, with the first metric on top."""
    metric_count = len(comparison.changes)
    for row, change in enumerate(comparison.changes.values()):
        axes.plot([change.low, change.high], [row, row], color=BLUE, linewidth=2)
        axes.plot(change.delta, row, "o", color=BLUE)

    axes.axvline(0, color=REFERENCE_LINE_COLOR, linestyle="--", linewidth=1)
    axes.set_yticks(range(metric_count), list(comparison.changes))
    axes.set(xlabel="mean change with 95% confidence interval", ylim=(metric_count - 0.5, -0.5))
    remove_outer_spines(axes)


def _plot_query_deltas(axes: Axes, comparison: Comparison) -> None:
    deltas = np.sort(comparison.deltas)
    axes.stairs(np.minimum(deltas, 0), fill=True, color=VERMILION, label="worse")
    axes.stairs(np.maximum(deltas, 0), fill=True, color=BLUE, label="better")

    axes.axhline(0, color=REFERENCE_LINE_COLOR, linewidth=1)
    axes.set(xlabel="queries, sorted by change", ylabel="change in nDCG@10")
    axes.legend(frameon=False, loc="upper left")
    remove_outer_spines(axes)
