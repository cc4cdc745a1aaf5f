"""Vectors that match the contract but are wrong: a dtype that failed its precision check, or meaningless text."""

import json
import shutil

import pytest

import vecpact
from vecpact import Document, Guard, Index, Migration
from vecpact.index.migration.backfill import BackfillResult

from helpers import servers, stores, tiny_models
from helpers.fake_embedder import FakeEmbedder, make_sentence

BFLOAT16_OPTIONS = ["--runtime", "onnxruntime", "--dtype", "bfloat16"]
RECORD = '{"id": "b", "text": "blue sea"}'
UNKNOWN_TEXTS = ["поиск документов", "Глава 12: поиск документов по fox", "🦊🦊", "\u200b", "b" * 150]


@pytest.fixture
def failed_bundle(cli, bundle, tmp_path):
    """A bundle whose bfloat16 failed the precision check, and the index `kb` that was written with it before that."""
    directory = shutil.copytree(bundle, tmp_path / "failed")
    cli("ingest", "kb", "-", "--model", directory, *BFLOAT16_OPTIONS, input='{"id": "a", "text": "red fox"}')
    tiny_models.edit_json(directory / "manifest.json", lambda manifest: manifest["varied"].update(bfloat16=0.96))
    return directory


def test_failed_dtype_is_refused_for_writes_and_by_verify(cli, failed_bundle, bundle, tmp_path):
    cli("ingest", "exact", "-", "--model", bundle, "--dtype", "float32", input=RECORD)
    commands = [
        ["ingest", "new", "-", "--model", failed_bundle, *BFLOAT16_OPTIONS],
        ["ingest", "kb", "-"],
        ["verify", failed_bundle, *BFLOAT16_OPTIONS],
        ["verify", failed_bundle, "--against", "kb"],
        ["verify", bundle, "--against", failed_bundle, *BFLOAT16_OPTIONS],
        ["certify", "exact", "--model", failed_bundle, *BFLOAT16_OPTIONS],
        ["migrate", "run", "exact", "--model", failed_bundle, *BFLOAT16_OPTIONS],
        ["triton", failed_bundle, "-o", "repo", "--dtype", "bfloat16"],
    ]
    for command in commands:
        assert "failed its precision check" in cli(*command, input=RECORD, status=3).stderr, command
    assert not (tmp_path / "new").exists()

    embeddings = vecpact.load(failed_bundle, "onnxruntime", "bfloat16").embed(["blue sea"])
    with Index.open("kb") as index, pytest.raises(vecpact.ParityError, match="precision check"):
        index.add_vectors(["b"], embeddings.vectors, contract=embeddings.contract)


def test_index_in_a_failed_dtype_can_be_searched_and_migrated(cli, failed_bundle):
    assert cli("search", "kb", "fox", "--json").json[0]["id"] == "a"
    failed_embedder = vecpact.load(failed_bundle, "onnxruntime", "bfloat16")
    with servers.run_vecpact_server({"m": failed_embedder}, index="kb") as server:
        assert server.post("search", json={"query": "fox"}).json()["hits"][0]["id"] == "a"
        cli("ingest", "new", "-", "--model", server.url, input=RECORD, status=3)

    cli("migrate", "run", "kb", "--dtype", "float32")
    cli("migrate", "cutover", "kb")
    cli("ingest", "kb", "-", input=RECORD)
    cli("migrate", "finish", "kb", "--yes")

    assert cli("audit", "kb", "--json").json["embedded"] == 2


@pytest.mark.parametrize("options", [["tensorrt", "--dtype", "bfloat16"], ["tensorrt-rtx"], ["torch-cuda"]], ids=str)
def test_verify_refuses_an_uncertified_runtime_that_this_host_lacks(cli, bundle, monkeypatch, options):
    monkeypatch.setattr("vecpact.serving.devices.detect_gpu", lambda: None)
    cli("ingest", "kb", "-", "--model", bundle, input=RECORD)

    result = cli("verify", bundle, "--against", "kb", "--runtime", *options, status=3)

    assert "vecpact certify" in result.stderr


@pytest.mark.parametrize("chunk_options", [[], ["--no-chunk"]], ids=["chunked", "unchunked"])
def test_text_outside_the_vocabulary_is_rejected(cli, bundle, chunk_options):
    known_texts = ["red fox 🦊", "the red fox is лиса", tiny_models.THAI, tiny_models.make_text(59) + " 🦊" * 9]
    texts = UNKNOWN_TEXTS + known_texts
    records = "\n".join(json.dumps({"id": number, "text": text}) for number, text in enumerate(texts))

    report = cli("ingest", "kb", "-", "--model", bundle, *chunk_options, "--json", input=records, status=1).json

    assert [int(problem["id"]) for problem in report["problems"]] == list(range(len(UNKNOWN_TEXTS)))
    assert report["stored"] == len(known_texts)
    assert report["documents"] == len(known_texts)
    for query in UNKNOWN_TEXTS:
        assert "not in the model's vocabulary" in cli("search", "kb", query, status=1).stderr


def test_document_with_one_chunk_outside_the_vocabulary_is_rejected(index):
    text = tiny_models.make_text(400) + "\n\n" + "поиск " * 130
    with pytest.raises(vecpact.InputError, match="vocabulary, such as 'поиск"):
        index.add([Document("a", text)])
    assert index.count() == 0


def test_migration_to_a_model_that_lacks_the_script_is_blocked(tmp_path, embedder):
    with Index.create(tmp_path / "kb", FakeEmbedder("multilingual")) as index:
        index.add([Document("a", "red fox"), Document("b", UNKNOWN_TEXTS[0])])
        with pytest.raises(vecpact.Refused, match=r"1 texts are mostly outside the model's vocabulary, as in \['b'\]"):
            Migration(index).run(embedder)


@stores.collection_stores
@pytest.mark.parametrize("text", ["", " \n", UNKNOWN_TEXTS[0]])
def test_guard_refuses_empty_or_unknown_text(make_location, embedder, text):
    guard = Guard.create(make_location.client, make_location.collection("kb"), embedder)
    with pytest.raises(vecpact.InputError, match="text 1 is"):
        guard.documents(["red fox", text])
    with pytest.raises(vecpact.InputError, match="the query is"):
        guard.query(text)


@stores.all_stores
def test_title_only_document_is_audited_and_migrated(make_location):
    new_embedder = FakeEmbedder("new")
    with Index.create(make_location("kb"), FakeEmbedder("old")) as index:
        index.add([Document("a", text="", title=make_sentence(0)), Document("b", make_sentence(1))])

        assert vecpact.audit(index).embedded == 2
        assert Migration(index).run(new_embedder) == BackfillResult(embedded=2, left=0)
        Migration(index).cutover(force=True)
        stores.assert_embedded(index, new_embedder)
