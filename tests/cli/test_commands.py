"""The commands, run in this process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import tiny_models

RECORDS = [
    {"_id": "a", "text": "red fox", "year": 2020},
    {"_id": "b", "text": "blue sea", "year": 2021},
    {"_id": "c", "text": "lazy dog", "year": 2020},
]
RECORDS_JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def populated_index(cli, bundle):
    """Write corpus.jsonl to the working directory, and ingest it into the index "kb"."""
    Path("corpus.jsonl").write_text(RECORDS_JSONL)
    result = cli("ingest", "kb", "corpus.jsonl", "--model", bundle, "--dtype", "float32", "--json")
    assert result.json["stored"] == 3


def test_export_prints_prompts_and_parity(cli, checkpoint):
    result = cli("export", checkpoint, "-o", "out", "--dim", 16, "--max-tokens", 32)

    assert "query 'query: ', document 'passage: '" in result.stderr
    assert "worst cosine" in result.stdout
    assert cli("info", "out", "--json").json["contract"]["dimension"] == 16


def test_export_with_calibration_and_engine(cli, checkpoint):
    texts = [tiny_models.make_text(3 + seed // 3, seed) for seed in range(90)]
    Path("texts.txt").write_text("\n".join(texts))

    result = cli("export", checkpoint, "-o", "out", "--dtype", "int8", "--calibration", "texts.txt", "--tensorrt")

    assert "top-10 agreement" in result.stdout
    assert "model.int8.tensorrt-rtx.plan" in result.stdout
    assert cli("engine", "out", "--dtype", "float32", "--capability", 89, "--json").json["capabilities"] == [89]
    assert "not for [90]" in cli("engine", "out", "--capability", 90, status=1).stderr


def test_verify_writes_a_self_contained_report_with_escaped_names(cli, bundle):
    result = cli("verify", shutil.copytree(bundle, "<b>"), "--report", "parity.html")

    assert "openvino-cpu" in result.stdout
    assert "onnxruntime-cpu" in result.stdout
    assert "mixed batch" in result.stdout
    page = Path("parity.html").read_text()
    assert "Parity of &lt;b&gt;" in page
    assert "data:image/svg+xml" in page
    assert "http" not in page


def test_doctor_reports_the_variant_that_auto_selects(cli, bundle):
    diagnosis = cli("doctor", "--json").json
    contract = cli("info", bundle, "--json").json["contract"]

    runtime, dtype = diagnosis["auto"].split(" in ")
    assert contract["runtime_revision"].startswith(runtime)
    assert contract["dtype"] == dtype
    assert diagnosis["runtimes"][runtime]["works"]
    assert not diagnosis["extras"]["export"]["missing"]


def test_embed_writes_one_row_per_line_and_keeps_the_file_after_a_failure(cli, checkpoint, bundle):
    cli("embed", bundle, "-", "-o", "out.npy", "--role", "query", "--dtype", "float32", input="red fox\nhi\n")
    expected = tiny_models.compute_reference_vectors(checkpoint, ["red fox", "hi"], "query: ")
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)

    cli("embed", bundle, "-", "-o", "out.npy", "--format", "jsonl", input=RECORDS_JSONL + "{", status=1)
    assert len(np.load("out.npy")) == 2


def test_ingest_search_delete_and_info(cli, populated_index):
    assert cli("ingest", "kb", "corpus.jsonl", "--json").json["embedded"] == 0

    (hit,) = cli("search", "kb", "sea", "--where", "year=2021", "--json").json
    assert (hit["id"], hit["text"], hit["metadata"]) == ("b", "blue sea", {"year": 2021})

    assert cli("delete", "kb", "b", "x", "--json").json == {"deleted": 1, "not_found": ["x"], "documents": 2}
    assert cli("info", "kb", "--json").json["documents"] == 2


def test_rejected_record_fails_ingest_but_other_records_are_stored(cli, bundle):
    result = cli("ingest", "kb", "-", "--model", bundle, "--json", input="{\n" + RECORDS_JSONL, status=1)

    assert (result.json["stored"], result.json["rejected"]) == (3, 1)
    assert "stdin:1: invalid JSON" in result.stderr


@pytest.mark.parametrize("records", [RECORDS_JSONL, ""], ids=["populated", "empty"])
def test_model_with_the_same_name_and_other_weights_is_refused_with_a_diff(cli, bundle, other_bundle, records):
    cli("ingest", "kb", "-", "--model", bundle, input=records)

    for command in (["ingest", "kb", "-"], ["search", "kb", "fox"]):
        message = cli(*command, "--model", other_bundle, input=RECORDS_JSONL, status=3).stderr
        assert "model_revision" in message
        assert "weights: expected sha256:" in message
        assert "prompt_policy" not in message

    cli("verify", other_bundle, "--against", "kb", status=3)
    assert cli("verify", bundle, "--against", "kb", "--json").json["passed"]
    differences = cli("diff", "kb", other_bundle, "--json", status=3).json["differences"]
    assert [difference["field"] for difference in differences] == ["model_revision"]


def test_index_selects_its_own_runtime_and_refuses_another(cli, bundle):
    cli("ingest", "kb", "-", "--model", bundle, "--runtime", "onnxruntime", input=RECORDS_JSONL)

    assert len(cli("search", "kb", "fox", "--model", bundle, "--json").json) == 3
    assert "runtime_revision" in cli("search", "kb", "fox", "--runtime", "openvino", status=3).stderr


def test_recorded_bundle_that_is_missing_or_replaced_is_not_used(cli, bundle, other_bundle):
    cli("ingest", "kb", "-", "--model", shutil.copytree(bundle, "recorded"), input=RECORDS_JSONL)

    shutil.rmtree("recorded")
    assert "Pass --model" in cli("search", "kb", "fox", status=1).stderr

    shutil.copytree(other_bundle, "recorded")
    cli("search", "kb", "fox", status=3)


def test_eval_gives_the_same_scores_for_an_index_and_its_model(cli, populated_index, bundle):
    second_hit_id = cli("search", "kb", "red fox", "--json").json[1]["id"]
    Path("queries.jsonl").write_text('{"_id": "q", "text": "red fox"}')
    Path("qrels").mkdir()
    Path("qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\nq\t{second_hit_id}\t1\n")

    metrics = cli("eval", "kb", ".", "--json").json["metrics"]

    assert metrics["mrr@10"] == 0.5
    assert metrics["recall@1"] == 0
    assert metrics["ndcg@10"] == pytest.approx(1 / np.log2(3))
    assert cli("eval", bundle, ".", "--dtype", "float32", "--json").json["metrics"] == metrics
    assert "Choose --split from: test" in cli("eval", "kb", ".", "--split", "dev", status=1).stderr


def test_control_characters_in_a_document_are_escaped(cli, bundle):
    cli("ingest", "kb", "-", "--model", bundle, input='{"id": "a", "text": "\\u001b]0;x\\u0007 hi"}')

    assert r"\x1b]0;x\x07 hi" in cli("search", "kb", "hi").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["search", "absent", "hi"], 1, "no index at"),
        (["ingest", "new", "corpus.jsonl"], 1, "Pass --model"),
        (["ingest", "kb", "absent.jsonl"], 1, "does not exist"),
        (["ingest", "kb", "corpus.jsonl", "--no-chunk"], 1, "was created with --chunk-tokens 512"),
        (["ingest", "kb", "-", "--prune"], 1, "stdin"),
        (["search", "kb", "hi", "--where", "year>=1"], 2, "KEY=VALUE"),
    ],
)
def test_user_error_is_explained_in_one_line(cli, populated_index, arguments, status, message):
    assert message in cli(*arguments, status=status).stderr.splitlines()[-1]
