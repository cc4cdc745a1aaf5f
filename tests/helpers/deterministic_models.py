"""Tiny checkpoints whose weights are the same on every CPU and with every version of torch.

The snapshots hold hashes of these checkpoints, so a change to this module changes the snapshots.
"""

import hashlib
import string

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from helpers import tiny_models

DIMENSION = 32
WORDS = [
    *("the", "red", "fox", "jumps", "over", "lazy", "dog", "query", "passage", "blue"),
    *("sea", "cat", "bread", "moon", "river", "stone", "green", "tree", "flour", "oven"),
]


def make_text(word_count, seed):
    """Return a text of `word_count` words, each of which is one token."""
    word_numbers = hashlib.shake_128(f"text {seed}".encode()).digest(word_count)
    return " ".join(WORDS[number % len(WORDS)] for number in word_numbers)


def save_text_checkpoint(directory, *, seed, prompts, pooling="mean", truncation_side="right"):
    """Save a sentence-transformers checkpoint of a two-layer BERT with a limit of 64 tokens."""
    characters = [*string.ascii_lowercase, *string.digits, *string.punctuation]
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS, *characters]
    pieces += [f"##{character}" for character in characters]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = transformers.BertTokenizer(vocabulary, model_max_length=64, truncation_side=truncation_side)
    tokenizer.save_pretrained(directory)

    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        pad_token_id=vocabulary["[PAD]"],
        hidden_size=DIMENSION,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
    )
    transformers.BertModel(config).save_pretrained(directory)

    layers = [modules.Transformer(str(directory), max_seq_length=64), modules.Pooling(DIMENSION, pooling)]
    SentenceTransformer(modules=layers, prompts=prompts, device="cpu").save(str(directory), create_model_card=False)
    _replace_random_weights(directory, seed)
    return directory


def save_media_checkpoint(directory):
    """Save a checkpoint of EmbeddingGemma 2 that embeds text, images, audio and video."""
    tiny_models.save_multimodal_checkpoint(directory)
    _replace_random_weights(directory, seed=0)
    return directory


def _replace_random_weights(directory, seed):
    """Fill each tensor that is not constant with multiples of 1/1024, which are exact in float32."""

    def fill(weights):
        for name, tensor in weights.items():
            if tensor.min() != tensor.max():
                random_bytes = hashlib.shake_128(f"{name} {seed}".encode()).digest(tensor.numel())
                values = np.frombuffer(random_bytes, np.int8).astype(np.float32) / 1024
                if "word_embeddings" in name:
                    values *= 16  # texts with different words must not be near duplicates
                weights[name] = torch.from_numpy(values).reshape(tensor.shape)

    tiny_models.edit_weights(directory, fill)
