"""Tiny checkpoints with random weights, and the reference vectors that their bundles are compared with."""

import json
import string
from itertools import pairwise

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import vecpact.serving.modeling.architectures  # registers llama_bidirec
from vecpact.contract.dtypes import get_min_cosine
from vecpact.serving.runtimes.registry import CPU_GRAPH_RUNTIMES

CPU = (*CPU_GRAPH_RUNTIMES, "torch")  # all CPU runtimes
DIMENSION = 32
WORDS = "the red fox jumps over a lazy dog hi query passage blue sea cat bread moon river stone green tree".split()  # noqa: SIM905
CHINESE = "向量检索的文本数据模型今天很好"
THAI = "การค้นหาเอกสารดวยเวกเตอร์"
TEXTS = ["hi", "red fox", "Café 42\tnaïve\u00a0向量 ค้นหา", "the lazy dog " * 4, "blue sea cat moon " * 40]

_ENCODER = {"hidden_size": DIMENSION, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "head_dim": 16}
_WINDOWED = {**_DECODER, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_NO_SPECIAL_IDS = {"bos_token_id": None, "eos_token_id": None, "cls_token_id": None, "sep_token_id": None}

# The config settings of each tested architecture.
FAMILIES = {
    "bert": {**_ENCODER, "max_position_embeddings": 128},
    "xlm-roberta": {**_ENCODER, "max_position_embeddings": 130, "type_vocab_size": 1},
    "distilbert": {"dim": DIMENSION, "n_layers": 2, "n_heads": 2, "hidden_dim": 64, "max_position_embeddings": 128},
    "mpnet": {**_ENCODER, "max_position_embeddings": 130},
    "modernbert": {**_ENCODER, "local_attention": 8, "global_attn_every_n_layers": 2, **_NO_SPECIAL_IDS},
    "qwen3": _DECODER,
    "llama_bidirec": _DECODER,
    "gemma3_text": {**_WINDOWED, "use_bidirectional_attention": True},
    "embedding_gemma2": {
        **_WINDOWED,
        "embedding_dim": DIMENSION,
        "hidden_size_per_layer_input": 8,
        "per_layer_config": {},
    },
}
# The families with rotary position embeddings, which accept any token limit.
ROTARY = ("modernbert", "qwen3", "llama_bidirec", "gemma3_text", "embedding_gemma2")
# The `save_checkpoint` arguments that give a family the modules of its real embedding model.
PIPELINES = {"qwen3": {"pooling": "lasttoken", "padding_side": "left"}, "gemma3_text": {"dense": [64, DIMENSION]}}


def make_text(token_count, start=0):
    """Return a text of `token_count` tokens, not counting special tokens."""
    return " ".join(WORDS[(start + position * position) % len(WORDS)] for position in range(token_count))


def make_tokenizer(family="bert", padding_side="right", **settings):
    """Return a WordPiece tokenizer in which each of WORDS is one token."""
    characters = sorted({*string.ascii_lowercase, *string.digits, *string.punctuation, *CHINESE, *THAI} - {"a"})
    continuations = [f"##{character}" for character in ["a", *characters]]
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS, *characters, *continuations]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}

    settings |= {"model_max_length": 64, "padding_side": padding_side}
    if family == "bert":
        return transformers.BertTokenizer(vocabulary, **settings)

    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=4000))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if family == "qwen3":  # it ends each text with its padding token
        tokenizer.post_processor = processors.TemplateProcessing("$A [PAD]", special_tokens=[("[PAD]", 1)])
    else:
        special_tokens = [("[CLS]", 0), ("[SEP]", 2)]
        tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=special_tokens)
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_input_names=["input_ids", "attention_mask"], **settings
    )


def save_transformer(directory, family="bert", seed=0, padding_side="right", **settings):
    """Save a plain transformers checkpoint, which has no pooling config."""
    torch.manual_seed(seed)
    tokenizer = make_tokenizer(family, padding_side)
    config_settings = {
        **FAMILIES.get(family, _DECODER),
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        **settings,
        "initializer_range": 0.1,
    }
    model_type = "embedding_gemma2_text" if family == "embedding_gemma2" else family
    config = transformers.AutoConfig.for_model(model_type, **config_settings)

    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_checkpoint(
    directory, family="bert", *, pooling="mean", dense=(), prompts=None, include_prompt=True, max_tokens=64, **settings
):
    """Save a sentence-transformers checkpoint. `dense` lists the output dimensions of its dense heads."""
    save_transformer(directory, family, **settings)
    transformer = modules.Transformer(str(directory), max_seq_length=max_tokens)
    heads = [modules.Dense(in_features, out_features) for in_features, out_features in pairwise([DIMENSION, *dense])]
    pooling_module = modules.Pooling(DIMENSION, pooling, include_prompt=include_prompt)

    model = SentenceTransformer(modules=[transformer, pooling_module, *heads], prompts=prompts, device="cpu")
    model.save(str(directory), create_model_card=False)
    return directory


def save_multimodal_checkpoint(directory):
    """Save a tiny EmbeddingGemma 2 with its vision and audio encoders and its real processors."""
    torch.manual_seed(0)
    media_tokens = {
        "image_token": "<|image|>",
        "audio_token": "<|audio|>",
        "boi_token": "<|i>",
        "eoi_token": "<i|>",
        "boa_token": "<|a>",
        "eoa_token": "<a|>",
    }
    tokenizer = make_tokenizer("gemma", extra_special_tokens=dict(media_tokens))
    processor = transformers.EmbeddingGemma2Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=140, patch_size=4),
        tokenizer,
        transformers.EmbeddingGemma2VideoProcessor(max_soft_tokens=70, patch_size=4, fps=1, max_frames=4),
        "{% for m in messages %}{% for c in m.content %}{{ c.text if c.type == 'text' else '<|' ~ c.type ~ '|>' }}"
        "{% endfor %}{% endfor %}",
    )
    token_ids = {
        f"{name}_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in media_tokens.items()
        if name != "eoa_token"
    }

    media_encoder = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    config = transformers.EmbeddingGemma2Config(
        text_config={
            **FAMILIES["embedding_gemma2"],
            "vocab_size": len(tokenizer),
            "pad_token_id": 1,
            "initializer_range": 0.1,
        },
        vision_config={
            **media_encoder,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "intermediate_size": 32,
            "patch_size": 4,
            "position_embedding_size": 512,
        },
        audio_config={**media_encoder, "output_proj_dims": 16, "subsampling_conv_channels": [128, 4]},
        video_token_id=processor.video_token_id,
        initializer_range=0.2,
        **token_ids,
    )
    transformer = transformers.AutoModel.from_config(config)
    transformer.vision_tower.patch_embedder.position_embedding_table.data.normal_(0, 0.2)
    transformer.save_pretrained(directory)
    processor.save_pretrained(directory)

    model = SentenceTransformer(modules=[modules.Transformer(str(directory)), modules.Pooling(DIMENSION)], device="cpu")
    model.max_seq_length = 1024
    model.save(str(directory), create_model_card=False)
    return directory


def edit_weights(directory, change):
    """Call `change` on the checkpoint's tensors, by name, and save them again."""
    weights = load_file(directory / "model.safetensors")
    change(weights)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def edit_json(path, change):
    """Call `change` on the content of a JSON file, and save it again."""
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def load_reference_model(directory):
    return SentenceTransformer(str(directory), device="cpu", model_kwargs={"dtype": torch.float32})


def compute_reference_vectors(directory, texts, prompt=""):
    """Embed `texts` with sentence-transformers in float32, one text at a time."""
    return load_reference_model(directory).encode(list(texts), prompt=prompt, batch_size=1, normalize_embeddings=True)


def compute_min_cosine(expected, actual):
    """Return the lowest row-wise cosine similarity of two arrays of unit rows."""
    assert expected.shape == actual.shape
    return float((np.float64(expected) * actual).sum(axis=1).min())


def export_checkpoint(checkpoint, **options):
    """Export `checkpoint` to a sibling directory, and return the bundle's path."""
    return vecpact.export(checkpoint, checkpoint.with_name(f"{checkpoint.name}-bundle"), **options).path


def get_token_ids(embedder, texts):
    return [tokenized.token_ids for tokenized in embedder.preprocessor.tokenize(texts, "document")]


def assert_parity(checkpoint, bundle, texts=TEXTS, role="document", prompt="", runtimes=CPU, dtypes=("auto",)):
    """Assert that each runtime and dtype reproduces the reference when all `texts` are embedded in one call."""
    expected = compute_reference_vectors(checkpoint, texts, prompt)
    for runtime in runtimes:
        for dtype in dtypes:
            embeddings = vecpact.load(bundle, runtime, dtype).embed(texts, role=role)
            min_cosine = compute_min_cosine(expected, embeddings.vectors)
            assert min_cosine >= get_min_cosine(embeddings.contract.dtype), (runtime, dtype)
