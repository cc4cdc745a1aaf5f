"""The precision check: a comparison of a reduced precision with float32 on hundreds of texts, beyond the probes.

A model can use one of two punctuation tokens as an attention sink, and a rounding error can change which one.
modernbert-embed-base does so for about one in fifty texts that end with a bracket.
"""

import logging
import random
from dataclasses import replace

import numpy as np

from vecpact.contract.dtypes import Dtype, get_base_dtype
from vecpact.contract.probes import ROLES
from vecpact.contract.vectors import Vectors, compute_row_cosines
from vecpact.exporter.memory import release_memory
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.loading import create_local_embedder
from vecpact.serving.manifest import GraphKind
from vecpact.serving.runtimes.registry import RuntimeName, Variant, get_float32_variant

logger = logging.getLogger("vecpact")

_TEXTS_PER_ROLE = 192
_SEED = 0
_WORDS = "get set file name open list user path read data time value find item port count the of in to and is for page"
_WORD_SEPARATORS = (" ", " ", "_", ".", " -", "/")  # the space is twice as likely as each other one
_PHRASE_SEPARATORS = (" ", "=", "")
_BRACKET_TEMPLATES = ("(%s)", "[%s]", "{%s}", '"%s"', "$(%s)")


class PrecisionCheck:
    """Compares the dtypes of a bundle with its float32 graph, on generated texts with much punctuation.

    Args:
        bundle: A bundle that has its float32 graphs.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._float32_vectors = _embed_generated_texts(bundle, Dtype.FLOAT32)

    def record_result(self, bundle: Bundle, dtype: str) -> Bundle:
        """Measure the lowest cosine similarity of `dtype` to float32, and return `bundle` with it in its manifest."""
        logger.info("Checking %s on varied short texts", get_base_dtype(dtype))
        cosines = compute_row_cosines(self._float32_vectors, _embed_generated_texts(bundle, dtype))

        min_cosine_by_dtype = {**bundle.manifest.min_cosine_by_dtype, dtype: float(cosines.min())}
        return replace(bundle, manifest=replace(bundle.manifest, min_cosine_by_dtype=min_cosine_by_dtype))


def _embed_generated_texts(bundle: Bundle, dtype: str) -> Vectors:
    release_memory()
    embedder = _create_embedder(bundle, dtype)

    rng = random.Random(_SEED)
    vectors_by_role = []
    for role in ROLES:
        texts = [_generate_text(rng) for _ in range(_TEXTS_PER_ROLE)]
        # These vectors are not validated, so an overflow counts as a failed comparison and raises no error.
        vectors_by_role.append(embedder.embed_tokenized(embedder.preprocessor.tokenize(texts, role), role))
    return np.concatenate(vectors_by_role)


def _create_embedder(bundle: Bundle, dtype: str) -> Embedder:
    if not get_base_dtype(dtype).is_float:
        return create_local_embedder(bundle, Variant(RuntimeName.ONNXRUNTIME, dtype).create_runtime(bundle))

    if dtype != Dtype.FLOAT32:
        # A portable 16-bit graph does its own rounding, so any CPU runtime can run it in place of the float32 graph.
        portable_file = bundle.manifest.graphs[dtype][GraphKind.PORTABLE]
        graphs = {Dtype.FLOAT32.value: {GraphKind.FAST: portable_file, GraphKind.PORTABLE: portable_file}}
        bundle = replace(bundle, manifest=replace(bundle.manifest, graphs=graphs))
    return create_local_embedder(bundle, get_float32_variant().create_runtime(bundle))


def _generate_text(rng: random.Random) -> str:
    """Return a code-like text that ends with a bracket or a quotation mark, such as `get_user=[file.name]`."""
    first_phrase = _generate_phrase(rng, max_word_count=2)
    second_phrase = _generate_phrase(rng, max_word_count=4)
    separator = rng.choice(_PHRASE_SEPARATORS)
    return first_phrase + separator + rng.choice(_BRACKET_TEMPLATES) % second_phrase


def _generate_phrase(rng: random.Random, max_word_count: int) -> str:
    separator = rng.choice(_WORD_SEPARATORS)
    word_count = rng.randint(1, max_word_count)
    return separator.join(rng.choices(_WORDS.split(), k=word_count))
