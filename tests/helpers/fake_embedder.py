"""An embedder without a model. A text's vector is a function of its words, so a test can compute the expected one."""

import zlib

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from vecpact.contract.fingerprint import NORMALIZATION, Contract
from vecpact.contract.records import ProcessorRecord, PromptPolicy
from vecpact.contract.spec import EmbeddingSpec
from vecpact.serving.backends.base import EmbeddingBackend
from vecpact.serving.batching import BatchLimits
from vecpact.serving.embedder import Embedder
from vecpact.serving.preprocessing import TextPreprocessor, join_title_and_text


class FakeBackend(EmbeddingBackend):
    """Calls `compute_vector` for each text, on the caller's thread."""

    batch_limits = BatchLimits(max_batch_tokens=100_000)
    max_concurrent_batches = 0

    def __init__(self, compute_vector):
        self.embedded_count = 0
        self._compute_vector = compute_vector

    def embed_batch(self, texts, role, *, low_latency=False):
        self.embedded_count += len(texts)
        return np.stack([self._compute_vector(join_title_and_text(text.title, text.text)) for text in texts])


class FakeEmbedder(Embedder):
    """A text's vector is the sum of one pseudorandom vector for each word, so a few of its words retrieve it.

    With `blind`, the vector depends only on the first letter, which simulates a model of poor quality.
    """

    def __init__(self, name, dimension=32, max_tokens=200, blind=False, dtype="float32"):
        tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        preprocessor = TextPreprocessor(tokenizer, ProcessorRecord(max_tokens), PromptPolicy.from_prompts("", ""))
        contract = Contract(name, f"words-{max_tokens}", "toy-1", dtype, dimension, NORMALIZATION, "none")
        super().__init__(name, EmbeddingSpec(contract), preprocessor, FakeBackend(self.vector))
        self.blind = blind

    @property
    def calls(self):
        """The number of texts that the backend has embedded."""
        return self.backend.embedded_count

    @calls.setter
    def calls(self, count):
        self.backend.embedded_count = count

    def vector(self, text):
        words = (text[:1] if self.blind else text).split()
        seeds = [zlib.crc32(f"{self.name} {word}".encode()) for word in words]
        total = sum(np.random.default_rng(seed).normal(size=self.contract.dimension) for seed in seeds)
        return np.float32(total / np.linalg.norm(total))


def make_sentence(number, length=8):
    """Return `length` words that occur in no sentence with another number."""
    return " ".join(f"w{number}x{position}" for position in range(length))
