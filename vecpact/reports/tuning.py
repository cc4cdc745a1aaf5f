"""The report on a tuning run."""

from pathlib import Path

from matplotlib.figure import Figure

from vecpact.pipeline.trainer import TrainingResult
from vecpact.pipeline.tune import TuningResult
from vecpact.reports.comparison import write_comparison_report
from vecpact.reports.page import BLUE, FIGURE_WIDTH_INCHES, ReportSection, remove_outer_spines


def write_tuning_report(path: Path, model: str, result: TuningResult) -> None:
    """Write the comparison with the base model, the training curves and the size of the data set to an HTML file.

    Args:
        path: The file to write.
        model: The base model's name, for the title.
        result: The result of `vecpact.tune`.
    """
    write_comparison_report(
        path,
        f"Tuning {model}",
        result.comparison,
        passed=result.better,
        note=result.note,
        extra_sections=[_build_training_section(result.trained), _build_data_section(result)],
    )


def _build_training_section(training: TrainingResult) -> ReportSection:
    figure = Figure((FIGURE_WIDTH_INCHES, 3), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2, sharex=True)

    loss_axes.plot(range(1, len(training.losses) + 1), training.losses, color=BLUE, linewidth=1)
    loss_axes.set(xlabel="step", ylabel="training loss")
    remove_outer_spines(loss_axes)

    validation_steps = [step for step, _ in training.validation]
    validation_scores = [score for _, score in training.validation]
    score_axes.plot(validation_steps, validation_scores, "o-", color=BLUE)
    score_axes.set(xlabel="step", ylabel="validation nDCG@10")
    remove_outer_spines(score_axes)

    text = (
        f"The tuned model has the weights of step {training.best_step}. Validation searches only a subset of the "
        "corpus, so its scores are higher than those on the test split."
    )
    return ReportSection("Training", text, figure=figure)


def _build_data_section(result: TuningResult) -> ReportSection:
    rows: list[tuple[str, str | int]] = [("", "count"), ("passages", result.prepared.passages)]
    for split, query_count in result.prepared.queries.items():
        rows.append((f"{split} queries", query_count))

    dropped_in_generation = result.generated.dropped if result.generated else {}
    for reason, count in {**dropped_in_generation, **result.prepared.dropped}.items():
        rows.append((f"dropped: {reason}", count))
    return ReportSection("Data", "", table=rows)
