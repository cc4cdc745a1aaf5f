import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

import vecpact
from vecpact.pipeline.labeled_data import read_labeled_data

from helpers.fake_embedder import FakeEmbedder

TRIPLETS = [(f"question {number}, é", f"answer {number}", f"wrong {number}") for number in range(10)]


def write_jsonl_triplets(directory):
    rows = [
        {"query": query, "positive_document": positive, "hard_negatives": [negative]}
        for query, positive, negative in TRIPLETS
    ]
    path = directory / "a.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv_triplets(directory):
    path = directory / "a.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Our pairs",), ("Anchor", "Positive", "Negative 1"), *TRIPLETS, ()])
    return path


def write_nvidia_triplets(directory):
    corpus = []
    rows = []
    for number, (query, positive, negative) in enumerate(TRIPLETS):
        corpus.append({"id": f"{number}p", "text": positive})
        corpus.append({"id": f"{number}n", "text": negative})
        rows.append(
            {
                "question_id": number,
                "question": query,
                "corpus_id": "c",
                "pos_doc": [{"id": f"{number}p"}],
                "neg_doc": [{"id": f"{number}n"}],
            }
        )

    (directory / "corpus").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(corpus), directory / "corpus" / "train.parquet")
    path = directory / "train.json"
    path.write_text(json.dumps({"corpus": {"path": "./corpus/"}, "data": rows}, indent=2))
    return path


def write_and_read(path, content):
    path.write_text(content)
    return read_labeled_data([path])


def list_training_texts(dataset):
    """Return the query, the positives and the negatives of each training query."""
    rows = []
    for query_id, positive_ids in dataset.get_positives("train").items():
        positives = [dataset.passages[passage_id].text for passage_id in positive_ids]
        negatives = [dataset.passages[passage_id].text for passage_id in dataset.negatives.get(query_id, [])]
        rows.append((dataset.queries[query_id], positives, negatives))
    return rows


@pytest.mark.parametrize("write_triplets", [write_jsonl_triplets, write_csv_triplets, write_nvidia_triplets])
def test_every_format_gives_the_same_rows_and_missing_splits_are_created_by_query(tmp_path, write_triplets):
    path = write_triplets(tmp_path)

    dataset = read_labeled_data([path])
    result = vecpact.prep(path, FakeEmbedder("a", max_tokens=64), tmp_path / "out")

    assert list_training_texts(dataset) == [(query, [positive], [negative]) for query, positive, negative in TRIPLETS]
    assert result.queries == {"train": 7, "dev": 1, "test": 2}


def test_pair_with_label_0_is_a_negative_and_a_fractional_label_is_rejected(tmp_path):
    dataset = write_and_read(tmp_path / "a.csv", "question,answer,label\nwhen?,Friday,1\nwhen?,flour,0\n")
    assert list_training_texts(dataset) == [("when?", ["Friday"], ["flour"])]

    with pytest.raises(vecpact.InputError, match=r"a\.csv:2: the label is '0\.4'"):
        write_and_read(tmp_path / "a.csv", "question,answer,label\nwhen?,Friday,0.4\n")


@pytest.mark.parametrize("cell", ['["x, y", "z"]', "['x, y', 'z']"])
def test_list_in_a_cell_is_several_passages_and_score_0_is_a_mismatch(tmp_path, cell):
    path = tmp_path / "rows.csv"
    with path.open("w") as file:
        csv.writer(file).writerows([["query", "passage", "score"], ["q", "a", 1], ["q", cell, 0]])
    assert list_training_texts(read_labeled_data([path])) == [("q", ["a"], ["x, y", "z"])]

    with pytest.raises(vecpact.InputError, match="no commas"):
        write_and_read(path, "query,positive\nq,['x' 'y']\n")


def test_context_is_preferred_to_answer_as_the_positive(tmp_path):
    dataset = write_and_read(tmp_path / "a.csv", "question,context,answer\nwhen?,Flour comes on Friday.,Friday\n")

    assert list_training_texts(dataset) == [("when?", ["Flour comes on Friday."], [])]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.csv", "question,evidence,answer\nwhen?,Flour comes on Friday.,Friday\n", "'evidence' holds longer texts"),
        ("a.csv", "query,document,text\nwhen?,doc-7,Flour comes on Friday.\n", "'text' holds longer texts"),
        ("a.csv", "query,passage,document\nwhen?,Friday,Monday\n", r"`label_fields\.positive`"),
        ("a.csv", "query,passage,relevant\nwhen?,Friday,1\nwhen?,flour,0\n", r'`label_fields\.label="relevant"`'),
        ("a.csv", "query,passage,label\nwhen?,Friday,1\nwhen?,flour,\n", r"a\.csv:3: the label is blank"),
        ("a.csv", "query,passage,label\nwhen?,Friday,\n", "the label is blank"),
        ("a.csv", "query,positive,answer\nwhen?,Friday,x\nwho?,,Li\n", r"a\.csv:3: a row needs"),
        ("a.jsonl", '{"query":"a","passage":"b"}\n{"query":"a","passage":"c","label":0}', "the label is blank"),
    ],
)
def test_ambiguous_rows_are_rejected(tmp_path, file_name, content, message):
    with pytest.raises(vecpact.InputError, match=message):
        write_and_read(tmp_path / file_name, content)
