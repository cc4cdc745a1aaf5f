"""All stages in sequence: from documents or labeled data to a verified bundle and its comparison with the base."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.evaluation.comparison import Comparison, Verdict, compare_rankings
from vecpact.exporter.export import export
from vecpact.pipeline.base_model import require_trainable_bundle
from vecpact.pipeline.columns import LabelFields
from vecpact.pipeline.hard_negatives import embed_passages
from vecpact.pipeline.labeled_data import NotLabeledError, read_labeled_data
from vecpact.pipeline.prepare import PreparationResult, prep, rank_test_queries, read_prepared_data
from vecpact.pipeline.sdg.generate import GenerationOptions, GenerationResult, sdg
from vecpact.pipeline.stage import (
    InputPaths,
    check_output_outside_inputs,
    get_model_key,
    open_stage,
    parse_input_paths,
)
from vecpact.pipeline.trainer import TrainingResult, train
from vecpact.pipeline.training_config import TrainingOptions, build_training_config
from vecpact.serving.bundle import is_bundle_directory
from vecpact.serving.embedder import Embedder
from vecpact.serving.loading import load_matching_contract
from vecpact.utils.settings import get_process_count

# The subdirectories of the output directory.
_SDG_DIRECTORY = "sdg"
_DATA_DIRECTORY = "data"
_TRAIN_DIRECTORY = "train"
_TEST_DIRECTORY = "test"
_BUNDLE_DIRECTORY = "bundle"


@dataclass(frozen=True)
class TuningResult:
    """The outcome of a `tune` run.

    Attributes:
        bundle: The directory of the tuned model's bundle.
        comparison: The tuned model compared with the base model on the test split.
        generated: The result of `sdg`, or None if the data was labeled.
        prepared: The result of `prep`.
        trained: The result of `train`.
    """

    bundle: str
    comparison: Comparison
    generated: GenerationResult | None
    prepared: PreparationResult
    trained: TrainingResult

    @property
    def better(self) -> bool:
        """Whether the tuned model's nDCG@10 is significantly higher than the base model's."""
        return self.comparison.verdict == Verdict.BETTER

    @property
    def note(self) -> str:
        """A caveat to show with the comparison if a language model wrote the test queries, or an empty string."""
        if self.prepared.generated:
            return "These scores were measured on model-labelled questions, not on queries from users."
        return ""

    def to_json(self) -> JsonObject:
        """Return the result as `vecpact tune --json` prints it."""
        return {
            "better": self.better,
            "model_labelled": self.prepared.generated,
            "bundle": self.bundle,
            "comparison": self.comparison.to_json(),
        }


def tune(
    data: InputPaths,
    embedder: Embedder,
    output: str | Path,
    *,
    generation: GenerationOptions | None = None,
    label_fields: LabelFields | None = None,
    progress: bool = False,
    **options: Unpack[TrainingOptions],
) -> TuningResult:
    """Run `sdg` if the data has no labels, then `prep`, `train` and `export`, and evaluate the tuned model.

    Args:
        data: Documents, or labeled data in any format that `prep` reads.
        embedder: The base model. It must be a local model whose checkpoint still exists.
        output: The directory for `bundle` and the output of each stage. A rerun with the same inputs resumes in it.
        generation: The options for `sdg`.
        label_fields: The columns to read from labeled rows.
        progress: Whether to show progress bars.
        **options: The options for `train`.

    Returns:
        The bundle's path, its comparison with the base model, and the result of each stage.

    Raises:
        InputError: If the data or an option is invalid, if `output` is inside the data or belongs to a run with
            other inputs, or if torchrun started several processes.
        VecpactError: If the extra `train` is not installed, or if a stage fails.
    """
    config = build_training_config(options)
    require_trainable_bundle(embedder)
    directory = Path(output)
    paths = parse_input_paths(data)
    if get_process_count() > 1:
        raise InputError(
            "only `vecpact train` runs under torchrun. Run `vecpact sdg` and `vecpact prep` first, each in one process."
        )
    check_output_outside_inputs(output, paths)
    open_stage(directory, "tune", {"model": get_model_key(embedder)})  # rejects the directory of another model

    generated = None
    if not _is_labeled_data(paths, label_fields):
        generated = sdg(paths, embedder, directory / _SDG_DIRECTORY, progress=progress, **(generation or {}))
        paths = [directory / _SDG_DIRECTORY]

    data_directory = directory / _DATA_DIRECTORY
    prepared = prep(
        paths, embedder, data_directory, negatives=config.negatives, label_fields=label_fields, progress=progress
    )
    trained = train(data_directory, embedder, directory / _TRAIN_DIRECTORY, progress=progress, **options)
    comparison = _export_and_compare(embedder, trained, directory, progress)
    return TuningResult(str(directory / _BUNDLE_DIRECTORY), comparison, generated, prepared, trained)


def _is_labeled_data(paths: Sequence[Path], label_fields: LabelFields | None) -> bool:
    try:
        read_labeled_data(paths, label_fields)
    except NotLabeledError:
        return False
    return True


def _export_and_compare(base: Embedder, trained: TrainingResult, directory: Path, progress: bool) -> Comparison:
    """Export the tuned checkpoint, and compare the bundle with the base model on the test split."""
    stage = open_stage(directory / _TEST_DIRECTORY, "test", {"training": [trained.losses, trained.best_step]})
    prepared = read_prepared_data(directory / _DATA_DIRECTORY)
    dataset = prepared.dataset

    rankings = stage.result
    if rankings is None or not is_bundle_directory(directory / _BUNDLE_DIRECTORY):
        bundle = export(
            Path(trained.checkpoint).resolve(),
            directory / _BUNDLE_DIRECTORY,
            query_prompt=base.preprocessor.get_prompt("query"),
            document_prompt=base.preprocessor.get_prompt("document"),
            force=True,
        )
        tuned = load_matching_contract(bundle, [base.contract])
        corpus_vectors = embed_passages(tuned, list(dataset.passages.values()), "document", progress)
        rankings = rank_test_queries(dataset, tuned, corpus_vectors, progress)
        stage.save_result(rankings)

    labels = dataset.get_labels("test")
    return compare_rankings(labels.queries, labels.qrels, prepared.baseline_rankings, rankings)
