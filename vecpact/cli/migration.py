"""The `migrate` command and its steps."""

from __future__ import annotations

from pathlib import Path

import click

import vecpact
from vecpact.cli.errors import ExitStatus
from vecpact.cli.option_groups import cluster_option_group, load_option_group, load_option_group_without_dim
from vecpact.cli.options import (
    MODEL_HELP,
    POSITIVE_FLOAT,
    index_argument,
    json_option,
    report_option,
    split_option,
    storage_option,
)
from vecpact.cli.output import print_result
from vecpact.contract.json_types import JsonObject
from vecpact.serving.load_options import LoadOptions

_target_model_option = click.option(
    "--model",
    metavar="MODEL",
    show_default="the bundle recorded in the index",
    help=f"Model to migrate to: {MODEL_HELP}",
)

_models_option = click.option(
    "--model",
    "models",
    multiple=True,
    metavar="MODEL",
    show_default="the bundles recorded in the index",
    help="The old or the new model, if its recorded bundle is not on this host. Can be repeated.",
)

_queries_option = click.option(
    "--queries",
    metavar="BEIR_DIR",
    show_default="excerpts of the stored texts",
    help="Directory with labeled queries in BEIR format, on which retrieval quality is scored.",
)


@click.group()
def migrate() -> None:
    """Change the model, dimension, dtype or storage of a live index.

    A migration adds a second named vector to each point. `run` computes it, `cutover` switches searches to it, and
    `finish` drops the old one. Each step can be interrupted and run again.
    """


@migrate.command()
@index_argument
@_target_model_option
@storage_option
@load_option_group
@click.option(
    "--widths", "score_dimensions", is_flag=True, help="Also measure nDCG@10 at each smaller dimension, on a sample."
)
@_queries_option
@split_option
@json_option
def plan(
    location: str,
    model: str | None,
    storage: str | None,
    load_options: LoadOptions,
    score_dimensions: bool,
    queries: str | None,
    split: str,
    as_json: bool,
) -> None:
    """Estimate the time and space of a migration.

    Nothing is written. Exits with 3 if something blocks the migration.
    """
    from vecpact.api.indexes import load_migration_target
    from vecpact.cli.migration_summaries import format_dimension_scores, format_plan

    result: JsonObject = {}
    lines: list[str] = []
    is_blocked = False
    with vecpact.Index.open(location) as index:
        migration = vecpact.Migration(index, progress=True)
        embedder = load_migration_target(index.states.state, model, load_options)

        has_target = bool(embedder or load_options.dim or storage)
        if has_target or not score_dimensions:
            migration_plan = migration.plan(embedder, dim=load_options.dim, storage=storage)
            is_blocked = bool(migration_plan.blockers)
            result |= migration_plan.to_json()
            lines += format_plan(migration_plan)

        if score_dimensions:
            scores = migration.widths(embedder, queries, split)
            result["widths"] = [score.to_json() for score in scores]
            lines += format_dimension_scores(scores)

    print_result(result, lines, as_json=as_json)
    if is_blocked:
        raise SystemExit(ExitStatus.REFUSED)


@migrate.command()
@index_argument
@_target_model_option
@storage_option
@load_option_group
@click.option(
    "--max-rate",
    type=POSITIVE_FLOAT,
    metavar="N",
    show_default="no limit",
    help="Maximum number of points to backfill per second.",
)
@click.option("--follow", is_flag=True, help="Keep backfilling newly written points until the migration is finished.")
@cluster_option_group
@json_option
def run(
    location: str,
    model: str | None,
    storage: str | None,
    load_options: LoadOptions,
    max_rate: float | None,
    follow: bool,
    cluster: vecpact.Cluster | None,
    as_json: bool,
) -> None:
    """Start or resume the backfill of the new vector.

    Searches continue to use the old vector until the cutover.
    """
    from vecpact.api.indexes import load_migration_target
    from vecpact.cli.migration_summaries import format_backfill

    with vecpact.Index.open(location) as index:
        migration = vecpact.Migration(index, progress=True)
        embedder = load_migration_target(index.states.state, model, load_options)
        result = migration.run(
            embedder, dim=load_options.dim, storage=storage, max_rate=max_rate, follow=follow, cluster=cluster
        )
        phase = index.states.state.phase

    print_result({**result.to_json(), "phase": phase.value}, format_backfill(result, phase), as_json=as_json)


@migrate.command()
@index_argument
@json_option
def status(location: str, as_json: bool) -> None:
    """Show the phase and progress of a migration.

    The output also says whether clients still write points that lack one of the two vectors.
    """
    from vecpact.cli.migration_summaries import format_status

    with vecpact.Index.open(location) as index:
        migration_status = vecpact.Migration(index, progress=True).status()
    print_result(migration_status.to_json(), format_status(migration_status), as_json=as_json)


@migrate.command()
@index_argument
@_queries_option
@split_option
@click.option("--max-drop", type=float, default=0.02, metavar="X", help="Maximum allowed absolute decrease in nDCG@10.")
@click.option("--force", is_flag=True, help="Skip the comparison of retrieval quality. All other checks still apply.")
@report_option
@_models_option
@load_option_group_without_dim
@json_option
def cutover(
    location: str,
    queries: str | None,
    split: str,
    max_drop: float,
    force: bool,
    report_path: Path | None,
    models: tuple[str, ...],
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Switch searches to the new vector.

    Exits with 3 if the backfill is incomplete, or if nDCG@10 would decrease by more than --max-drop.
    """
    from vecpact.api.indexes import open_index_with_models
    from vecpact.cli.migration_summaries import format_cutover
    from vecpact.index.migration.gate import GateFailed

    gate_error = None
    with open_index_with_models(location, models, load_options) as index:
        migration = vecpact.Migration(index, progress=True)
        try:
            comparison = migration.cutover(queries=queries, split=split, max_drop=max_drop, force=force)
        except GateFailed as error:  # raised again below, after its comparison has been printed
            comparison = error.comparison
            gate_error = error
        contract = index.contract

    is_switched = gate_error is None
    note = "" if queries else "The queries are excerpts of the stored texts."
    if report_path and comparison:
        from vecpact.reports.comparison import write_comparison_report

        write_comparison_report(report_path, f"Cutover of {location}", comparison, passed=is_switched, note=note)

    print_result(
        {"switched": is_switched, "active": contract.fingerprint, "gate": comparison.to_json() if comparison else None},
        format_cutover(comparison, note, contract if is_switched else None),
        as_json=as_json,
    )
    if gate_error is not None:
        raise gate_error


@migrate.command()
@index_argument
@_models_option
@load_option_group_without_dim
@json_option
def rollback(location: str, models: tuple[str, ...], load_options: LoadOptions, as_json: bool) -> None:
    """Switch searches back to the old vector."""
    from vecpact.api.indexes import open_index_with_models
    from vecpact.cli.migration_summaries import format_rollback

    with open_index_with_models(location, models, load_options) as index:
        vecpact.Migration(index, progress=True).rollback()
        contract = index.contract
    print_result({"active": contract.fingerprint}, format_rollback(contract), as_json=as_json)


@migrate.command()
@index_argument
@click.option(
    "--yes", "is_confirmed", is_flag=True, help="Confirm that the inactive vector is dropped. This cannot be undone."
)
@_models_option
@load_option_group_without_dim
@json_option
def finish(
    location: str, is_confirmed: bool, models: tuple[str, ...], load_options: LoadOptions, as_json: bool
) -> None:
    """End a migration by dropping the inactive vector.

    After a cutover, this drops the old vector. Before a cutover or after a rollback, it drops the new vector, which
    abandons the migration.
    """
    from vecpact.api.indexes import open_index_with_models
    from vecpact.cli.migration_summaries import format_drop_warning

    with open_index_with_models(location, models, load_options) as index:
        state = index.states.state
        if state.inactive and not is_confirmed:
            raise click.UsageError(
                format_drop_warning(state.inactive.contract, state.phase, index.store.count_points())
            )
        dropped_vector = vecpact.Migration(index, progress=True).finish()
        contract = index.contract

    if dropped_vector is None:
        print_result(
            {"active": contract.fingerprint, "dropped": None}, ["no migration is in progress"], as_json=as_json
        )
        return
    dropped_contract = dropped_vector.contract
    print_result(
        {"active": contract.fingerprint, "dropped": dropped_contract.fingerprint},
        [
            f"dropped the vector of contract {dropped_contract.short_fingerprint}; "
            f"the index has contract {contract.short_fingerprint}"
        ],
        as_json=as_json,
    )
