"""Loading of a bundle whose files are damaged or were changed."""

import shutil

import pytest

import vecpact
from vecpact.serving.bundle import Bundle

from helpers import tiny_models


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


def add_normalizer_that_deletes(tokenizer, character):
    deletion = {"type": "Replace", "pattern": {"String": character}, "content": ""}
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [deletion, tokenizer["normalizer"]]}


TOKENIZER_CHANGES = {
    "accents": lambda tokenizer: tokenizer["normalizer"].update(strip_accents=False),
    "CJK": lambda tokenizer: tokenizer["normalizer"].update(handle_chinese_chars=False),
    "digits": lambda tokenizer: tokenizer["model"]["vocab"].pop("##3"),
    "tab": lambda tokenizer: add_normalizer_that_deletes(tokenizer, "\t"),
    "no-break space": lambda tokenizer: add_normalizer_that_deletes(tokenizer, "\u00a0"),
}


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "probes.json", "manifest.json"])
def test_error_names_the_truncated_file(bundle_copy, name):
    path = bundle_copy / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(vecpact.InputError, match=name):
        vecpact.load(bundle_copy)


def test_newer_format_is_refused(bundle_copy):
    tiny_models.edit_json(bundle_copy / "manifest.json", lambda manifest: manifest.update(format=99))
    with pytest.raises(vecpact.VecpactError, match="format 99"):
        vecpact.load(bundle_copy)


@pytest.mark.parametrize("change_name", TOKENIZER_CHANGES)
def test_changed_token_ids_fail_at_load_even_if_the_hashes_match(bundle_copy, change_name):
    bundle = Bundle.open(bundle_copy)
    tiny_models.edit_json(bundle_copy / "tokenizer.json", TOKENIZER_CHANGES[change_name])
    bundle.write_probes_and_manifest()
    with pytest.raises(vecpact.ParityError, match="token ids"):
        vecpact.load(bundle_copy)


def test_probes_detect_other_weights_under_the_same_contract(bundle_copy, other_bundle, index):
    bundle = Bundle.open(bundle_copy)
    shutil.copy(other_bundle / "model.onnx.data", bundle_copy)
    bundle.write_probes_and_manifest()

    changed_embedder = vecpact.load(bundle_copy, dtype="float32")
    assert changed_embedder.contract == index.contract
    with pytest.raises(vecpact.ParityError, match="changed although its contract did not"):
        index.attach(changed_embedder)
    assert not any(result.passed for result in vecpact.verify(bundle_copy))


def test_torch_runtime_checks_the_hash_of_the_checkpoint(bundle_copy, other_bundle):
    other_checkpoint = str(other_bundle.with_name("model"))
    tiny_models.edit_json(
        bundle_copy / "manifest.json", lambda manifest: manifest["source"].update(checkpoint=other_checkpoint)
    )
    with pytest.raises(vecpact.InputError, match="is missing or does not match its hash"):
        vecpact.load(bundle_copy, "torch")
