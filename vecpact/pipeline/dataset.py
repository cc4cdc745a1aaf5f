"""A retrieval data set in memory, and its files in BEIR's layout."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.json_types import JsonObject
from vecpact.data.beir import Labels, Qrels, read_labels
from vecpact.data.documents import SourceDocument
from vecpact.data.sources import Sources
from vecpact.serving.preprocessing import join_title_and_text
from vecpact.utils.filesystem import write_atomically

SPLITS = ("train", "dev", "test")
HELD_OUT_SPLITS = ("dev", "test")
SPLIT_BY_ALIAS = {"train": "train", "dev": "dev", "test": "test", "val": "dev", "valid": "dev", "validation": "dev"}


@dataclass(frozen=True, slots=True)
class Passage:
    """A text that a query can retrieve.

    Attributes:
        text: The text.
        title: The title, which is embedded together with the text.
        source: The id of the document that the passage is a chunk of, if any.
    """

    text: str
    title: str = ""
    source: str = ""

    @property
    def full_text(self) -> str:
        """The title followed by the text."""
        return join_title_and_text(self.title, self.text)

    def to_json(self) -> list[str]:
        """Return the form in which a passage is hashed. Passage ids and stage inputs depend on it."""
        return [self.text, self.title, self.source]


@dataclass
class RetrievalDataset:
    """Passages, queries and relevance judgments.

    Attributes:
        passages: The corpus, by passage id.
        queries: The text of each query, by query id.
        splits: The judgments of each split.
        negatives: The ids of each query's hard negatives, hardest first.
        is_generated: Whether a language model wrote the queries and the judgments.
    """

    passages: dict[str, Passage] = field(default_factory=dict)
    queries: dict[str, str] = field(default_factory=dict)
    splits: dict[str, Qrels] = field(default_factory=dict)
    negatives: dict[str, list[str]] = field(default_factory=dict)
    is_generated: bool = False

    def get_labels(self, split: str) -> Labels:
        """Return the queries and judgments of one split."""
        qrels = self.splits[split]
        return Labels({query_id: self.queries[query_id] for query_id in qrels}, qrels)

    def get_positives(self, split: str) -> dict[str, list[str]]:
        """Return the ids of the relevant passages for each query of one split."""
        return {
            query_id: [passage_id for passage_id, grade in grades.items() if grade > 0]
            for query_id, grades in self.splits[split].items()
        }

    def map_duplicates(self) -> dict[str, str]:
        """Map each passage id to its canonical id: that of the first passage with the same normalized text."""
        first_id_by_text: dict[str, str] = {}
        canonical_ids = {}
        for passage_id, passage in self.passages.items():
            canonical_ids[passage_id] = first_id_by_text.setdefault(normalize_text(passage.full_text), passage_id)
        return canonical_ids

    def find_known_positives(self, canonical_ids: dict[str, str]) -> dict[str, set[str]]:
        """Return, for each training query, the positives of all training queries with the same normalized text.

        Args:
            canonical_ids: The result of `map_duplicates`. The returned ids are canonical.
        """
        positives_by_text: dict[str, set[str]] = {}
        known_positives = {}
        for query_id, passage_ids in self.get_positives("train").items():
            shared_positives = positives_by_text.setdefault(normalize_text(self.queries[query_id]), set())
            shared_positives.update(canonical_ids[passage_id] for passage_id in passage_ids)
            known_positives[query_id] = shared_positives
        return known_positives

    def compute_hash(self) -> str:
        """Return the hash that identifies this data set in a stage's inputs."""
        return hash_json(
            {
                "passages": serialize_passages(self.passages),
                "queries": self.queries,
                "splits": self.splits,
                "negatives": self.negatives,
                "generated": self.is_generated,
            }
        )


def serialize_passages(passages: dict[str, Passage]) -> JsonObject:
    """Return the form in which a corpus is hashed."""
    return {passage_id: passage.to_json() for passage_id, passage in passages.items()}


def read_beir(directory: Path) -> RetrievalDataset:
    """Read the corpus and all training, validation and test splits of a BEIR directory.

    Raises:
        InputError: If a file is missing or invalid, or if a passage id is not unique.
    """
    dataset = RetrievalDataset()
    for source in read_documents(Sources(directory / "corpus.jsonl"), directory):
        document = source.document
        if document.id in dataset.passages:
            raise InputError(
                f"{source.location}: the id {format_value(document.id)} is repeated; give each passage a unique id"
            )
        dataset.passages[document.id] = Passage(document.text, document.title, str(document.metadata.get("source", "")))

    for qrels_path in sorted(directory.glob("qrels/*.tsv")):
        if split := SPLIT_BY_ALIAS.get(qrels_path.stem):
            labels = read_labels(directory, qrels_path.stem)
            dataset.queries.update(labels.queries)
            dataset.splits.setdefault(split, {}).update(labels.qrels)
    if not dataset.splits:
        raise InputError(f"{directory} has no qrels/train.tsv, dev.tsv or test.tsv. Add at least one of them.")
    return dataset


def write_beir(dataset: RetrievalDataset, directory: Path) -> None:
    """Write the corpus, the queries and the judgments of each split into an existing directory."""
    corpus = (
        {"_id": passage_id, "title": passage.title, "text": passage.text, "source": passage.source}
        for passage_id, passage in dataset.passages.items()
    )
    write_jsonl(directory / "corpus.jsonl", corpus)

    queries = ({"_id": query_id, "text": text} for query_id, text in dataset.queries.items())
    write_jsonl(directory / "queries.jsonl", queries)

    (directory / "qrels").mkdir(exist_ok=True)
    for split, qrels in dataset.splits.items():
        _write_qrels(directory / "qrels" / f"{split}.tsv", qrels)


def _write_qrels(path: Path, qrels: Qrels) -> None:
    table = io.StringIO()
    writer = csv.writer(table, dialect="excel-tab")
    writer.writerow(("query-id", "corpus-id", "score"))
    for query_id, grades in qrels.items():
        writer.writerows((query_id, passage_id, grade) for passage_id, grade in grades.items())

    with write_atomically(path) as file:
        file.write(table.getvalue().encode())


def read_documents(sources: Sources, base_directory: Path) -> Iterator[SourceDocument]:
    """Yield the documents of `sources`. A skipped file is ignored, and a rejected record raises InputError."""
    for record in sources.read(base_directory):
        if isinstance(record, SourceDocument):
            yield record
        elif record.status == "rejected":
            raise InputError(f"{record}. Fix or remove it.")


def write_jsonl(path: Path, records: Iterable[JsonObject]) -> None:
    """Write one JSON object per line, atomically."""
    with write_atomically(path) as file:
        file.writelines(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records)


def normalize_text(text: str) -> str:
    """Return a form that is equal for texts that differ only in letter case, whitespace or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
