"""The fingerprint of a fresh export, and the files of a bundle and of a Triton repository."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import vecpact

from helpers.snapshots import list_files, read_json

FLOAT32 = ("--runtime", "onnxruntime", "--dtype", "float32")

# Every index is pinned to such a hash. If one changes, a new export of an unchanged checkpoint is refused by the
# indexes that users already have. VECPACT_UPDATE_SNAPSHOTS does not rewrite these values.
GOLDEN_HASHES = {
    "base_bundle": {
        "model_revision": "sha256:07146a78a36f0566a44216d78938235fb6fadf0918ad5c4be0512453a596d757",
        "processor_revision": "sha256:0f4dbd091c8a368894458b10ea87f84ea8697ade4184c7a24633c093a092a14f",
        "prompt_policy": "sha256:0349531ca764173d292b181c1da66067606e46b5a06c7eb8747e9e3734c028f5",
        "fingerprint": "1b0a9bf3d853c4ff3efa0b94709ac2718d61c9eefdc7258db1787ff622db0250",
    },
    "left_truncating_bundle": {
        "model_revision": "sha256:b3ff501437d62320f703425029695e9cd77cfdafa68123f6856d06345ba08a53",
        "processor_revision": "sha256:6eb263f25d3e39fa0ffb05557e987263ea26f5985dbce437b44bcf31971d08e0",
        "prompt_policy": "sha256:be86eb563212713b51faadc9267d543ba78d3eb97a3ab9368591c66c0e79fb15",
        "fingerprint": "c1d67114ad33a2d6c44022cdfe0ae8ca35ade6ad18e574b22171f1ce0a7c17ec",
    },
    "media_bundle": {
        "model_revision": "sha256:74899d99d2a59b800a38a7e797363d1ba1ad757e6f737580de14bf72ce4e002b",
        "processor_revision": "sha256:4982af020934265dccdf577570ee704f6cba9ed7d42b86694891cc3541dd939e",
        "prompt_policy": "sha256:7299cc316f6da2514b0f461120788edb35442be92129ec355cf184520f281b8c",
        "fingerprint": "b4bdc1d253651cc80dbd509cfd9b3b9e5b48fb8ad442c21a6a22a62fd25d00e1",
    },
}


@pytest.mark.parametrize("bundle_fixture", GOLDEN_HASHES)
def test_fresh_export_has_the_golden_fingerprint(request, bundle_fixture):
    embedder = vecpact.load(request.getfixturevalue(bundle_fixture), runtime="onnxruntime", dtype="float32")
    contract = replace(embedder.contract, runtime_revision="onnxruntime-cpu-1.32")
    actual = {
        "model_revision": contract.model_revision,
        "processor_revision": contract.processor_revision,
        "prompt_policy": contract.prompt_policy,
        "fingerprint": contract.fingerprint,
    }
    assert actual == GOLDEN_HASHES[bundle_fixture]


def test_text_bundle_files(snapshot, base_bundle):
    stored = {"listing": list_files(base_bundle), "manifest.json": read_json(base_bundle / "manifest.json")}
    snapshot.assert_matches("bundle/text", stored, masked_keys=["files"], expanded_keys=["records"])
    snapshot.assert_matches("bundle/probes", read_json(base_bundle / "probes.json"))


def test_media_bundle_files(snapshot, media_bundle):
    stored = {"listing": list_files(media_bundle), "manifest.json": read_json(media_bundle / "manifest.json")}
    snapshot.assert_matches("bundle/media", stored, masked_keys=["files", "torch"], expanded_keys=["records", "probes"])


def test_engine_output_and_record(snapshot, run_json, base_bundle):
    pytest.importorskip("tensorrt_rtx")
    shutil.copytree(base_bundle, "bundle")
    outputs = {
        "engine": run_json("engine", "bundle", "--library", "tensorrt-rtx", "--capability", 89, "--dtype", "float32"),
        "manifest.json engines": read_json("bundle/manifest.json")["engines"],
        "info": run_json("info", "bundle", *FLOAT32)["stdout"]["engines"],
    }
    snapshot.assert_matches("bundle/engine", outputs, masked_keys=["sha256", "version"])


@pytest.mark.parametrize("backend", ["python", "onnxruntime", "tensorrt"])
def test_triton_repository(snapshot, run_json, base_bundle, backend):
    outputs = {"triton": run_json("triton", base_bundle, "-o", "repo", "--backend", backend, "--dtype", "float32")}
    outputs["listing"] = [name for name in list_files("repo") if "/lib/vecpact/" not in name]
    for model in ("embed", "embed_encoder"):
        outputs[f"{model}/config.pbtxt"] = Path("repo", model, "config.pbtxt").read_text().splitlines()
    snapshot.assert_matches(f"triton/{backend}", outputs)
