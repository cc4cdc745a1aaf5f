"""The report on how closely each runtime and dtype reproduces a model's reference vectors."""

import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vecpact.reports.page import (
    COLORS,
    FIGURE_WIDTH_INCHES,
    REFERENCE_LINE_COLOR,
    ReportSection,
    remove_outer_spines,
    write_page,
)
from vecpact.serving.parity import ParityResult, build_parity_table

_MIN_PLOTTED_ERROR = 1e-10  # a logarithmic axis cannot show zero
_MAX_COLUMNS = 2
_ROW_HEIGHT_INCHES = 3.4
_MARKERS = "ox+"


def write_parity_report(path: Path, model: str, results: Sequence[ParityResult]) -> None:
    """Write the worst cosine similarity of each variant, and a plot of its errors, to an HTML file.

    Args:
        path: The file to write.
        model: The model's name, for the title.
        results: One result for each variant that was run. There must be at least one.
    """
    failed_variants = [result.variant for result in results if not result.passed]
    if failed_variants:
        verdict = f"These variants failed the parity check: {', '.join(failed_variants)}."
    else:
        verdict = "Every variant that was run passed the parity check."

    sections = [
        ReportSection(
            "Worst cosine similarity",
            "The reference vectors come from sentence-transformers in float32, with one text in each batch.",
            table=build_parity_table(results),
        ),
        ReportSection(
            "Error by text length",
            "Each marker is one probe text in one kind of batch. Lower is better, and a marker above the dashed "
            "threshold fails. A sudden increase at one length suggests a fault in the position encoding or the "
            "attention window. An increase only in mixed batches suggests a fault in the padding.",
            figure=_plot_errors(results),
        ),
    ]
    write_page(path, f"Parity of {model}", verdict, sections, passed=not failed_variants)


def _plot_errors(results: Sequence[ParityResult]) -> Figure:
    """Return a grid with one plot for each variant. All plots share the y axis of the first."""
    column_count = min(_MAX_COLUMNS, len(results))
    row_count = math.ceil(len(results) / column_count)
    figure = Figure((FIGURE_WIDTH_INCHES, _ROW_HEIGHT_INCHES * row_count), layout="constrained")

    for position, result in enumerate(results, start=1):
        first_axes = figure.axes[0] if figure.axes else None
        _plot_variant_errors(figure.add_subplot(row_count, column_count, position, sharey=first_axes), result)

    handles, labels = figure.axes[-1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_variant_errors(axes: Axes, result: ParityResult) -> None:
    for case, color, marker in zip(result.cases, cycle(COLORS), cycle(_MARKERS)):
        probes = [probe for probe in result.probe_results if probe.case == case]
        token_counts = [probe.token_count for probe in probes]
        errors = [max(1 - probe.cosine, _MIN_PLOTTED_ERROR) for probe in probes]
        axes.plot(token_counts, errors, marker, color=color, fillstyle="none", label=case)

    axes.axhline(1 - result.threshold, color=REFERENCE_LINE_COLOR, linestyle="--", linewidth=1, label="threshold")
    axes.set(title=result.variant, xscale="log", yscale="log", xlabel="tokens", ylabel="1 − cosine similarity")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    remove_outer_spines(axes)
