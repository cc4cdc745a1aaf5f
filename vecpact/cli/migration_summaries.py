"""Text forms of the results of the `migrate` steps.

This module imports the index library, so each command imports it inside its body.
"""

from collections.abc import Sequence
from datetime import timedelta

from vecpact.cli.output import format_size, format_table, shorten_fingerprint
from vecpact.cli.summaries import format_comparison
from vecpact.contract.fingerprint import Contract
from vecpact.evaluation.comparison import Comparison
from vecpact.index.migration.backfill import BackfillMethod, BackfillResult
from vecpact.index.migration.dimension_scores import DimensionScore
from vecpact.index.migration.plan import MigrationPlan
from vecpact.index.migration.status import MigrationStatus
from vecpact.index.state import Phase

_NEXT_STEP_BY_PHASE = {
    Phase.IDLE: "none; no migration is in progress",
    Phase.BACKFILLING: "vecpact migrate cutover INDEX",
    Phase.CUT_OVER: "vecpact migrate finish INDEX --yes, or vecpact migrate rollback INDEX",
    Phase.ROLLED_BACK: "vecpact migrate cutover INDEX, or vecpact migrate finish INDEX --yes to abandon the migration",
    Phase.FINISHING: "vecpact migrate finish INDEX --yes",
}
_BAR_CHARACTER = "█"
_EMPTY_BAR_CHARACTER = "░"
_PROGRESS_BAR_WIDTH = 20
_SCORE_BAR_WIDTH = 40


def format_plan(plan: MigrationPlan) -> list[str]:
    """Return the target contract, the estimated cost, and anything that blocks the migration."""
    method = "derived from the stored vectors" if plan.method is BackfillMethod.DERIVE else "re-embedded"
    return [
        f"target: contract {shorten_fingerprint(plan.fingerprint)}, stored as {plan.storage}",
        *(str(difference) for difference in plan.differences),
        f"{plan.points} points will be {method}; estimated time: {timedelta(seconds=round(plan.seconds))}",
        f"the new vectors need {format_size(plan.bytes_added)}; `finish` frees {format_size(plan.bytes_freed)}",
        *(f"blocked: {blocker}" for blocker in plan.blockers),
    ]


def format_dimension_scores(scores: Sequence[DimensionScore]) -> list[str]:
    """Return a table of the storage size and retrieval quality at each dimension."""
    rows: list[Sequence[object]] = [("dimension", "size", "nDCG@10", "(measured on a sample)")]
    for score in scores:
        bar = _BAR_CHARACTER * round(_SCORE_BAR_WIDTH * score.ndcg)
        rows.append((score.dimension, format_size(score.bytes), f"{score.ndcg:.4f}", bar))
    return format_table(rows)


def format_backfill(result: BackfillResult, phase: Phase) -> list[str]:
    """Return the counts of a backfill and the next step."""
    next_step = _NEXT_STEP_BY_PHASE[phase]
    if result.left:
        next_step = "vecpact migrate plan INDEX, which reports what blocks the remaining points"
    return [
        f"{result.derived} points derived from stored vectors, {result.embedded} re-embedded, {result.left} remaining",
        f"next step: {next_step}",
    ]


def format_status(status: MigrationStatus) -> list[str]:
    """Return a table with the phase, the progress of each named vector, and the next step."""
    rows: list[tuple[str, object]] = [
        ("phase", status.phase),
        ("points", status.points),
        ("active vector", _format_progress(status.active, status.without_active, status.points)),
    ]
    if status.inactive:
        rows.append(("inactive vector", _format_progress(status.inactive, status.without_inactive, status.points)))
        rows.append(("writes that lack a vector", _format_incomplete_writes(status)))

    is_new_vector_inactive = status.phase in (Phase.BACKFILLING, Phase.ROLLED_BACK)
    needs_backfill = status.without_active or (is_new_vector_inactive and status.without_inactive)
    rows.append(("next step", "vecpact migrate run INDEX" if needs_backfill else _NEXT_STEP_BY_PHASE[status.phase]))
    return format_table(rows)


def format_cutover(comparison: Comparison | None, note: str, new_contract: Contract | None) -> list[str]:
    """Return the outcome of a cutover.

    Args:
        comparison: The result of the quality gate, or None if the gate did not run.
        note: A sentence about the gate's queries, or an empty string.
        new_contract: The contract that became active, or None if the gate refused the cutover.
    """
    lines = []
    if comparison is not None:
        lines += format_comparison(comparison)
        if note:
            lines.append(note)
    if new_contract is not None:
        lines.append(f"switched searches to contract {new_contract.short_fingerprint}")
        lines.append(f"next step: {_NEXT_STEP_BY_PHASE[Phase.CUT_OVER]}")
    return lines


def format_rollback(contract: Contract) -> list[str]:
    """Return the contract that is active again, and the next step."""
    return [
        f"rolled back to contract {contract.short_fingerprint}",
        f"next step: {_NEXT_STEP_BY_PHASE[Phase.ROLLED_BACK]}",
    ]


def format_drop_warning(inactive_contract: Contract, phase: Phase, point_count: int) -> str:
    """Return the message that asks the user to confirm `migrate finish`."""
    if phase is Phase.CUT_OVER:
        vector = "old vector"
    elif phase is Phase.FINISHING:
        vector = "inactive vector"
    else:
        vector = "new vector"
    return (
        f"this permanently drops the {vector} (contract {inactive_contract.short_fingerprint}) from up to "
        f"{point_count} points. Pass --yes to confirm."
    )


def _format_progress(fingerprint: str, missing_count: int, point_count: int) -> str:
    completed_fraction = 1 - missing_count / max(point_count, 1)
    bar = _BAR_CHARACTER * int(_PROGRESS_BAR_WIDTH * completed_fraction)
    padded_bar = bar.ljust(_PROGRESS_BAR_WIDTH, _EMPTY_BAR_CHARACTER)
    return f"{shorten_fingerprint(fingerprint)}  {padded_bar}  missing from {missing_count} points"


def _format_incomplete_writes(status: MigrationStatus) -> str:
    description = "still arriving" if status.arriving else "none observed"
    if status.late_write:
        description += f"; the backfill last found one at {status.late_write}"
    return description
