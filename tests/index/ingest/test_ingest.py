"""An ingest synchronizes the index with its input, and accounts for every record."""

import json

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Sources
from vecpact.index.versions import build_trailing_chunks_filter

from helpers import stores, tiny_models

pytestmark = stores.all_stores


def write_records(path, **text_by_id):
    lines = [json.dumps({"id": document_id, "text": text}) + "\n" for document_id, text in text_by_id.items()]
    path.write_text("".join(lines))
    return path


def read_document_ids(index):
    return sorted({chunk.payload["id"] for chunk in stores.read_chunks(index)})


def read_document_chunks(index, document_id):
    return [chunk for chunk in stores.read_chunks(index) if chunk.payload["id"] == document_id]


def read_chunk_texts(index, document_id):
    return [chunk.payload["text"] for chunk in read_document_chunks(index, document_id)]


def test_stored_vector_is_the_reference_embedding_of_prompt_title_and_text(index, checkpoint):
    index.add([Document("a", text="lazy dog", title="red fox")])
    expected = tiny_models.compute_reference_vectors(checkpoint, ["red fox lazy dog"], "passage: ")[0]
    np.testing.assert_allclose(read_document_chunks(index, "a")[0].vector, expected, atol=1e-5)


def test_only_changed_text_is_embedded(index, embedder, monkeypatch):
    long_text = tiny_models.make_text(200)
    assert index.add([Document("a", long_text), Document("b", "hi")]).stored == 2

    with monkeypatch.context() as patch:
        patch.setattr(embedder.backend.runtime, "run", lambda *_, **__: pytest.fail("the model was called"))
        report = index.add([Document("a", long_text), Document("b", "hi", metadata={"year": 2020})])
    assert (report.unchanged, report.stored, report.replaced, report.embedded) == (1, 1, 1, 0)
    assert read_document_chunks(index, "b")[0].payload["metadata"] == {"year": 2020}

    assert index.add([Document("a", long_text + " moon"), Document("b", "hi", title="cat")]).embedded == 2


def test_shorter_version_leaves_no_old_chunks_and_empty_version_removes_the_document(index):
    index.add([Document("a", tiny_models.make_text(200)), Document("b", "hi")])

    report = index.add([Document("a", "red fox"), Document("b", " ")])

    assert read_chunk_texts(index, "a") == ["red fox"]
    assert (report.skipped, report.removed) == (1, 1)
    assert read_document_ids(index) == ["a"]


def test_missing_chunk_is_restored(index):
    document = Document("a", tiny_models.make_text(200))
    index.add([document])
    index.store.delete_points(build_trailing_chunks_filter({"a": 3}))

    assert index.add([document]).embedded == 1
    assert "".join(read_chunk_texts(index, "a")) == document.text


def test_external_vector_is_not_reused_for_its_text(index):
    index.add_vectors(["a"], index.embedder.embed(["hi"]).vectors, texts=["hi"])
    assert index.add([Document("a", "hi")]).embedded == 1


def test_repeated_id_is_rejected_and_the_other_documents_are_stored(index):
    with pytest.raises(vecpact.InputError, match="'a' was already used"):
        index.add([Document("a", "first"), Document("a", "second"), Document("b", "hi")])

    assert read_document_ids(index) == ["a", "b"]
    assert read_chunk_texts(index, "a") == ["first"]


def test_files_with_one_name_in_two_directories_are_separate_documents(index, tmp_path):
    for directory in (tmp_path / "one", tmp_path / "two"):
        directory.mkdir()
        (directory / "README.md").write_text(directory.name)
        index.ingest(Sources(directory), prune=True)
    assert read_document_ids(index) == ["one/README.md", "two/README.md"]


def test_prune_covers_only_the_named_sources(index, tmp_path):
    first_file = write_records(tmp_path / "one.jsonl", a="hi", b="cat")
    second_file = write_records(tmp_path / "two.jsonl", c="dog")
    index.ingest(Sources(first_file, second_file))
    index.add([Document("d", "sea")])
    write_records(first_file, a="hi")

    assert index.ingest(Sources(first_file)).removed == 0
    assert index.ingest(Sources(first_file), prune=True).removed == 1
    assert read_document_ids(index) == ["a", "c", "d"]


@pytest.mark.parametrize("invalid_line", ['{"id": "b", "text": ["cat"]}', '{"id": "b", "te'])
def test_prune_keeps_the_document_of_a_rejected_record(index, tmp_path, invalid_line):
    file = write_records(tmp_path / "one.jsonl", a="hi", b="cat")
    index.ingest(Sources(file))
    file.write_text('{"id": "a", "text": "hi"}\n' + invalid_line)

    report = index.ingest(Sources(file), prune=True)

    assert report.rejected == 1
    assert report.problems[0].location.line == 2
    assert read_document_ids(index) == ["a", "b"]


def test_moved_document_is_not_pruned_with_its_old_file(index, tmp_path):
    old_file = write_records(tmp_path / "one.jsonl", a="hi", b="cat")
    index.ingest(Sources(old_file))
    new_file = write_records(tmp_path / "two.jsonl", b="cat")
    assert index.ingest(Sources(new_file)).embedded == 0

    write_records(old_file, a="hi")
    index.ingest(Sources(old_file), prune=True)

    assert read_document_ids(index) == ["a", "b"]


def test_delete_removes_every_chunk(index):
    index.add([Document("a", tiny_models.make_text(200)), Document("b", "hi")])

    assert index.delete(["a", "absent"]) == 1
    assert index.count() == 1
    assert index.store.count_points() == 1


def test_without_chunking_truncation_is_counted_and_the_full_text_is_stored(make_location, embedder, caplog):
    long_text = tiny_models.make_text(200)
    with Index.create(make_location("kb"), embedder, chunk_tokens=None) as index:
        assert index.add([Document("a", long_text), Document("b", "hi")]).truncated == 1
        assert read_chunk_texts(index, "a") == [long_text]
    assert "1 documents are over 64 tokens" in caplog.text
