"""Division of a data set into disjoint training, validation and test splits."""

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import hash_json
from vecpact.data.beir import Qrels
from vecpact.pipeline.dataset import HELD_OUT_SPLITS, RetrievalDataset, normalize_text

_SPLIT_FRACTIONS = {"test": 0.2, "dev": 0.1}
_SOURCE_SPLIT_PREFERENCE = ("train", "test", "dev")


def assign_splits(dataset: RetrievalDataset) -> dict[str, int]:
    """Give a data set all three splits, and remove the queries that cannot be used.

    Returns:
        The number of removed queries, by reason.

    Raises:
        InputError: If there are too few queries for three splits.
    """
    dropped = {}
    dropped["no positive in the corpus"] = _drop_queries_without_positive(dataset)
    _create_missing_splits(dataset)
    dropped["also held out"] = _drop_leaked_queries(dataset)
    return {reason: count for reason, count in dropped.items() if count}


def _drop_queries_without_positive(dataset: RetrievalDataset) -> int:
    dropped_count = 0
    for split, qrels in dataset.splits.items():
        usable_qrels = {}
        for query_id, all_grades in qrels.items():
            grades = {passage_id: grade for passage_id, grade in all_grades.items() if passage_id in dataset.passages}
            if any(grade > 0 for grade in grades.values()):
                usable_qrels[query_id] = grades
        dropped_count += len(qrels) - len(usable_qrels)
        dataset.splits[split] = usable_qrels
    return dropped_count


def _create_missing_splits(dataset: RetrievalDataset) -> None:
    """Divide the queries of one existing split among the missing held-out splits and the training split."""
    dataset.splits = {split: qrels for split, qrels in dataset.splits.items() if qrels}
    source_qrels = _pop_source_split(dataset)
    groups = _group_queries(dataset, source_qrels)

    missing_splits = [split for split in _SPLIT_FRACTIONS if split not in dataset.splits]
    if len(groups) <= len(missing_splits):
        unit = "documents with questions" if dataset.is_generated else "queries"
        raise InputError(f"{len(groups)} {unit} are too few for a training, a validation and a test split. Add more.")

    for position, split in enumerate(missing_splits):
        reserved_group_count = len(missing_splits) - position  # one for each later split, including training
        target_size = _SPLIT_FRACTIONS[split] * len(source_qrels)
        qrels: Qrels = {}
        while len(qrels) < target_size and len(groups) > reserved_group_count:
            qrels.update(groups.pop())
        dataset.splits[split] = qrels

    dataset.splits["train"] = {}
    for group in groups:
        dataset.splits["train"].update(group)


def _pop_source_split(dataset: RetrievalDataset) -> Qrels:
    for split in _SOURCE_SPLIT_PREFERENCE:
        if split in dataset.splits:
            return dataset.splits.pop(split)
    return {}


def _group_queries(dataset: RetrievalDataset, qrels: Qrels) -> list[Qrels]:
    """Group the queries that must be in the same split, and return the groups in a fixed pseudorandom order.

    Generated queries are grouped by source document, and other queries by normalized text.
    """
    groups: dict[str, Qrels] = {}
    for query_id, grades in qrels.items():
        if dataset.is_generated:
            first_passage_id, *_ = grades
            key = dataset.passages[first_passage_id].source
        else:
            key = normalize_text(dataset.queries[query_id])
        groups.setdefault(key, {})[query_id] = grades
    return [groups[key] for key in sorted(groups, key=hash_json)]


def _drop_leaked_queries(dataset: RetrievalDataset) -> int:
    """Remove each training query that has the same normalized text as a held-out query."""
    held_out_texts: set[str] = set()
    for split in HELD_OUT_SPLITS:
        held_out_texts.update(normalize_text(dataset.queries[query_id]) for query_id in dataset.splits[split])

    original_count = len(dataset.splits["train"])
    dataset.splits["train"] = {
        query_id: grades
        for query_id, grades in dataset.splits["train"].items()
        if normalize_text(dataset.queries[query_id]) not in held_out_texts
    }
    if not dataset.splits["train"]:
        raise InputError("every training query is also a validation or test query. Give each split its own queries.")
    return original_count - len(dataset.splits["train"])
