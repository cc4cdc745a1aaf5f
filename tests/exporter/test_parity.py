"""A bundle reproduces the vectors of its checkpoint, or it is not published."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch

import vecpact
from vecpact.serving.batching import pad_batch
from vecpact.serving.modeling.encoder import TextEncoder

from helpers.tiny_models import (
    TEXTS,
    assert_parity,
    compute_min_cosine,
    compute_reference_vectors,
    edit_json,
    export_checkpoint,
    get_token_ids,
    load_reference_model,
    make_text,
    save_checkpoint,
)

SHORT_AND_LONG_TEXT = ["hi", make_text(40)]


@pytest.mark.parametrize("output_dimension", [16, 32])
def test_dense_head_is_part_of_the_graph(tmp_path, output_dimension):
    checkpoint = save_checkpoint(tmp_path / "model", dense=[output_dimension])
    assert_parity(checkpoint, export_checkpoint(checkpoint))


def test_each_pooling_mode_passes_parity_with_padding_and_has_its_own_fingerprint(tmp_path):
    fingerprints = set()
    for pooling, include_prompt in product(["cls", "mean", "max", "lasttoken"], [True, False]):
        checkpoint = save_checkpoint(
            tmp_path / f"{pooling}-{include_prompt}",
            pooling=pooling,
            include_prompt=include_prompt,
            prompts={"query": "query: ", "document": ""},
        )
        bundle = export_checkpoint(checkpoint)
        assert_parity(checkpoint, bundle, SHORT_AND_LONG_TEXT, role="query", prompt="query: ")
        fingerprints.add(vecpact.load(bundle).contract.fingerprint)
    assert len(fingerprints) == 8


@pytest.mark.parametrize(
    ("pooling", "include_prompt"), [("cls", True), ("mean", False), ("max", False), ("lasttoken", True)]
)
def test_left_padding_tokenizer_passes_parity(tmp_path, pooling, include_prompt):
    checkpoint = save_checkpoint(
        tmp_path / "model",
        padding_side="left",
        pooling=pooling,
        include_prompt=include_prompt,
        prompts={"query": "query: "},
    )
    assert load_reference_model(checkpoint).tokenizer.padding_side == "left"

    assert_parity(checkpoint, export_checkpoint(checkpoint), SHORT_AND_LONG_TEXT, role="query", prompt="query: ")


def test_each_role_gets_its_prompt_exactly_once(checkpoint, bundle, embedder):
    assert_parity(checkpoint, bundle, ["red fox"], role="query", prompt="query: ")
    assert_parity(checkpoint, bundle, ["red fox"], role="document", prompt="passage: ")

    query_vectors = embedder.embed(["red fox"], role="query").vectors
    document_vectors = embedder.embed(["red fox"], role="document").vectors
    double_prompt_vectors = compute_reference_vectors(checkpoint, ["red fox"], "query: query: ")
    assert compute_min_cosine(query_vectors, document_vectors) < 0.999
    assert compute_min_cosine(double_prompt_vectors, query_vectors) < 0.999


def test_token_limit_is_that_of_the_reference_when_config_files_disagree(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model")
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(checkpoint / "sentence_bert_config.json", lambda config: config.update(max_seq_length=16))
    edit_json(checkpoint / "tokenizer.json", lambda config: config.update(truncation=truncation))
    assert json.loads((checkpoint / "tokenizer_config.json").read_text())["model_max_length"] == 64
    texts = [make_text(length - 2) for length in (7, 15, 16, 17, 100)]  # each text gets two special tokens

    bundle = export_checkpoint(checkpoint)

    embedder = vecpact.load(bundle)
    model = load_reference_model(checkpoint)
    rows = get_token_ids(embedder, texts)
    assert rows == [model.preprocess([text])["input_ids"][0].tolist() for text in texts]
    assert [len(row) for row in rows] == [7, 15, 16, 16, 16]
    assert vecpact.info(bundle)["records"]["processor_revision"]["max_tokens"] == 16
    assert embedder.embed(texts).truncated == 2
    assert_parity(checkpoint, bundle, texts)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (5, 17), (3, 64)])
def test_graph_is_correct_for_shapes_that_were_not_traced(checkpoint, embedder, shape):
    input_ids = torch.randint(5, 60, shape, generator=torch.Generator().manual_seed(0))
    features = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    with torch.inference_mode():
        pooled = load_reference_model(checkpoint)(features)["sentence_embedding"]
    expected = torch.nn.functional.normalize(pooled).numpy()

    actual = embedder.backend.runtime.run(pad_batch(input_ids.tolist()), low_latency=True)

    assert compute_min_cosine(expected, actual) >= 0.9999


def test_graph_that_is_wrong_for_one_odd_shape_is_not_published(checkpoint, tmp_path, monkeypatch):
    original_forward = TextEncoder.forward

    def forward_with_single_token_bug(self, input_ids, attention_mask):
        vectors = original_forward(self, input_ids, attention_mask)
        return torch.where(attention_mask.sum(dim=1, keepdim=True) == 1, -vectors, vectors)

    monkeypatch.setattr(TextEncoder, "forward", forward_with_single_token_bug)
    with pytest.raises(vecpact.ParityError, match="odd shapes"):
        vecpact.export(checkpoint, tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == []


def test_float16_checkpoint_is_exported_and_verified_in_float32(checkpoint, tmp_path):
    float16_checkpoint = shutil.copytree(checkpoint, tmp_path / "model")
    load_reference_model(checkpoint)[0].model.half().save_pretrained(float16_checkpoint)
    assert json.loads((float16_checkpoint / "config.json").read_text())["dtype"] == "float16"

    embedder = vecpact.load(export_checkpoint(float16_checkpoint), dtype="float32")

    probe = embedder.spec.probes[1]
    expected = compute_reference_vectors(float16_checkpoint, [probe.text], "query: ")[0]
    np.testing.assert_allclose(probe.vector, expected, atol=1e-6)
    assert embedder.contract.dtype == "float32"
    assert embedder.embed(["hi"]).vectors.dtype == np.float32


def test_dim_truncates_and_then_normalizes(checkpoint, bundle, tmp_path):
    expected = compute_reference_vectors(checkpoint, TEXTS, "passage: ")[:, :8]
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    truncated_by_export = vecpact.load(vecpact.export(checkpoint, tmp_path / "bundle", dim=8).path, dtype="float32")
    truncated_by_load = vecpact.load(bundle, dtype="float32", dim=8)

    assert truncated_by_export.contract == truncated_by_load.contract
    for embedder in (truncated_by_export, truncated_by_load):
        np.testing.assert_allclose(embedder.embed(TEXTS).vectors, expected, atol=1e-5)
