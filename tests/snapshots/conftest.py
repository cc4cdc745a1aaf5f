"""Fixtures for the snapshot tests, which use only the CLI, HTTP, files on disk and the documented Python API."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import vecpact

from helpers import deterministic_models, sample_media, snapshots


@pytest.fixture(scope="session")
def models_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("snapshot-models").resolve()


@pytest.fixture(scope="session")
def base_bundle(models_directory):
    prompts = {"query": "query: ", "document": "passage: "}
    checkpoint = deterministic_models.save_text_checkpoint(models_directory / "base-model", seed=0, prompts=prompts)
    return vecpact.export(checkpoint, models_directory / "base").path


@pytest.fixture(scope="session")
def left_truncating_bundle(models_directory):
    """Differs from `base_bundle` in its weights, prompts, pooling and truncation side."""
    checkpoint = deterministic_models.save_text_checkpoint(
        models_directory / "left-model",
        seed=1,
        prompts={"query": "red: ", "document": "blue: "},
        pooling="lasttoken",
        truncation_side="left",
    )
    return vecpact.export(checkpoint, models_directory / "left").path


@pytest.fixture(scope="session")
def media_bundle(models_directory):
    checkpoint = deterministic_models.save_media_checkpoint(models_directory / "media-model")
    return vecpact.export(checkpoint, models_directory / "media", query_prompt="query: ", document_prompt="").path


@pytest.fixture
def snapshot(tmp_path, models_directory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return snapshots.Snapshot({str(tmp_path.resolve()): "<tmp>", str(models_directory): "<models>"})


@pytest.fixture
def load_embedder(snapshot):
    """Load a bundle in float32, and replace its hashes with readable names in the test's snapshots.

    A fingerprint depends on the runtime's version. The other hashes are pinned by the test of golden fingerprints.
    """

    def load(bundle, runtime="onnxruntime"):
        embedder = vecpact.load(bundle, runtime=runtime, dtype="float32")
        for dimension in (deterministic_models.DIMENSION, 16):
            fingerprint = replace(embedder.contract, dimension=dimension).fingerprint
            snapshot.placeholders[fingerprint] = f"<{bundle.name}/{runtime}/{dimension}>"
        for field in ("model_revision", "processor_revision", "prompt_policy"):
            snapshot.placeholders[getattr(embedder.contract, field)] = f"<{bundle.name} {field}>"
        return embedder

    return load


@pytest.fixture
def corpus(snapshot):
    """A BEIR directory with 40 documents, of which the first has several chunks, and 12 test queries."""
    directory = Path("beir")
    (directory / "qrels").mkdir(parents=True)
    documents = []
    queries = []
    judgments = ["query-id\tcorpus-id\tscore"]
    for number in range(40):
        text = deterministic_models.make_text(80 if number == 0 else 10, number)
        documents.append({"_id": f"d{number}", "title": "bread" if number == 1 else "", "text": text, "year": number})
        if number < 12:
            queries.append({"_id": f"q{number}", "text": deterministic_models.make_text(9, number)})
            judgments.append(f"q{number}\td{number}\t1")

    (directory / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in documents))
    (directory / "queries.jsonl").write_text("".join(json.dumps(row) + "\n" for row in queries))
    (directory / "qrels/test.tsv").write_text("\n".join(judgments) + "\n")
    return directory


@pytest.fixture
def media_files(snapshot):
    """A directory with an image, a recording and a video. Their bytes depend on the encoders' versions."""
    directory = Path("media-files")
    directory.mkdir()
    sample_media.make_image().save(directory / "circle.png")
    sample_media.write_recording(directory / "chirp.wav", sample_media.make_chirp(1))
    sample_media.write_recording(directory / "square.mkv", frames=sample_media.make_video_frames(10))
    return directory


@pytest.fixture
def run_json(cli):
    """Run a command with --json, and return its exit status and its parsed output."""

    def run(*arguments, stdin=""):
        result = cli(*arguments, "--json", status=(0, 1, 2, 3), input=stdin)
        return {"exit status": result.exit_code, "stdout": json.loads(result.stdout) if result.stdout else None}

    return run
