"""Checkpoints that would pass parity with wrong vectors, because the reference loads them in the same wrong way."""

import io
import logging
import shutil
import threading
import time

import numpy as np
import pytest
import sentencepiece
import transformers
from sentence_transformers import SentenceTransformer

import vecpact
from vecpact.serving.modeling.checkpoint import load_sentence_transformer

from helpers.tiny_models import (
    TEXTS,
    assert_parity,
    compute_min_cosine,
    compute_reference_vectors,
    edit_json,
    export_checkpoint,
    get_token_ids,
    make_text,
    make_tokenizer,
    save_checkpoint,
    save_transformer,
)

BIDIRECTIONAL_MODEL_CODE = """
from transformers import Qwen2Model

class BidirectionalQwen(Qwen2Model):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **{**kwargs, "is_causal": False})
"""


def assert_export_refused(checkpoint, message, **options):
    with pytest.raises(vecpact.InputError, match=message):
        export_checkpoint(checkpoint, **options)
    assert not checkpoint.with_name(f"{checkpoint.name}-bundle").exists()


def update_json(path, **values):
    edit_json(path, lambda content: content.update(values))


def delete_tokenizer_files(checkpoint):
    for path in checkpoint.glob("tokenizer*"):
        path.unlink()


def train_sentencepiece_model():
    """Return a serialized SentencePiece model of about 70 pieces."""
    texts = [make_text(20, start) for start in range(20)] + TEXTS
    buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=buffer, vocab_size=70, hard_vocab_limit=False, minloglevel=2
    )
    return buffer.getvalue()


def test_checkpoint_without_tokenizer_files_is_refused(tmp_path):
    checkpoint = save_transformer(tmp_path / "model")
    delete_tokenizer_files(checkpoint)
    assert_export_refused(checkpoint, "tokenizer files are missing", pooling="mean")


def test_tokenizer_of_a_smaller_model_is_refused(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", vocab_size=1000)
    assert_export_refused(checkpoint, "was trained with 1000")


def test_padded_embedding_table_is_accepted(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", vocab_size=256)
    assert_parity(checkpoint, export_checkpoint(checkpoint), runtimes=["onnxruntime"])


@pytest.mark.parametrize("is_special", [False, True])
def test_token_without_an_embedding_is_refused(checkpoint_copy, is_special):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["acme"], special_tokens=is_special)
    tokenizer.save_pretrained(checkpoint_copy)
    assert_export_refused(checkpoint_copy, "'acme'.*embeds only ids below")


def test_media_placeholder_without_an_embedding_is_refused_only_in_texts(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", "qwen3")
    make_tokenizer("qwen3", extra_special_tokens={"image_token": "<image>"}).save_pretrained(checkpoint)

    embedder = vecpact.load(export_checkpoint(checkpoint), "openvino", "float32")

    expected = compute_reference_vectors(checkpoint, ["red fox"])
    assert compute_min_cosine(expected, embedder.embed(["red fox"]).vectors) > 0.9999
    with pytest.raises(vecpact.InputError, match="'<image>'"):
        embedder.embed(["red <image> fox"])


def test_model_with_the_same_vector_for_every_text_is_refused(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", "llama", pooling="cls")
    assert_export_refused(checkpoint, "same vector for every")


def test_custom_code_for_a_built_in_model_type_is_not_skipped(tmp_path):
    built_in_checkpoint = save_checkpoint(tmp_path / "built-in", "qwen2")
    custom_checkpoint = shutil.copytree(built_in_checkpoint, tmp_path / "custom")
    (custom_checkpoint / "modeling.py").write_text(BIDIRECTIONAL_MODEL_CODE)
    update_json(custom_checkpoint / "config.json", auto_map={"AutoModel": "modeling.BidirectionalQwen"})
    assert_export_refused(custom_checkpoint, "trust_remote_code=True")

    custom_embedder = vecpact.load(export_checkpoint(custom_checkpoint, trust_remote_code=True), dtype="float32")

    custom_model = SentenceTransformer(str(custom_checkpoint), trust_remote_code=True)
    expected = custom_model.encode(TEXTS, normalize_embeddings=True)
    assert compute_min_cosine(expected, custom_embedder.embed(TEXTS).vectors) > 0.9999
    assert compute_min_cosine(expected, compute_reference_vectors(built_in_checkpoint, TEXTS)) < 0.99
    built_in_embedder = vecpact.load(export_checkpoint(built_in_checkpoint), dtype="float32")
    assert built_in_embedder.contract.model_revision != custom_embedder.contract.model_revision


@pytest.mark.parametrize(
    ("family", "file_name", "settings", "message"),
    [
        ("bert", "tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["t.Slow", None]}}, "trust_remote_code=True"),
        ("qwen3", "config.json", {"architectures": ["Qwen3BiModel"]}, "loads it as the causal"),
        ("qwen3", "config.json", {"use_bidirectional_attention": True}, "loads it as the causal"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", "config_sentence_transformers.json", {"similarity_fn_name": "euclidean"}, "normalize=True"),
    ],
)
def test_setting_that_the_loaded_class_ignores_is_refused(tmp_path, family, file_name, settings, message):
    checkpoint = save_checkpoint(tmp_path / "model", family)
    update_json(checkpoint / file_name, **settings)
    assert_export_refused(checkpoint, message)


def test_add_eos_token_is_refused_until_the_tokenizer_applies_it(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model", "qwen3", pooling="lasttoken")
    update_json(checkpoint / "tokenizer.json", post_processor=None)
    update_json(checkpoint / "tokenizer_config.json", add_eos_token=True, eos_token="[SEP]")
    assert_export_refused(checkpoint, "sets add_eos_token to True")

    # These are the steps that the error message advises.
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(checkpoint)

    (token_ids,) = get_token_ids(vecpact.load(export_checkpoint(checkpoint)), ["red fox"])
    assert token_ids[-1] == tokenizer.eos_token_id


def test_dot_product_model_requires_the_normalize_option(cli, checkpoint_copy, bundle):
    update_json(checkpoint_copy / "config_sentence_transformers.json", similarity_fn_name="dot")
    assert "--normalize" in cli("export", checkpoint_copy, "-o", "dot", status=1).stderr

    cli("export", checkpoint_copy, "-o", "dot", "--normalize")
    assert not vecpact.diff("dot", bundle)


def test_dot_product_model_with_a_normalize_module_is_accepted(checkpoint_copy, bundle):
    update_json(checkpoint_copy / "config_sentence_transformers.json", similarity_fn_name="dot")
    module = {"idx": 2, "name": "2", "path": "2_Normalize", "type": "sentence_transformers.models.Normalize"}
    edit_json(checkpoint_copy / "modules.json", lambda modules: modules.append(module))

    assert not vecpact.diff(export_checkpoint(checkpoint_copy), bundle)


def test_directory_name_never_selects_the_prompts(tmp_path):
    neutral_checkpoint = save_checkpoint(tmp_path / "my-model")
    e5_named_checkpoint = shutil.copytree(neutral_checkpoint, tmp_path / "minilm-vs-e5-base")
    assert_export_refused(e5_named_checkpoint, "suggests the E5 family.*`query_prompt`")

    expected_contract = vecpact.load(neutral_checkpoint).contract  # this caches a bundle of the same files
    with pytest.raises(vecpact.InputError, match="`query_prompt`"):
        vecpact.load(e5_named_checkpoint)

    bundle = export_checkpoint(e5_named_checkpoint, query_prompt="", document_prompt="")
    assert vecpact.load(bundle).contract == expected_contract


def test_chinese_bge_model_gets_its_query_instruction(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "model")
    (checkpoint / "README.md").write_text("---\nbase_model: BAAI/bge-small-zh-v1.5\n---\n")

    prompts = vecpact.info(checkpoint)["records"]["prompt_policy"]

    assert prompts["query_prompt"] == "为这个句子生成表示以用于检索相关文章："
    assert prompts["document_prompt"] == ""


def test_checkpoint_with_only_a_sentencepiece_model_is_exported(tmp_path):
    serialized_model = train_sentencepiece_model()
    processor = sentencepiece.SentencePieceProcessor(model_proto=serialized_model)
    checkpoint = save_transformer(tmp_path / "model", "xlm-roberta", vocab_size=len(processor) + 2)
    delete_tokenizer_files(checkpoint)
    (checkpoint / "sentencepiece.bpe.model").write_bytes(serialized_model)

    embedder = vecpact.load(export_checkpoint(checkpoint, pooling="mean"))

    text_ids = [piece_id + 1 for piece_id in processor.encode("the red fox")]  # fairseq shifts each id by one
    assert get_token_ids(embedder, ["the red fox"]) == [[0, *text_ids, 2]]
    assert list(embedder.preprocessor.find_unknown_texts(["the red fox", "поиск"])) == [1]


def test_reranker_is_refused(tmp_path):
    checkpoint = save_transformer(tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(checkpoint, num_labels=1)
    transformers.BertForSequenceClassification(config).save_pretrained(checkpoint)

    assert_export_refused(checkpoint, "is a reranker", pooling="cls")
    assert_export_refused(checkpoint, "is a reranker")


def test_left_truncation_keeps_the_prompt(checkpoint_copy, checkpoint):
    update_json(checkpoint_copy / "tokenizer_config.json", truncation_side="left")
    embedder = vecpact.load(export_checkpoint(checkpoint_copy), dtype="float32")
    words = ["cat"] * 100 + make_text(40).split()

    embeddings = embedder.embed([" ".join(words)], "query")

    kept_words = words[-60:]  # the limit of 64 tokens, minus 2 special tokens and 2 prompt tokens
    expected = compute_reference_vectors(checkpoint, [" ".join(kept_words)], "query: ")
    np.testing.assert_allclose(embeddings.vectors, expected, atol=1e-5)
    assert embeddings.truncated == 1


def test_concurrent_loads_leave_logging_enabled(checkpoint, monkeypatch):
    def load_slowly(*args, **options):
        time.sleep(0.3)
        return SentenceTransformer(*args, **options)

    monkeypatch.setattr("vecpact.serving.modeling.checkpoint.SentenceTransformer", load_slowly)
    threads = [threading.Thread(target=load_sentence_transformer, args=(checkpoint, None)) for _ in range(2)]
    for thread in threads:
        thread.start()
        time.sleep(0.2)  # the second load starts during the first, and ends after it
    for thread in threads:
        thread.join()

    disabled_level = logging.root.manager.disable
    logging.disable(logging.NOTSET)  # so that a failure does not affect other tests
    assert disabled_level == logging.NOTSET
