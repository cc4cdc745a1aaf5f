"""The quality gate of a cutover, which compares the retrieval quality of the new vector with that of the old one."""

from dataclasses import replace

from vecpact.contract.errors import Refused
from vecpact.contract.parameters import format_parameter
from vecpact.data.beir import Labels
from vecpact.evaluation.comparison import Comparison, compare_rankings
from vecpact.index.index import Index
from vecpact.index.migration.removed_sentences import MAX_QUERIES, compare_on_removed_sentences
from vecpact.index.scoring import build_labels_from_texts, score_index
from vecpact.index.state import IndexState

DEFAULT_MAX_DROP = 0.02
_SEARCH_DEPTH = 10
_NO_CUTOVER_NOTE = "Searches still use the old vector. `vecpact migrate finish` abandons the migration."


class GateFailed(Refused):
    """The new vector's nDCG@10 is too far below that of the old vector.

    Attributes:
        comparison: The scores of both vectors.
    """

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison


def run_gate(index: Index, state: IndexState, labels: Labels | None, max_drop: float, progress: bool) -> Comparison:
    """Compare the inactive vector with the active one.

    Args:
        index: The index.
        state: Its state, which has both vectors.
        labels: The labeled queries. If None, queries are built from the stored texts.
        max_drop: The maximum allowed absolute decrease in nDCG@10.
        progress: Show progress bars.

    Returns:
        The comparison, with the active vector as the baseline.

    Raises:
        GateFailed: If nDCG@10 decreases by more than `max_drop`.
        Refused: If `labels` is None and the stored texts cannot distinguish the two models.
    """
    if labels is None:
        comparison = _compare_without_labels(index, state, max_drop, progress)
    else:
        comparison = _compare_on_labels(index, state, labels, progress)

    is_within_limit = -comparison.ndcg.delta <= max_drop  # false for NaN
    if not is_within_limit:
        raise GateFailed(
            f"nDCG@10 would fall from {comparison.ndcg.baseline:.4f} to {comparison.ndcg.value:.4f}, which is more "
            f"than {format_parameter('max_drop', max_drop)} allows. {_NO_CUTOVER_NOTE}",
            comparison,
        )
    return comparison


def _compare_on_labels(index: Index, state: IndexState, labels: Labels, progress: bool) -> Comparison:
    old_vector, new_vector = state.named_vectors
    old_result = score_index(index, labels, named_vector=old_vector, depth=_SEARCH_DEPTH, progress=progress)
    new_result = score_index(index, labels, named_vector=new_vector, depth=_SEARCH_DEPTH, progress=progress)
    return compare_rankings(labels.queries, labels.qrels, old_result.rankings, new_result.rankings)


def _compare_without_labels(index: Index, state: IndexState, max_drop: float, progress: bool) -> Comparison:
    """Compare on sentences that are removed from the stored texts, or failing that, on spans that remain in them."""
    comparison = compare_on_removed_sentences(index.context, state, progress)
    if comparison is not None:
        return comparison

    # A span that remains in its text rewards word overlap, so it can only compare a model with a variant of itself.
    can_gate_fail = max_drop < 1
    if can_gate_fail and not _has_same_model(state):
        raise Refused(
            "the stored texts are too short or too few to show whether the new model is better or worse. "
            f"Pass labeled queries with {format_parameter('queries')}. {_NO_CUTOVER_NOTE}"
        )

    schema = state.schema
    points = index.store.sample_points(schema.text_filter, MAX_QUERIES, schema.text_fields)
    return _compare_on_labels(index, state, build_labels_from_texts(schema, points), progress)


def _has_same_model(state: IndexState) -> bool:
    """Return whether the two vectors differ at most in dimension, runtime, dtype and storage."""
    old_vector, new_vector = state.named_vectors
    return old_vector.contract.is_same_model(replace(new_vector.contract, dimension=old_vector.contract.dimension))
