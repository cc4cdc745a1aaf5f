import json

import pytest

import vecpact
from vecpact.pipeline.dataset import SPLITS, Passage, RetrievalDataset, normalize_text, write_beir
from vecpact.pipeline.prepare import read_prepared_data

from helpers.chat_server import run_chat_server
from helpers.fake_embedder import FakeEmbedder

FAKE_EMBEDDER = FakeEmbedder("a", max_tokens=64)


def read_training_rows(directory):
    return [json.loads(line) for line in (directory / "train.jsonl").read_text().splitlines()]


def assert_nonempty_and_disjoint(sets):
    assert all(sets)
    assert sum(map(len, sets)) == len(set().union(*sets))


def test_positives_and_their_duplicates_are_not_mined_and_a_shortfall_is_not_padded(tmp_path):
    texts = {"p1": "red fox", "p2": "red fox den", "copy": "RED  fox", "other": "blue sea", "other_copy": "blue sea"}
    passages = {passage_id: Passage(text) for passage_id, text in texts.items()}
    queries = {"q": "red fox", "leak": "Moon", "d": "sea", "t": "moon"}
    splits = {
        "train": {"q": {"p1": 1, "p2": 1}, "leak": {"p1": 1}},
        "dev": {"d": {"other": 1}},
        "test": {"t": {"other_copy": 1}},
    }
    write_beir(RetrievalDataset(passages, queries, splits), tmp_path)

    result = vecpact.prep(tmp_path, FAKE_EMBEDDER, tmp_path / "out")

    assert result.rows == 2
    assert result.short_of_negatives == 1
    assert result.dropped == {"also held out": 1}
    assert read_training_rows(tmp_path / "out") == [
        {"query": "red fox", "positive_document": "red fox", "hard_negatives": ["blue sea"]},
        {"query": "red fox", "positive_document": "red fox den", "hard_negatives": ["blue sea"]},
    ]
    assert read_prepared_data(tmp_path / "out").dataset.splits["test"] == splits["test"]


def test_generated_splits_and_their_negatives_share_no_document_or_text(documents_directory, tmp_path):
    with run_chat_server() as url:
        vecpact.sdg(documents_directory, FAKE_EMBEDDER, tmp_path / "sdg", llm=url, tokens_per_question=20)

    assert vecpact.prep(tmp_path / "sdg", FAKE_EMBEDDER, tmp_path / "out").generated

    dataset = read_prepared_data(tmp_path / "out").dataset
    ids_by_split = {split: set().union(*dataset.get_positives(split).values()) for split in SPLITS}
    negative_ids = set().union(*dataset.negatives.values())
    assert negative_ids
    ids_by_split["train"] |= negative_ids

    passages_by_split = [[dataset.passages[passage_id] for passage_id in ids] for ids in ids_by_split.values()]
    sources_by_split = [{passage.source for passage in passages} for passages in passages_by_split]
    texts_by_split = [{normalize_text(passage.text) for passage in passages} for passages in passages_by_split]
    assert_nonempty_and_disjoint(sources_by_split)
    assert_nonempty_and_disjoint(texts_by_split)


def test_file_names_determine_splits_and_an_invalid_row_is_reported_with_its_line(tmp_path):
    (tmp_path / "train.csv").write_text("query,positive\n" + "".join(f"q{number},p{number}\n" for number in range(10)))
    (tmp_path / "test.csv").write_text("query,positive\nheld,out\n")
    assert vecpact.prep(tmp_path, FAKE_EMBEDDER, tmp_path / "out").queries == {"train": 9, "dev": 1, "test": 1}

    (tmp_path / "test.csv").write_text("query,positive\nheld,out\nunanswered,\n")
    with pytest.raises(vecpact.InputError, match=r"test\.csv:3: a row needs a query and a positive"):
        vecpact.prep(tmp_path, FAKE_EMBEDDER, tmp_path / "other")


def test_command_line_options_select_the_columns(cli, bundle, tmp_path):
    rows = "".join(f"cat {number},red fox {number},sea {number},1\ncat {number},moon,,0\n" for number in range(10))
    (tmp_path / "a.csv").write_text(f"Asked,Good Text,bad,ok\n{rows}")
    options = ["--query-field", "asked", "--positive-field", "Good Text", "--negative-field", "bad"]

    cli("prep", "a.csv", "--model", bundle, "-o", "out", "--negatives", 0, *options, "--label-field", "ok")

    for row in read_training_rows(tmp_path / "out"):
        number = row["query"].removeprefix("cat ")
        assert row["positive_document"] == f"red fox {number}"
        assert row["hard_negatives"] == [f"sea {number}", "moon"]
