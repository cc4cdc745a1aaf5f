"""16-bit and 8-bit dtypes: overflow is refused, and a vector never depends on its batch."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import vecpact
from vecpact.contract.dtypes import MIN_TOP_10_AGREEMENT, get_min_cosine
from vecpact.exporter.parity_checks import compute_top_10_agreement
from vecpact.exporter.quantization.w8a8 import quantize_weights
from vecpact.serving.batching import pad_batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.manifest import GraphKind
from vecpact.serving.parity import TOP_10_CASE, ParityResult

from helpers import tiny_models
from helpers.tiny_models import (
    TEXTS,
    compute_min_cosine,
    compute_reference_vectors,
    edit_weights,
    export_checkpoint,
    save_checkpoint,
)

CALIBRATION_TEXTS = [" ".join(random.Random(seed).choices(tiny_models.WORDS, k=2 + seed % 30)) for seed in range(128)]


@pytest.fixture(scope="module")
def overflowing_checkpoint(tmp_path_factory):
    """Only the rare token ~ uses channel 0, which a feed-forward layer multiplies beyond the float16 maximum."""
    checkpoint = save_checkpoint(tmp_path_factory.mktemp("overflowing") / "model", "llama")
    tilde_id = tiny_models.make_tokenizer("llama").convert_tokens_to_ids("~")

    def inject_outlier(weights):
        weights["embed_tokens.weight"][:, 0] = 0
        weights["embed_tokens.weight"][tilde_id, 0] = 10
        weights["layers.0.self_attn.o_proj.weight"][0] = 0
        weights["layers.0.mlp.up_proj.weight"][:, 0] = 50_000

    edit_weights(checkpoint, inject_outlier)
    return checkpoint


@pytest.fixture(scope="module")
def ill_conditioned_checkpoint(tmp_path_factory):
    """Only the token [ uses channels 0 and 1. A layer amplifies their small difference, which rounding removes."""
    checkpoint = save_checkpoint(tmp_path_factory.mktemp("ill-conditioned") / "model", "llama")
    bracket_id = tiny_models.make_tokenizer("llama").convert_tokens_to_ids("[")

    def inject_cancellation(weights):
        weights["embed_tokens.weight"][:, :2] = 0
        weights["embed_tokens.weight"][bracket_id, 0] = 1.001
        weights["embed_tokens.weight"][bracket_id, 1] = 1
        weights["layers.0.self_attn.o_proj.weight"][:2] = 0
        weights["layers.0.mlp.up_proj.weight"][:, 0] = 2**12
        weights["layers.0.mlp.up_proj.weight"][:, 1] = -(2**12)

    edit_weights(checkpoint, inject_cancellation)
    return checkpoint


@pytest.fixture(scope="module")
def int8_bundle(checkpoint, tmp_path_factory):
    output = tmp_path_factory.mktemp("int8") / "bundle"
    return vecpact.export(checkpoint, output, dtype="int8", calibration=CALIBRATION_TEXTS)


def run_gpu_graph(bundle, dtype, texts):
    """Run the graph that a GPU would run, in numpy's 16-bit arithmetic."""
    evaluator = ReferenceEvaluator(str(Bundle.open(bundle).get_graph_path(dtype, GraphKind.FAST)))
    batch = pad_batch(tiny_models.get_token_ids(vecpact.load(bundle), texts))
    return evaluator.run(None, batch)[0]


def test_norms_stay_in_float32_when_squared_activations_would_overflow(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", "qwen3")

    def scale_weights(weights):
        weights["embed_tokens.weight"] *= 1500
        weights["layers.0.self_attn.q_proj.weight"] *= 300  # a norm reads the 16-bit output of this layer

    edit_weights(checkpoint, scale_weights)
    assert tiny_models.load_reference_model(checkpoint)[0].model.embed_tokens.weight.max() > 300

    bundle = export_checkpoint(checkpoint, dtype="float16")

    assert vecpact.load(bundle).contract.dtype == "float16"
    tiny_models.assert_parity(checkpoint, bundle, runtimes=["onnxruntime", "torch"], dtypes=["float16", "bfloat16"])
    expected = compute_reference_vectors(checkpoint, TEXTS)
    for dtype in ("float16", "bfloat16"):
        assert get_min_cosine(dtype) < compute_min_cosine(expected, run_gpu_graph(bundle, dtype, TEXTS)) < 1
    assert vecpact.build_engine(bundle, library="tensorrt-rtx", capabilities=[75]).dtype == "float16"


def test_overflow_at_run_time_raises_an_error_with_the_row_index(overflowing_checkpoint, tmp_path):
    bundle = export_checkpoint(overflowing_checkpoint, dtype="float16")
    documents = [vecpact.Document("a", "hi"), vecpact.Document("b", "red ~"), vecpact.Document("c", "cat")]
    assert np.isfinite(vecpact.load(bundle, dtype="float32").embed(["red ~"]).vectors).all()

    for runtime in ("onnxruntime", "torch"):
        with vecpact.Index.create(tmp_path / runtime, vecpact.load(bundle, runtime)) as index:
            with pytest.raises(vecpact.InvalidVector, match=r"row 1 \(id 'b'\) contains NaN"):
                index.add(documents)
            assert index.count() == 0


def test_overflow_during_calibration_refuses_float16_and_names_the_layer(overflowing_checkpoint, tmp_path):
    calibration = [f"{text} ~" for text in CALIBRATION_TEXTS]

    with pytest.raises(vecpact.ParityError, match=r'layers\.0\.mlp\.up_proj reaches .* `dtype="bfloat16"`'):
        vecpact.export(overflowing_checkpoint, tmp_path / "bundle", dtype="float16", calibration=calibration)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("family", ["gemma3_text", "embedding_gemma2"])
def test_float16_is_refused_for_architectures_that_are_documented_to_overflow(tmp_path, family):
    checkpoint = save_checkpoint(tmp_path / "model", family)

    with pytest.raises(vecpact.ParityError, match=r'authors .* `dtype="bfloat16"`'):
        export_checkpoint(checkpoint, dtype="float16")


def test_float16_is_unavailable_unless_the_export_checked_it(bundle):
    with pytest.raises(vecpact.InputError, match="export the model with that `dtype`"):
        vecpact.load(bundle, "torch", "float16")


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_int8_is_accurate_and_independent_of_the_batch(checkpoint, int8_bundle, runtime):
    embedder = vecpact.load(int8_bundle.path, runtime)
    expected = compute_reference_vectors(checkpoint, ["red fox"], "passage: ")

    unbatched = embedder.embed(["red fox"]).vectors
    batched = embedder.embed(["red fox", tiny_models.make_text(60)]).vectors[:1]

    assert get_min_cosine("int8") < compute_min_cosine(expected, unbatched) < 1 - 1e-6
    assert compute_min_cosine(unbatched, batched) > 0.99999
    parity_cases = int8_bundle.manifest.parity[f"{embedder.contract.runtime_revision}/{embedder.contract.dtype}"]
    assert parity_cases[TOP_10_CASE] >= MIN_TOP_10_AGREEMENT


def test_other_calibration_texts_change_the_dtype_and_are_not_stored(checkpoint, int8_bundle, tmp_path):
    calibration = [f"zz {text}" for text in CALIBRATION_TEXTS]

    other_bundle = vecpact.export(checkpoint, tmp_path / "bundle", dtype="int8", calibration=calibration).path

    assert [difference.field for difference in vecpact.diff(int8_bundle.path, other_bundle)] == ["dtype"]
    assert not any(CALIBRATION_TEXTS[20].encode() in path.read_bytes() for path in other_bundle.iterdir())


def test_int8_requires_enough_distinct_calibration_texts(checkpoint, tmp_path):
    with pytest.raises(vecpact.InputError, match="at least 64"):
        vecpact.export(checkpoint, tmp_path / "bundle", dtype="int8", calibration=["hi"] * 100)


def test_damaged_int8_weights_with_valid_hashes_fail_on_load(int8_bundle, tmp_path):
    directory = shutil.copytree(int8_bundle.path, tmp_path / "copy")
    weights_path = directory / "model.int8.onnx.data"
    weights_path.write_bytes(weights_path.read_bytes()[::-1])
    replace(int8_bundle, path=directory).write_probes_and_manifest()

    with pytest.raises(vecpact.ParityError, match="fails parity"):
        vecpact.load(directory)


def test_int8_parity_includes_top_10_agreement():
    angles = np.arange(12) * 0.1
    arc = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert compute_top_10_agreement(arc, arc) == 1

    # The only non-neighbor of each point is the far end of the arc. Swapping the ends changes it for the 10 inner ones.
    arc_with_swapped_ends = arc[[11, *range(1, 11), 0]]
    assert compute_top_10_agreement(arc, arc_with_swapped_ends) == pytest.approx(1 - 10 / 120)

    result = ParityResult("openvino-cpu-1.0/int8-0", {"alone": 0.999, TOP_10_CASE: 0.5})
    assert not result.passed
    assert TOP_10_CASE in str(result.build_error())


def test_int8_engine_builds(int8_bundle):
    record = vecpact.build_engine(int8_bundle.path, library="tensorrt-rtx", capabilities=[89])
    assert record.dtype.startswith("int8-")


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_w8a8_reaches_the_16_bit_threshold_and_is_independent_of_the_batch(family, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", family)
    expected = compute_reference_vectors(checkpoint, TEXTS)

    bundle = export_checkpoint(checkpoint, dtype="w8a8")
    embedder = vecpact.load(bundle)
    batched = embedder.embed(TEXTS).vectors
    unbatched = np.concatenate([embedder.embed([text]).vectors for text in TEXTS])

    assert embedder.contract.dtype.startswith("w8a8-")
    assert 0.999 < compute_min_cosine(expected, batched) < 1 - 1e-6
    assert compute_min_cosine(unbatched, batched) > 0.9999
    np.testing.assert_allclose(batched[:2], expected[:2], atol=1e-5)  # texts of a few tokens stay in float32
    with pytest.raises(vecpact.InputError, match="only on onnxruntime"):
        vecpact.build_engine(bundle, library="tensorrt-rtx", capabilities=[89])


def test_bfloat16_that_passes_the_probes_but_fails_the_precision_check_is_never_selected_by_auto(
    ill_conditioned_checkpoint, bundle, tmp_path, monkeypatch, caplog
):
    ill_conditioned_bundle = export_checkpoint(ill_conditioned_checkpoint)

    embedder = vecpact.load(ill_conditioned_bundle, "onnxruntime", "bfloat16")  # it loads, so it passes the probes
    assert "some texts have a cosine similarity of only" in caplog.text
    expected = compute_reference_vectors(ill_conditioned_checkpoint, ["a[b]"])
    assert compute_min_cosine(expected, embedder.embed(["a[b]"]).vectors) < 0.999

    monkeypatch.setattr("vecpact.serving.runtimes.torch.supports_bfloat16", lambda device: True)
    for directory, expected_dtype in ((bundle, "bfloat16"), (ill_conditioned_bundle, "float32")):
        assert vecpact.load(directory, "torch").contract.dtype == expected_dtype
        assert Bundle.open(directory).resolve_dtype("auto", "bfloat16") == expected_dtype

    with pytest.raises(vecpact.ParityError, match="bfloat16 is refused: on varied short texts"):
        vecpact.export(ill_conditioned_checkpoint, tmp_path / "bundle", dtype="bfloat16")


def test_w8a8_keeps_ill_conditioned_layers_in_float32(ill_conditioned_checkpoint, tmp_path, caplog):
    caplog.set_level("INFO", "vecpact")
    texts = ["the red fox [and] the cat of the hill"]

    embedder = vecpact.load(vecpact.export(ill_conditioned_checkpoint, tmp_path / "bundle", dtype="w8a8").path)

    attempt_count = caplog.text.count("groups of linear layers to 8 bits")
    assert attempt_count > 1
    expected = compute_reference_vectors(ill_conditioned_checkpoint, texts)
    assert 0.999 < compute_min_cosine(expected, embedder.embed(texts).vectors) < 1 - 1e-7


def test_w8a8_weights_cannot_saturate_and_have_less_error_than_plain_rounding():
    rng = np.random.default_rng(0)
    weights = np.float32(rng.normal(size=(96, 50)))
    correlated_inputs = np.float32(rng.normal(size=(500, 12)) @ rng.normal(size=(12, 96)))

    weight_int8, scales = quantize_weights(weights, correlated_inputs)

    pair_sums = np.int16(weight_int8[::2]) + weight_int8[1::2]
    assert np.abs(pair_sums).max() * 255 < 2**15  # times the largest uint8 input, each sum fits into int16
    compensated_error = np.linalg.norm(correlated_inputs @ (weight_int8 * scales - weights))
    plain_error = np.linalg.norm(correlated_inputs @ (np.rint(weights / scales) * scales - weights))
    assert compensated_error < 0.6 * plain_error
