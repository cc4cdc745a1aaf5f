"""The --json output and the stage files of sdg, prep, train and tune."""

import json
from pathlib import Path

from helpers import chat_server, deterministic_models
from helpers.snapshots import hash_value, list_files, read_json

FLOAT32 = ("--runtime", "onnxruntime", "--dtype", "float32")
ONE_STEP = ("--steps", 1, "--batch-size", 8, "--precision", "float32")


def write_documents():
    Path("documents").mkdir()
    for number in range(12):
        paragraphs = [deterministic_models.make_text(50, (number, part)) for part in range(3)]
        Path(f"documents/{number}.md").write_text("\n\n".join(paragraphs))


def write_pairs():
    rows = []
    for seed in range(60):
        passage = deterministic_models.make_text(8, seed)
        rows.append({"query": " ".join(passage.split()[:4]), "positive": passage})
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def truncate_members(content):
    """Keep the first two items of each list or object in a JSON object."""
    shortened = {}
    for key, value in content.items():
        if isinstance(value, dict):
            shortened[key] = dict(sorted(value.items())[:2])
        elif isinstance(value, list):
            shortened[key] = value[:2]
        else:
            shortened[key] = value
    return shortened


def describe_stage(directory):
    """Return the stage's files, its stage.json, and the first two lines of each of its data files."""
    file_names = list_files(directory)
    description = {"listing": file_names, "stage.json": read_json(f"{directory}/stage.json")}
    for name in file_names:
        if name.endswith(".jsonl"):
            description[name] = [json.loads(line) for line in Path(directory, name).read_text().splitlines()[:2]]
        elif name.endswith(".tsv"):
            description[name] = Path(directory, name).read_text().splitlines()[:2]
    return description


def test_sdg_then_prep(snapshot, run_json, load_embedder, base_bundle):
    load_embedder(base_bundle)
    write_documents()
    requests = []
    with chat_server.run_chat_server(bodies=requests) as url:
        output = run_json("sdg", "documents", "--model", base_bundle, *FLOAT32, "-o", "questions", "--llm", url)
    prompts = sorted(request["messages"][0]["content"] for request in requests)
    request_keys = sorted({key for request in requests for key in request})
    outputs = {"sdg": output, "prompts": hash_value(prompts), "request keys": request_keys}
    outputs["waves/0.json"] = truncate_members(read_json("questions/waves/0.json"))
    # The hash of the language model's settings includes the mock server's port.
    snapshot.assert_matches("tuning/sdg", outputs | describe_stage("questions"), masked_keys=["llm"])

    output = run_json("prep", "questions", "--model", base_bundle, *FLOAT32, "-o", "data", "--margin", 0)
    snapshot.assert_matches("tuning/prep-generated", {"prep": output} | describe_stage("data"))


def test_prep_then_train(snapshot, run_json, load_embedder, base_bundle):
    load_embedder(base_bundle)
    write_pairs()
    output = run_json("prep", "pairs.jsonl", "--model", base_bundle, *FLOAT32, "-o", "data", "--negatives", 1)
    outputs = {"prep": output, "mined.json": truncate_members(read_json("data/mined.json"))}
    snapshot.assert_matches("tuning/prep-labeled", outputs | describe_stage("data"))

    output = run_json("train", "data", "--model", base_bundle, *FLOAT32, "-o", "trained", *ONE_STEP)
    snapshot.assert_matches("tuning/train", {"train": output} | describe_stage("trained"), masked_keys=["best_step"])


def test_tune(snapshot, run_json, load_embedder, base_bundle):
    load_embedder(base_bundle)
    write_pairs()
    output = run_json("tune", "pairs.jsonl", "--model", base_bundle, *FLOAT32, "-o", "tuned", *ONE_STEP)
    output["stdout"]["comparison"]["worse"].clear()  # one step of training changes the ranking by chance
    outputs = {"tune": output, "listing": sorted(path.name for path in Path("tuned").iterdir())}
    outputs["stage.json"] = read_json("tuned/stage.json")
    snapshot.assert_matches("tuning/tune", outputs, masked_keys=["comparison"])
