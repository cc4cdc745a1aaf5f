"""Every architecture is exported by the same code, and a damaged export of each is detected."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import peft
import pytest
import torch
import transformers

import vecpact
from vecpact.contract.records import PoolingMode
from vecpact.exporter.graph import variants
from vecpact.exporter.graph.lower_attention import lower_attention
from vecpact.exporter.onnx_nodes import is_linear_layer
from vecpact.exporter.parity_checks import check_variant_parity
from vecpact.serving.bundle import GRAPH_FILE, WEIGHTS_FILE, Bundle
from vecpact.serving.manifest import GraphKind
from vecpact.serving.modeling.attention import UNLIMITED, install_attention
from vecpact.serving.runtimes.registry import RuntimeName, Variant
from vecpact.serving.runtimes.tensorrt import load_library

from helpers import tiny_models
from helpers.tiny_models import (
    TEXTS,
    assert_parity,
    compute_min_cosine,
    edit_json,
    export_checkpoint,
    get_token_ids,
    load_reference_model,
    make_text,
    save_checkpoint,
)


@dataclass(frozen=True)
class ExportedModel:
    checkpoint: Path
    bundle: Path


@pytest.fixture(scope="module", params=tiny_models.FAMILIES)
def exported(request, tmp_path_factory):
    """One model of each family. Those with rotary positions get a token limit at which attention runs in blocks."""
    family = request.param
    directory = tmp_path_factory.mktemp(family)
    max_tokens = 1100 if family in tiny_models.ROTARY else 64
    settings = tiny_models.PIPELINES.get(family, {})
    checkpoint = save_checkpoint(directory / "model", family, max_tokens=max_tokens, **settings)
    return ExportedModel(checkpoint, vecpact.export(checkpoint, directory / "bundle").path)


def corrupt_last_linear_layer(model):
    layers = [node for node in model.graph if node.op_type == "MatMul" and node.inputs[1].is_initializer()]
    weights = layers[-1].inputs[1]
    weights.const_value = ir.tensor(-5 * weights.const_value.numpy())


def disable_attention_mask(model):
    """Make the graph treat padding as text."""
    attention_mask = model.graph.inputs[1]
    uses = attention_mask.uses()
    tape = ir.tape.Tape(model.graph)
    all_ones = tape.op("Max", [attention_mask, tape.op("Constant", [], {"value_int": 1})])
    for node, input_index in uses:
        node.replace_input_with(input_index, all_ones)
    model.graph.sort()


def lower_attention_without_windows(model, lowering):
    for node in model.graph:
        if node.domain == "vecpact":
            node.attributes.update({side: ir.AttrInt64(side, UNLIMITED) for side in ("before", "after")})
    lower_attention(model, lowering)


def save_again(checkpoint, directory):
    load_reference_model(checkpoint).save(str(directory), create_model_card=False)
    return directory


def test_parity_in_a_padded_batch_across_windows_and_blocks(exported):
    texts = [*TEXTS, *(make_text(token_count) for token_count in (2, 7, 38, 254, 255, 700, 1200))]
    assert_parity(exported.checkpoint, exported.bundle, texts, dtypes=["float32"])


def test_attention_is_replaced_wherever_transformers_allows_it(exported):
    model_type = json.loads((exported.checkpoint / "config.json").read_text())["model_type"]
    transformer = load_reference_model(exported.checkpoint)[0]
    has_block_loop = any(node.op_type == "Loop" for node in ir.load(exported.bundle / GRAPH_FILE).graph)

    assert install_attention(transformer) == (model_type != "mpnet")
    assert has_block_loop == model_type.startswith(tiny_models.ROTARY)


def test_only_the_pooled_token_is_computed_after_the_last_attention(exported):
    linear_layers = filter(is_linear_layer, ir.load(exported.bundle / GRAPH_FILE).graph)
    single_token_layers = [layer for layer in linear_layers if layer.outputs[0].shape[1] == 1]

    pools_last_token = Bundle.open(exported.bundle).records.processor.pooling == (PoolingMode.LAST_TOKEN,)
    # These are the attention's output projection and the three layers of the MLP.
    assert len(single_token_layers) == (4 if pools_last_token else 0)


def test_bfloat16_engine_builds(exported):
    record = vecpact.build_engine(exported.bundle, dtype="bfloat16", library="tensorrt-rtx", capabilities=[89])

    trt, trt_logger = load_library("tensorrt-rtx")
    assert (record.dtype, record.version) == ("bfloat16", trt.__version__)
    assert (exported.bundle / record.file).stat().st_size > trt.Runtime(trt_logger).engine_header_size
    onnx.checker.check_model(exported.bundle / "model.bfloat16.fast.onnx", full_check=True)


@pytest.mark.parametrize("damage_model", [corrupt_last_linear_layer, disable_attention_mask], ids=["weights", "mask"])
def test_damaged_graph_fails_parity(exported, tmp_path, damage_model):
    bundle = Bundle.open(shutil.copytree(exported.bundle, tmp_path / "copy"))
    graph_path = bundle.get_graph_path("float32", GraphKind.PORTABLE)
    model = ir.load(graph_path)
    damage_model(model)
    ir.save(model, graph_path)
    unhashed_bundle = replace(bundle, manifest=replace(bundle.manifest, file_hashes={}))  # as during an export

    with pytest.raises(vecpact.ParityError, match="fails parity"):
        check_variant_parity(unhashed_bundle, Variant(RuntimeName.ONNXRUNTIME, "float32"), references=[])


def test_suffix_token_that_is_also_the_padding_token_is_pooled_once(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", "qwen3", pooling="lasttoken", max_tokens=16)
    embedder = vecpact.load(export_checkpoint(checkpoint), dtype="float32")
    model = load_reference_model(checkpoint)
    texts = ["hi", make_text(50)]

    rows = get_token_ids(embedder, texts)
    pad_id = model.tokenizer.pad_token_id
    assert [(len(row), row[-1], row.count(pad_id)) for row in rows] == [(2, pad_id, 1), (16, pad_id, 1)]

    with torch.inference_mode():
        last_states = torch.stack([model[0].model(torch.tensor([row])).last_hidden_state[0, -1] for row in rows])
    expected = torch.nn.functional.normalize(last_states).numpy()
    assert compute_min_cosine(expected, embedder.embed(texts).vectors) > 0.9999


def test_attention_window_survives_saving_and_its_loss_is_detected(tmp_path, monkeypatch):
    checkpoint = save_checkpoint(tmp_path / "original", "gemma3_text")
    saved_once = save_again(checkpoint, tmp_path / "saved-once")
    saved_twice = save_again(saved_once, tmp_path / "saved-twice")
    texts = [make_text(length - 2) for length in (4, 9, 40)]  # each text gets two special tokens

    original_bundle = export_checkpoint(checkpoint)
    resaved_bundle = export_checkpoint(saved_twice)
    assert_parity(checkpoint, original_bundle, texts, dtypes=["float32"])
    assert_parity(checkpoint, resaved_bundle, texts, dtypes=["float32"])
    assert not vecpact.diff(original_bundle, resaved_bundle)

    monkeypatch.setattr(variants, "lower_attention", lower_attention_without_windows)
    with pytest.raises(vecpact.ParityError):
        vecpact.export(checkpoint, tmp_path / "damaged")


def test_bidirectional_llama_equals_unmasked_llama_and_needs_no_remote_code(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", "llama")
    llama = transformers.LlamaModel.from_pretrained(checkpoint, attn_implementation="eager")
    (checkpoint / "remote.py").write_text("raise SystemExit('remote code ran')")
    auto_map = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    edit_json(checkpoint / "config.json", lambda config: config.update(model_type="llama_bidirec", auto_map=auto_map))
    texts = [make_text(20)]

    embedder = vecpact.load(export_checkpoint(checkpoint), dtype="float32")

    input_ids = torch.tensor(get_token_ids(embedder, texts))
    with torch.inference_mode():
        pooled = llama(input_ids, attention_mask=torch.zeros(1, 1, 22, 22)).last_hidden_state.mean(dim=1)
    expected = torch.nn.functional.normalize(pooled).numpy()
    assert compute_min_cosine(expected, embedder.embed(texts).vectors) > 0.9999


@pytest.mark.parametrize("saved_by", ["peft", "sentence-transformers"])
def test_lora_adapter_is_merged(checkpoint, bundle, tmp_path, saved_by):
    model = load_reference_model(checkpoint)
    adapter = tmp_path / "adapter"
    lora_config = peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    if saved_by == "peft":
        peft.get_peft_model(model[0].model, lora_config).save_pretrained(adapter)
    else:
        model.add_adapter(lora_config)
        model.save(str(adapter), create_model_card=False)
    expected = model.encode(TEXTS, prompt="passage: ", batch_size=1, normalize_embeddings=True)

    merged_bundle = export_checkpoint(adapter)

    for runtime in ("openvino", "torch"):
        actual = vecpact.load(merged_bundle, runtime, "float32").embed(TEXTS).vectors
        assert compute_min_cosine(expected, actual) > 0.9999
    assert [difference.field for difference in vecpact.diff(bundle, merged_bundle)] == ["model_revision"]

    edit_json(adapter / "adapter_config.json", lambda config: config.update(target_modules=["key"]))
    with pytest.raises(vecpact.InputError, match="match no layer"):
        vecpact.export(adapter, tmp_path / "mismatched")


def test_weights_file_moves_with_the_bundle_and_is_checked_against_its_hash(bundle, embedder, tmp_path):
    moved_bundle = shutil.copytree(bundle, tmp_path / "moved")
    weights_path = moved_bundle / WEIGHTS_FILE
    assert weights_path.stat().st_size > 50_000
    assert str(bundle).encode() not in (moved_bundle / GRAPH_FILE).read_bytes()
    actual = vecpact.load(moved_bundle, dtype="float32").embed(TEXTS).vectors
    np.testing.assert_array_equal(actual, embedder.embed(TEXTS).vectors)

    weights_path.write_bytes(weights_path.read_bytes()[::-1])
    with pytest.raises(vecpact.InputError, match=f"{WEIGHTS_FILE} is missing or does not match"):
        vecpact.load(moved_bundle)

    weights_path.unlink()
    with pytest.raises(vecpact.InputError, match=f"{WEIGHTS_FILE} is missing"):
        vecpact.load(moved_bundle)
