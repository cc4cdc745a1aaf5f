"""The flags of each command, and the exit status and --json output of the commands for models and indexes."""

import json
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from qdrant_client import models

import vecpact
from vecpact.cli import main

from helpers import stores
from helpers.snapshots import read_json

FLOAT32 = ("--runtime", "onnxruntime", "--dtype", "float32")
OPENVINO = ("--runtime", "openvino", "--dtype", "float32")


@pytest.fixture
def index_directory(cli, load_embedder, base_bundle, corpus):
    """The index `kb`, which holds the corpus."""
    load_embedder(base_bundle)
    cli("ingest", "kb", corpus / "corpus.jsonl", "--model", base_bundle, *FLOAT32)
    return Path("kb")


def describe_parameter(parameter):
    """Leave out the default, because either the option or the library function may supply it."""
    info = parameter.to_info_dict()
    if isinstance(parameter, click.Argument):
        words = ["ARGUMENT..." if parameter.nargs == -1 else "ARGUMENT"]
    elif info["is_flag"]:
        words = [*parameter.opts, *parameter.secondary_opts]
    else:
        words = [*parameter.opts, info["type"]["name"]]
    words += info["type"].get("choices", ())
    words += [f"{bound}={info['type'][bound]}" for bound in ("min", "max") if info["type"].get(bound) is not None]
    words += [name for name in ("required", "multiple", "hidden") if info.get(name)]
    return " ".join(words)


def describe_commands(command, name):
    arguments = [describe_parameter(item) for item in command.params if isinstance(item, click.Argument)]
    options = [describe_parameter(item) for item in command.params if isinstance(item, click.Option)]
    descriptions = {name: arguments + sorted(options)}
    if isinstance(command, click.Group):
        for subcommand_name, subcommand in command.commands.items():
            descriptions |= describe_commands(subcommand, f"{name} {subcommand_name}")
    return descriptions


def test_flags(snapshot):
    snapshot.assert_matches("commands/flags", describe_commands(main, "vecpact"))


def test_doctor(snapshot, run_json):
    output = run_json("doctor")
    output["stdout"]["gpu"] = None
    for extra in output["stdout"]["extras"].values():
        extra["missing"].clear()
    snapshot.assert_matches("commands/doctor", output, masked_keys=["stdout"])


def test_model_commands(snapshot, run_json, load_embedder, base_bundle, left_truncating_bundle):
    load_embedder(base_bundle)
    load_embedder(left_truncating_bundle)
    outputs = {
        "info": run_json("info", base_bundle, *FLOAT32),
        "embed": run_json("embed", base_bundle, "-", "-o", "out.npy", *FLOAT32, stdin="red fox\n" + "cat " * 100),
        "diff, equal": run_json("diff", base_bundle, base_bundle, *FLOAT32),
        "diff, different": run_json("diff", base_bundle, left_truncating_bundle, *FLOAT32),
        "verify": run_json("verify", base_bundle, *FLOAT32),
        "verify, refused": run_json("verify", left_truncating_bundle, "--against", base_bundle, *FLOAT32),
        "info, missing model": run_json("info", "./missing"),
    }
    snapshot.assert_matches("commands/models", outputs)
    assert np.load("out.npy").dtype == np.float32


def test_export(snapshot, run_json, base_bundle):
    output = run_json("export", base_bundle.with_name("base-model"), "-o", "bundle", "--dim", 16, "--dtype", "float32")
    # The runtime that `auto` selects depends on the CPU.
    snapshot.assert_matches("commands/export", output, masked_keys=["fingerprint", "runtime_revision"])


def test_index_commands(snapshot, run_json, load_embedder, base_bundle, left_truncating_bundle, corpus):
    load_embedder(base_bundle)
    Path("notes").mkdir()
    Path("notes/oven.md").write_text("# oven\n\nthe red stone oven")
    Path("notes/empty.txt").write_text("")
    Path("notes/rows.jsonl").write_text('{"id": "a", "text": "red fox"}\n{"id": "a", "text": "blue sea"}\nnot JSON\n')
    outputs = {
        "ingest": run_json("ingest", "kb", corpus / "corpus.jsonl", "--model", base_bundle, *FLOAT32),
        "ingest, with problems": run_json("ingest", "kb", "notes", "--prune"),
        "search": run_json("search", "kb", "red fox", "--where", "year=1"),
        "search, no match": run_json("search", "kb", "red fox", "--where", "year=1999"),
        "search, refused": run_json("search", "kb", "red fox", "--model", left_truncating_bundle),
        "search, no query": run_json("search", "kb"),
        "info": run_json("info", "kb"),
        "verify": run_json("verify", base_bundle, "--against", "kb"),
        "audit": run_json("audit", "kb"),
        "delete": run_json("delete", "kb", "a", "unknown"),
        "copy": run_json("copy", "kb", "kb-copy"),
        "copy, smaller chunks": run_json("copy", "kb", "kb-small", "--chunk-tokens", 16),
    }
    snapshot.assert_matches("commands/index", outputs)


def test_media_commands(snapshot, run_json, load_embedder, media_bundle, media_files):
    load_embedder(media_bundle)
    outputs = {
        "ingest": run_json("ingest", "kb", media_files, "--model", media_bundle, *FLOAT32),
        "search": run_json("search", "kb", "--image", media_files / "circle.png", "--where", "modality=audio"),
        "verify": run_json("verify", media_bundle, *FLOAT32),
    }
    snapshot.assert_matches("commands/media", outputs)


def test_eval(snapshot, run_json, index_directory, load_embedder, left_truncating_bundle, corpus):
    load_embedder(left_truncating_bundle)
    outputs = {
        "index": run_json("eval", index_directory, corpus),
        "model with baseline": run_json("eval", left_truncating_bundle, corpus, "--baseline", "kb", *FLOAT32),
    }
    snapshot.assert_matches("commands/eval", outputs, masked_keys=["worse"])


def test_certify(snapshot, run_json, index_directory, load_embedder, base_bundle):
    fingerprint = load_embedder(base_bundle, "openvino").contract.fingerprint
    outputs = {
        "own contract": run_json("certify", index_directory, *FLOAT32),
        "other runtime": run_json("certify", index_directory, *OPENVINO),
        "--list": run_json("certify", index_directory, "--list"),
        "info": run_json("info", index_directory)["stdout"]["certificates"],
        "--revoke": run_json("certify", index_directory, "--revoke", fingerprint[:12]),
    }
    snapshot.assert_matches("commands/certify", outputs)


def test_migration_to_smaller_dimension(snapshot, run_json, index_directory, corpus):
    outputs = {
        "01 status": run_json("migrate", "status", "kb"),
        "02 plan": run_json("migrate", "plan", "kb", "--dim", 16, "--widths", "--queries", corpus),
        "03 run": run_json("migrate", "run", "kb", "--dim", 16),
        "04 status": run_json("migrate", "status", "kb"),
        "05 info": run_json("info", "kb")["stdout"]["migration"],
        "06 cutover": run_json("migrate", "cutover", "kb", "--queries", corpus, "--max-drop", 1),
        "07 status": run_json("migrate", "status", "kb"),
        "08 rollback": run_json("migrate", "rollback", "kb"),
        "09 status": run_json("migrate", "status", "kb"),
        "10 cutover --force": run_json("migrate", "cutover", "kb", "--force"),
        "11 finish without --yes": run_json("migrate", "finish", "kb"),
        "12 finish": run_json("migrate", "finish", "kb", "--yes"),
        "13 finish again": run_json("migrate", "finish", "kb", "--yes"),
    }
    snapshot.assert_matches("commands/migrate-dimension", outputs, masked_keys=["worse"])


def test_migration_to_worse_model(snapshot, run_json, index_directory, load_embedder, left_truncating_bundle, corpus):
    load_embedder(left_truncating_bundle)
    target = ("--model", left_truncating_bundle, *FLOAT32)
    shutil.copytree("kb", "kb-blocked")
    with vecpact.Index.open("kb-blocked") as index:
        index.add_vectors(["no text"], np.ones((1, index.contract.dimension)), contract=index.contract)

    outputs = {
        "1 plan, blocked": run_json("migrate", "plan", "kb-blocked", *target),
        "2 run": run_json("migrate", "run", "kb", *target, "--storage", "float16"),
        "3 cutover, refused": run_json("migrate", "cutover", "kb", "--queries", corpus),
        "4 rollback, refused": run_json("migrate", "rollback", "kb"),
    }
    snapshot.assert_matches("commands/migrate-model", outputs, masked_keys=["worse"])


def test_index_directory_files(snapshot, cli, index_directory, load_embedder, base_bundle):
    load_embedder(base_bundle, "openvino")
    cli("certify", "kb", *OPENVINO)
    cli("migrate", "run", "kb", "--dim", 16)
    stored = {
        "listing": sorted(path.name for path in index_directory.iterdir()),
        "vecpact-index.json": read_json("kb/vecpact-index.json"),
        "vecpact-inventory.json": read_json("kb/vecpact-inventory.json"),
    }
    snapshot.assert_matches("index/directory", stored, masked_keys=["id", "segments"])


@stores.needs_server
@pytest.mark.parametrize("make_location", ["server"], indirect=True)
def test_server_commands(snapshot, run_json, make_location, load_embedder, base_bundle):
    embedder = load_embedder(base_bundle)
    texts = ["red fox", "blue sea", "lazy dog", "green tree"]
    vectors = embedder.embed(texts).vectors
    name = make_location.collection("articles")
    client = make_location.client
    client.create_collection(name, models.VectorParams(size=vectors.shape[1], distance=models.Distance.COSINE))
    client.upload_collection(name, vectors, [{"body": text} for text in texts], ids=range(len(texts)), wait=True)

    location = make_location("articles")
    outputs = {
        "1 adopt --dry-run": run_json("adopt", location, "--model", base_bundle, *FLOAT32, "--dry-run", "--sample", 4),
        "2 adopt": run_json("adopt", location, "--model", base_bundle, *FLOAT32),
        "3 info": run_json("info", location),
    }
    client.set_payload(name, {"body": "the stone oven"}, [0])
    outputs["4 audit"] = run_json("audit", location)
    outputs["5 audit --repair"] = run_json("audit", location, "--repair")
    outputs["6 unlock"] = run_json("unlock", location)
    outputs["7 metadata"] = json.loads(client.get_collection(name).config.metadata["vecpact"])
    snapshot.placeholders[outputs["7 metadata"]["id"]] = "<index id>"
    snapshot.assert_matches("commands/server", outputs)
