import json

import numpy as np
import pytest
from fpdf import FPDF

import vecpact
from vecpact import Document, Index, Sources

from helpers import stores
from helpers.fake_embedder import FakeEmbedder, make_sentence

EMBEDDER = FakeEmbedder("a")
OTHER_EMBEDDER = FakeEmbedder("b", 16)
DOCUMENTS = [
    Document(str(number), make_sentence(number, 1 + 30 * number), "title" if number % 2 else "", {"n": number})
    for number in range(12)
]


@pytest.fixture
def source(tmp_path):
    with Index.create(tmp_path / "source", EMBEDDER) as index:
        index.add(DOCUMENTS)
        yield index


def write_pdf(path, page_texts):
    pdf = FPDF()
    for text in page_texts:
        pdf.add_page()
        pdf.set_font("helvetica")
        pdf.multi_cell(0, text=text)
    pdf.output(path)


def read_payloads_without_tokens(index):
    return [chunk.payload | {"write_token": ""} for chunk in stores.read_chunks(index)]


def inject_concurrent_write(monkeypatch, write):
    """Call `write` between the transfer of the points and the verification, in place of the step that runs there."""
    monkeypatch.setattr("vecpact.index.maintenance.copy._delete_removed_documents", lambda *_: write())


@stores.all_stores
def test_round_trip_preserves_all_points_without_a_model_call(make_location, source, tmp_path):
    source.add_vectors(["bare"], np.ones((1, 32)), contract=EMBEDDER.contract)
    EMBEDDER.calls = 0

    assert vecpact.copy(source, make_location("kb")).documents == 13
    with Index.open(make_location("kb")) as first_copy:
        vecpact.copy(first_copy, tmp_path / "back")

    source_chunks = stores.read_chunks(source)
    with Index.open(tmp_path / "back") as second_copy:
        copied_chunks = stores.read_chunks(second_copy)
    assert EMBEDDER.calls == 0
    for source_chunk, copied_chunk in zip(source_chunks, copied_chunks, strict=True):
        assert source_chunk.payload == copied_chunk.payload
        np.testing.assert_allclose(source_chunk.vector, copied_chunk.vector, atol=1e-6)


@stores.all_stores
def test_copy_with_a_new_chunk_size_equals_a_direct_ingest(make_location, source, tmp_path):
    pdf_path = tmp_path / "a.pdf"
    write_pdf(pdf_path, [make_sentence(1, 60), "", make_sentence(2, 3)])
    source.ingest(Sources(pdf_path))

    vecpact.copy(source, make_location("kb"), embedder=OTHER_EMBEDDER, chunk_tokens=40)

    with (
        Index.create(tmp_path / "direct", OTHER_EMBEDDER, chunk_tokens=40) as direct_index,
        Index.open(make_location("kb"), OTHER_EMBEDDER) as copied_index,
    ):
        direct_index.add(DOCUMENTS)
        direct_index.ingest(Sources(pdf_path))

        assert copied_index.add(DOCUMENTS).stored == 0
        assert copied_index.ingest(Sources(pdf_path)).stored == 0
        assert read_payloads_without_tokens(copied_index) == read_payloads_without_tokens(direct_index)
        stores.assert_embedded(copied_index, OTHER_EMBEDDER)


@stores.all_stores
def test_second_call_resumes_and_never_overwrites_a_finished_copy(make_location, source, monkeypatch):
    target = make_location("kb")
    with monkeypatch.context() as patch:
        inject_concurrent_write(patch, lambda: source.delete(["3"]))
        with pytest.raises(vecpact.Refused, match="Pause the writers"):
            vecpact.copy(source, target)
    with Index.open(target, EMBEDDER) as unfinished_copy, pytest.raises(vecpact.InputError, match="unfinished copy"):
        unfinished_copy.add([Document("new", "hi")])

    source.add([Document("11", "shorter")])
    result = vecpact.copy(source, target)
    assert result.written == 1
    assert result.documents == 11
    assert vecpact.copy(source, target).written == 0

    with Index.open(target, EMBEDDER) as finished_copy:
        finished_copy.add([Document("1", "newer")])
    with pytest.raises(vecpact.Refused, match="was not modified"):
        vecpact.copy(source, target)
    with Index.open(target, EMBEDDER) as finished_copy:
        assert finished_copy.search("newer", k=1)[0].text == "newer"


@stores.collection_stores
def test_alias_moves_only_after_the_copy_is_verified(make_location, source, monkeypatch):
    alias = make_location.collection("live")
    vecpact.copy(source, make_location("one"), alias=alias)
    with pytest.raises(vecpact.InputError, match="is a collection, so it cannot be an alias"):
        vecpact.copy(source, make_location("two"), alias=make_location.collection("one"))

    with monkeypatch.context() as patch:
        inject_concurrent_write(patch, lambda: source.add([Document("1", "edited")]))
        with pytest.raises(vecpact.Refused, match=r"\['1'\] differ"):
            vecpact.copy(source, make_location("two"), embedder=OTHER_EMBEDDER, alias=alias)
    assert vecpact.info(make_location("live"))["fingerprint"] == EMBEDDER.contract.fingerprint

    vecpact.copy(source, make_location("two"), embedder=OTHER_EMBEDDER, alias=alias)
    assert vecpact.info(make_location("live"))["fingerprint"] == OTHER_EMBEDDER.contract.fingerprint


def test_copy_command_chunks_again_with_the_recorded_bundle(cli, bundle):
    cli("ingest", "kb", "-", "--model", bundle, input=json.dumps({"id": "a", "text": "red fox " * 25}))

    assert cli("copy", "kb", "small", "--chunk-tokens", 16, "--json").json["embedded"] == 5
    assert cli("search", "small", "fox", "--json").json[0]["id"] == "a"
    assert "already an index" in cli("copy", "kb", "small", status=1).stderr
