"""Scoring of an index or a model on labeled queries, and the comparison of two scores."""

from pathlib import Path
from tempfile import TemporaryDirectory

from vecpact.api.indexes import IndexSettings, is_index_location, open_index, open_or_create_index
from vecpact.contract.dtypes import AUTO
from vecpact.contract.errors import InputError
from vecpact.data.beir import read_labels
from vecpact.data.sources import Sources
from vecpact.evaluation.comparison import Comparison, compare_rankings
from vecpact.evaluation.metrics import EvaluationResult
from vecpact.index.index import Index
from vecpact.index.scoring import score_index
from vecpact.serving.load_options import LoadOptions


def evaluate(
    target: Index | str | Path,
    data: str | Path,
    split: str = "test",
    *,
    model: str | Path | None = None,
    no_chunk: bool = False,
    progress: bool = False,
    runtime: str = AUTO,
    dtype: str = AUTO,
    dim: int | None = None,
    like: str | Path | None = None,
    contract: str | Path | None = None,
) -> EvaluationResult:
    """Measure the retrieval quality of an index or a model on a data set in BEIR format.

    Args:
        target: An open index, the location of an index, or a model. A model is scored on a temporary index of the
            data set's corpus.jsonl.
        data: The directory of the data set.
        split: The split whose relevance labels are used, which is read from qrels/SPLIT.tsv.
        model: The model that embeds the queries for the index at `target`. By default, its recorded bundle does.
        no_chunk: Store one vector for each document in a temporary index. The index at a location must have been
            created with that setting.
        progress: Show progress bars.
        runtime: The library that runs the model, or "auto".
        dtype: The precision of the model's computation, or "auto".
        dim: Truncate the model's vectors to this dimension.
        like: For a third-party endpoint, the model that it serves.
        contract: For a third-party endpoint, a JSON file with its contract.

    Returns:
        nDCG, recall, MRR and MAP at several depths, and the ranking of each query.

    Raises:
        InputError: If the data set cannot be read, or if a record of its corpus is rejected.
        ContractMismatch: If the index does not accept `model`.
    """
    labels = read_labels(Path(data), split)
    if isinstance(target, Index):
        return score_index(target, labels, progress=progress)

    options = LoadOptions(runtime, dtype, dim, like, contract)
    settings = IndexSettings(chunk_tokens=None) if no_chunk else IndexSettings()
    if model is not None or is_index_location(target, options):
        with open_index(target, model, options) as index:
            index.check_settings(settings)
            return score_index(index, labels, progress=progress)

    corpus = Sources(Path(data) / "corpus.jsonl")
    with TemporaryDirectory() as directory, open_or_create_index(directory, target, settings, options) as index:
        report = index.ingest(corpus, progress=progress)
        if report.rejected:
            raise InputError(
                f"{report.rejected} records of corpus.jsonl were rejected, so the scores would be wrong. Correct those "
                "records, then evaluate again."
            )
        return score_index(index, labels, progress=progress)


def compare(
    baseline: EvaluationResult, evaluation: EvaluationResult, data: str | Path, split: str = "test"
) -> Comparison:
    """Compare two results of `evaluate` query by query.

    Args:
        baseline: The result to compare with.
        evaluation: The result of the new model or index.
        data: The directory of the data set on which both were evaluated.
        split: The split on which both were evaluated.

    Returns:
        The change in each metric with its confidence interval, a verdict, and the queries that got worse.

    Raises:
        InputError: If the data set cannot be read.
    """
    labels = read_labels(Path(data), split)
    return compare_rankings(labels.queries, labels.qrels, baseline.rankings, evaluation.rankings)
