"""What an export includes in the contract, and which checkpoints and options it refuses."""

import shutil

import pytest

import vecpact

from helpers import tiny_models
from helpers.tiny_models import TEXTS, compute_min_cosine, compute_reference_vectors, edit_json


def test_fingerprint_ignores_names_paths_and_library_versions(checkpoint_copy, bundle, tmp_path):
    settings = {"transformers_version": "4.1.0", "_name_or_path": "elsewhere"}
    edit_json(checkpoint_copy / "config.json", lambda config: config.update(settings))

    vecpact.export(checkpoint_copy, tmp_path / "bundle")
    moved_bundle = (tmp_path / "bundle").rename(tmp_path / "moved")

    assert vecpact.load(moved_bundle).contract.fingerprint == vecpact.load(bundle).contract.fingerprint


def test_cache_key_depends_on_content_and_not_on_name(checkpoint_copy, other_bundle):
    original = vecpact.load(checkpoint_copy)
    assert vecpact.load(checkpoint_copy).bundle.path == original.bundle.path

    shutil.copy(other_bundle.with_name("model") / "model.safetensors", checkpoint_copy)
    assert vecpact.load(checkpoint_copy).contract == vecpact.load(other_bundle).contract != original.contract


def test_tokenizer_json_that_disagrees_with_the_library_logs_a_warning(checkpoint_copy, tmp_path, caplog):
    edit_json(checkpoint_copy / "tokenizer.json", lambda config: config["normalizer"].update(lowercase=False))

    bundle = vecpact.export(checkpoint_copy, tmp_path / "bundle").path

    assert "tokenizer.json disagrees" in caplog.text
    expected = compute_reference_vectors(checkpoint_copy, ["Red Fox"], "passage: ")
    actual = vecpact.load(bundle, dtype="float32").embed(["Red Fox"]).vectors
    assert compute_min_cosine(expected, actual) > 0.9999


def test_unknown_module_is_refused_by_name(checkpoint_copy, tmp_path):
    module = {"idx": 2, "name": "2", "path": "2_Whiten", "type": "my_package.Whitening"}
    edit_json(checkpoint_copy / "modules.json", lambda modules: modules.append(module))

    with pytest.raises(vecpact.InputError, match=r"my_package\.Whitening"):
        vecpact.export(checkpoint_copy, tmp_path / "bundle")


def test_checkpoint_without_pooling_config_requires_the_pooling_option(tmp_path):
    checkpoint = tiny_models.save_transformer(tmp_path / "plain")
    with pytest.raises(vecpact.InputError, match="`pooling`"):
        vecpact.export(checkpoint, tmp_path / "bundle")

    bundle = vecpact.export(checkpoint, tmp_path / "bundle", pooling="cls").path

    expected = compute_reference_vectors(tiny_models.save_checkpoint(tmp_path / "cls", pooling="cls"), TEXTS)
    assert compute_min_cosine(expected, vecpact.load(bundle, dtype="float32").embed(TEXTS).vectors) > 0.9999


def test_missing_weights_are_refused_and_not_randomly_initialized(checkpoint_copy, tmp_path):
    tiny_models.edit_weights(checkpoint_copy, lambda weights: weights.pop("encoder.layer.1.output.dense.weight"))

    with pytest.raises(vecpact.InputError, match=r"no weights for encoder\.layer\.1\.output\.dense"):
        vecpact.export(checkpoint_copy, tmp_path / "bundle")


def test_remote_code_does_not_run_without_trust_remote_code(checkpoint_copy, tmp_path):
    marker_path = tmp_path / "executed"
    (checkpoint_copy / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    edit_json(checkpoint_copy / "config.json", lambda config: config.update(model_type="custom", auto_map=auto_map))

    with pytest.raises(vecpact.InputError, match="trust_remote_code=True"):
        vecpact.export(checkpoint_copy, tmp_path / "bundle")
    assert not marker_path.exists()


def test_only_a_bundle_is_replaced_and_only_with_force(checkpoint, other_bundle, tmp_path):
    with pytest.raises(vecpact.InputError, match="is not a bundle"):
        vecpact.export(checkpoint, checkpoint, force=True)

    output = shutil.copytree(other_bundle, tmp_path / "bundle")
    with pytest.raises(vecpact.InputError, match="force=True"):
        vecpact.export(checkpoint, output)
    assert not vecpact.diff(output, other_bundle)

    vecpact.export(checkpoint, output, force=True)
    assert [difference.field for difference in vecpact.diff(output, other_bundle)] == ["model_revision"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 33}, "1 to 32"),
        ({"max_tokens": 129}, "position embeddings for 128"),
        ({"max_tokens": 4}, "Increase `max_tokens`"),
        ({"query_prompt": "Instruct: {task}\nQuery:"}, "unfilled {task}"),
        ({"dtype": "float8"}, "float8"),
    ],
)
def test_invalid_option_is_refused(checkpoint, tmp_path, options, message):
    with pytest.raises(vecpact.InputError, match=message):
        vecpact.export(checkpoint, tmp_path / "bundle", **options)
