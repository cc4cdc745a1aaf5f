"""The prep stage: split a data set, and mine hard negatives for its training queries."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors
from vecpact.evaluation.exact_search import rank_documents
from vecpact.evaluation.metrics import Rankings
from vecpact.pipeline.columns import LabelFields
from vecpact.pipeline.dataset import HELD_OUT_SPLITS, SPLITS, RetrievalDataset, read_beir, write_beir, write_jsonl
from vecpact.pipeline.hard_negatives import embed_passages, embed_queries, mine_hard_negatives
from vecpact.pipeline.labeled_data import read_labeled_data
from vecpact.pipeline.splits import assign_splits
from vecpact.pipeline.stage import InputPaths, get_model_key, open_stage, parse_input_paths, read_stage_record
from vecpact.serving.embedder import Embedder
from vecpact.utils.json_files import write_json

_MINED_FILE = "mined.json"


@dataclass(frozen=True)
class PreparationResult:
    """The counts of a `prep` run.

    Attributes:
        passages: The number of passages in the corpus.
        queries: The number of queries in each split.
        rows: The number of training rows: one for each positive of each training query.
        short_of_negatives: The number of training queries that have fewer negatives than requested.
        dropped: The number of removed queries, by reason.
        generated: Whether a language model wrote the queries and the labels.
    """

    passages: int
    queries: dict[str, int]
    rows: int
    short_of_negatives: int
    dropped: dict[str, int]
    generated: bool

    def to_json(self) -> JsonObject:
        """Return the result as the stage file stores it and `vecpact prep --json` prints it."""
        return {
            "passages": self.passages,
            "queries": self.queries,
            "rows": self.rows,
            "short_of_negatives": self.short_of_negatives,
            "dropped": self.dropped,
            "generated": self.generated,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            passages=data["passages"],
            queries=data["queries"],
            rows=data["rows"],
            short_of_negatives=data["short_of_negatives"],
            dropped=data["dropped"],
            generated=data["generated"],
        )


@dataclass(frozen=True)
class PreparedData:
    """The output of `prep`, as later stages read it.

    Attributes:
        dataset: The data set, with all three splits and the hard negatives.
        baseline_rankings: The base model's rankings for the test queries.
    """

    dataset: RetrievalDataset
    baseline_rankings: Rankings


def prep(
    data: InputPaths,
    embedder: Embedder,
    output: str | Path,
    *,
    negatives: int = 5,
    margin: float = 0.05,
    label_fields: LabelFields | None = None,
    progress: bool = False,
) -> PreparationResult:
    """Split labeled data for training, validation and testing, and mine hard negatives.

    Args:
        data: The output of `sdg`, a BEIR directory, files of pairs or triplets, or NVIDIA's train.json.
        embedder: The model that scores the candidate negatives.
        output: The directory for the data set in BEIR's layout, and for train.jsonl. A rerun with the same inputs
            returns the stored result.
        negatives: The number of hard negatives for each training query.
        margin: A negative must score below the query's lowest positive by this fraction of that score.
        label_fields: The columns to read from files of rows.
        progress: Whether to show progress bars.

    Returns:
        The counts of passages, queries and training rows.

    Raises:
        InputError: If the data is invalid or too small, or if `output` belongs to a run with other inputs.
    """
    dataset = _read_input(parse_input_paths(data), label_fields)
    inputs = {
        "data": dataset.compute_hash(),
        "model": get_model_key(embedder),
        "negatives": negatives,
        "margin": margin,
    }
    stage = open_stage(output, "prep", inputs)
    if stage.result:
        return PreparationResult.from_json(stage.result)

    dropped = assign_splits(dataset)
    corpus_vectors = embed_passages(embedder, list(dataset.passages.values()), "document", progress)
    dataset.negatives = _select_negatives(dataset, embedder, corpus_vectors, negatives, margin, progress)
    baseline_rankings = rank_test_queries(dataset, embedder, corpus_vectors, progress)

    write_beir(dataset, stage.directory)
    write_json(stage.directory / _MINED_FILE, {"negatives": dataset.negatives, "baseline": baseline_rankings})
    write_jsonl(stage.directory / "train.jsonl", _iter_training_records(dataset))

    result = PreparationResult(
        passages=len(dataset.passages),
        queries={split: len(dataset.splits[split]) for split in SPLITS},
        rows=sum(len(passage_ids) for passage_ids in dataset.get_positives("train").values()),
        short_of_negatives=sum(1 for passage_ids in dataset.negatives.values() if len(passage_ids) < negatives),
        dropped=dropped,
        generated=dataset.is_generated,
    )
    stage.save_result(result.to_json())
    return result


def read_prepared_data(directory: Path) -> PreparedData:
    """Read the output of `prep`, or raise InputError if `directory` does not contain a complete one."""
    record = read_stage_record(directory)
    if record is None or record.name != "prep" or not record.result:
        raise InputError(
            f"{directory} is not the complete output of `vecpact prep`. Run that command first, or run `vecpact tune`."
        )

    dataset = read_beir(directory)
    mined = json.loads((directory / _MINED_FILE).read_bytes())
    dataset.negatives = mined["negatives"]
    dataset.is_generated = record.result["generated"]
    return PreparedData(dataset, mined["baseline"])


def rank_test_queries(
    dataset: RetrievalDataset, embedder: Embedder, corpus_vectors: Vectors, progress: bool
) -> Rankings:
    """Rank the corpus for each test query. `corpus_vectors` are the vectors of all passages from `embedder`."""
    queries = dataset.get_labels("test").queries
    query_vectors = embed_queries(embedder, queries.values(), progress)
    return rank_documents(queries, query_vectors, list(dataset.passages), corpus_vectors)


def _read_input(paths: Sequence[Path], label_fields: LabelFields | None) -> RetrievalDataset:
    dataset = read_labeled_data(paths, label_fields)
    previous_stage = read_stage_record(paths[0])
    if previous_stage is not None:
        if not previous_stage.result:
            raise InputError(f"{paths[0]} is not complete. Run `vecpact {previous_stage.name}` again.")
        dataset.is_generated = previous_stage.result.get("generated", False)  # only sdg and prep store this key
    return dataset


def _select_negatives(
    dataset: RetrievalDataset,
    embedder: Embedder,
    corpus_vectors: Vectors,
    num_negatives: int,
    relative_margin: float,
    progress: bool,
) -> dict[str, list[str]]:
    """Return the negatives of each training query: those that the data provides, and then mined ones."""
    passage_ids = list(dataset.passages)
    index_by_id = {passage_id: index for index, passage_id in enumerate(passage_ids)}
    canonical_ids = dataset.map_duplicates()
    known_positives = dataset.find_known_positives(canonical_ids)

    mined_indices: list[list[int]] = [[] for _ in known_positives]
    if num_negatives:
        query_vectors = embed_queries(embedder, [dataset.queries[query_id] for query_id in known_positives], progress)
        positive_indices = [[index_by_id[passage_id] for passage_id in ids] for ids in known_positives.values()]
        candidate_indices = [index_by_id[passage_id] for passage_id in _list_candidate_ids(dataset, canonical_ids)]
        mined_indices = mine_hard_negatives(
            query_vectors, corpus_vectors, positive_indices, candidate_indices, num_negatives, relative_margin
        )

    negatives = {}
    for (query_id, positive_ids), indices in zip(known_positives.items(), mined_indices, strict=True):
        provided_ids = [canonical_ids[passage_id] for passage_id in dataset.negatives.get(query_id, ())]
        provided_ids = [passage_id for passage_id in provided_ids if passage_id not in positive_ids]
        mined_ids = [passage_ids[index] for index in indices]
        unique_ids = list(dict.fromkeys(provided_ids + mined_ids))
        negatives[query_id] = unique_ids[: max(num_negatives, len(provided_ids))]
    return negatives


def _list_candidate_ids(dataset: RetrievalDataset, canonical_ids: dict[str, str]) -> list[str]:
    """Return the passages that may be negatives: no duplicates, and none from a held-out document of `sdg`."""
    excluded_ids = set()
    if dataset.is_generated:
        held_out_sources = _find_held_out_sources(dataset)
        for passage_id, passage in dataset.passages.items():
            if passage.source in held_out_sources:
                excluded_ids.add(canonical_ids[passage_id])

    return [
        passage_id
        for passage_id, canonical_id in canonical_ids.items()
        if passage_id == canonical_id and passage_id not in excluded_ids
    ]


def _find_held_out_sources(dataset: RetrievalDataset) -> set[str]:
    sources: set[str] = set()
    for split in HELD_OUT_SPLITS:
        for grades in dataset.splits[split].values():
            sources.update(dataset.passages[passage_id].source for passage_id in grades)
    return sources


def _iter_training_records(dataset: RetrievalDataset) -> Iterator[JsonObject]:
    """Yield the rows of train.jsonl. A query with several positives has one row for each."""
    for query_id, positive_ids in dataset.get_positives("train").items():
        negative_texts = [dataset.passages[passage_id].full_text for passage_id in dataset.negatives[query_id]]
        for positive_id in positive_ids:
            yield {
                "query": dataset.queries[query_id],
                "positive_document": dataset.passages[positive_id].full_text,
                "hard_negatives": negative_texts,
            }
