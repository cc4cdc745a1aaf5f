"""An ingest replaces or removes a stored document only if the user requested that."""

import json
from unittest.mock import Mock

import pytest

import vecpact
from vecpact import Document, Index, Migration, Sources

from helpers import stores
from helpers.fake_embedder import FakeEmbedder

EMBEDDER = FakeEmbedder("a")


class SimulatedCrash(Exception):
    pass


@pytest.fixture
def index(make_location):
    with Index.create(make_location("kb"), EMBEDDER) as index:
        yield index


@pytest.fixture
def data_directory(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    return directory


def write_records(path, **text_by_id):
    lines = [json.dumps({"id": document_id, "text": text}) + "\n" for document_id, text in text_by_id.items()]
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))
    return path


def read_texts(index):
    return {chunk.payload["id"]: chunk.payload["text"] for chunk in stores.read_chunks(index)}


@stores.all_stores
def test_id_of_another_file_is_rejected_unless_replace_is_set(index, data_directory, caplog):
    index.ingest(Sources(write_records(data_directory / "faq.jsonl", a="refunds", b="shipping")))
    products = Sources(write_records(data_directory / "products.jsonl", a="rye", b="", c="oats"))

    report = index.ingest(products)
    assert (report.stored, report.rejected) == (1, 2)
    assert "from data/faq.jsonl; use another id, or pass `replace=True`" in report.problems[0].cause
    assert read_texts(index) == {"a": "refunds", "b": "shipping", "c": "oats"}

    assert index.ingest(products, replace=True).replaced == 1
    assert read_texts(index) == {"a": "rye", "c": "oats"}
    assert "1 documents of data/faq.jsonl were replaced" in caplog.text


def test_ingest_command_exits_with_1_on_an_id_conflict(cli, bundle, tmp_path):
    (tmp_path / "faq.csv").write_text("id,text\n1,red fox\n2,blue sea\n")
    cli("ingest", "kb", "faq.csv", "--model", bundle)
    record = '{"id": 1, "text": "moon"}'

    assert "--replace" in cli("ingest", "kb", "-", input=record, status=1).stderr
    assert cli("ingest", "kb", "-", "--replace", "--json", input=record).json["replaced"] == 1


@stores.all_stores
@pytest.mark.parametrize("new_file_name", ["a.jsonl", "z.jsonl"], ids=["read first", "read last"])
@pytest.mark.parametrize("is_in_old_file", [False, True])
def test_id_moves_within_a_run_only_if_it_has_left_its_old_file(index, data_directory, new_file_name, is_in_old_file):
    old_file = write_records(data_directory / "m.jsonl", x="old", y="other")
    index.ingest(Sources(old_file))
    if is_in_old_file:
        write_records(old_file, y="other", x="edited")
    else:
        write_records(old_file, y="other")
    write_records(data_directory / new_file_name, x="moved")

    report = index.ingest(Sources(data_directory), prune=True)

    assert read_texts(index) == {"x": "edited" if is_in_old_file else "moved", "y": "other"}
    assert (report.stored, report.unchanged, report.rejected) == (1, 1, int(is_in_old_file))


def test_id_does_not_move_from_an_unreadable_file(index, data_directory):
    old_file = write_records(data_directory / "m.jsonl", x="old")
    index.ingest(Sources(old_file))
    old_file.write_text('{"id": "x", "te')
    write_records(data_directory / "a.jsonl", x="new")

    assert index.ingest(Sources(data_directory)).rejected == 2
    assert read_texts(index) == {"x": "old"}


@stores.all_stores
@pytest.mark.parametrize(
    "remaining_file_name", [None, ".gitkeep", "one.jsonl"], ids=["nothing", "a hidden file", "an empty file"]
)
def test_prune_refuses_a_source_that_yields_no_document(index, data_directory, tmp_path, remaining_file_name):
    removed_file = write_records(data_directory / "one.jsonl", a="cat", b="dog")
    other_file = write_records(tmp_path / "two.jsonl", c="sea", d="moon")
    sources = Sources(data_directory, other_file)
    index.ingest(sources)
    removed_file.unlink()
    if remaining_file_name:
        (data_directory / remaining_file_name).touch()
    write_records(other_file, c="sea")

    with pytest.raises(vecpact.Refused, match=r"yields no document.*allow_empty=True"):
        index.ingest(sources, prune=True)
    assert index.count() == 4

    assert index.ingest(sources, prune=True, allow_empty=True).removed == 3


def test_prune_refuses_an_empty_subdirectory_but_not_a_deleted_one(index, data_directory):
    mount_point = data_directory / "volume"
    write_records(data_directory / "one.jsonl", a="cat")
    mounted_file = write_records(mount_point / "two.jsonl", b="dog", c="sea")
    index.ingest(Sources(data_directory))

    mounted_file.unlink()
    with pytest.raises(vecpact.Refused, match="volume yields no document"):
        index.ingest(Sources(data_directory), prune=True)

    mount_point.rmdir()
    assert index.ingest(Sources(data_directory), prune=True).removed == 2


@stores.all_stores
def test_unfinished_copy_refuses_a_delete_and_a_migration(make_location, tmp_path, monkeypatch):
    with Index.create(tmp_path / "source", EMBEDDER) as source, monkeypatch.context() as patch:
        source.add([Document("a", "cat")])
        patch.setattr("vecpact.index.maintenance.copy._delete_removed_documents", Mock(side_effect=SimulatedCrash))
        with pytest.raises(SimulatedCrash):
            vecpact.copy(source, make_location("copy"))

    with Index.open(make_location("copy"), EMBEDDER) as unfinished_copy:
        with pytest.raises(vecpact.InputError, match="unfinished copy"):
            unfinished_copy.delete(["a"])
        with pytest.raises(vecpact.InputError, match="unfinished copy"):
            Migration(unfinished_copy).run(dim=8)

    assert vecpact.copy(tmp_path / "source", make_location("copy")).documents == 1
