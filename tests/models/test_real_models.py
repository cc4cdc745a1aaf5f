"""Real checkpoints from the Hub. `make test-models` runs these tests, which take about half an hour on two cores."""

import subprocess
import sys
from itertools import product

import numpy as np
import pytest

import vecpact
from vecpact.contract.probes import SHORT_TEXTS
from vecpact.serving.bundle import WEIGHTS_FILE, Bundle
from vecpact.serving.hub import resolve_checkpoint

from helpers.tiny_models import WORDS, compute_min_cosine, load_reference_model

pytestmark = pytest.mark.models

MODERNBERT = "nomic-ai/modernbert-embed-base"
EMBEDDING_GEMMA = "google/embeddinggemma-2"
RUNTIMES = ("openvino", "onnxruntime")
PROMPTS_BY_MODEL = {  # from the model cards
    "sentence-transformers/all-mpnet-base-v2": {"query": "", "document": ""},
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": {"query": "", "document": ""},
    "intfloat/e5-small-v2": {"query": "query: ", "document": "passage: "},
    MODERNBERT: {"query": "search_query: ", "document": "search_document: "},
    EMBEDDING_GEMMA: {"query": "task: search result | query: ", "document": "title: none | text: "},
}
ATTENTION_WINDOW_BY_MODEL = {MODERNBERT: 64, EMBEDDING_GEMMA: 512}  # tokens on each side

LONG_TEXT = " ".join(
    f"Entry {number} records {number * number % 97} barrels of {WORDS[number % 20]}." for number in range(110)
)
SHORT_SAMPLES = ["Which river is the longest?", "def add(a, b):\n    return a + b", "¿Dónde está la estación?"]
TEXTS = [*SHORT_SAMPLES, LONG_TEXT]


def export_in_subprocess(model, directory, *options):
    bundle = directory / "bundle"
    subprocess.run([sys.executable, "-m", "vecpact", "export", model, "-o", bundle, *options], check=True)
    return bundle


def compute_reference_for_both_roles(model):
    """Return the unnormalized vectors of TEXTS as queries, followed by those as documents."""
    reference_model = load_reference_model(resolve_checkpoint(model))
    prompts = PROMPTS_BY_MODEL[model].values()
    return np.concatenate([reference_model.encode(TEXTS, prompt=prompt, batch_size=1) for prompt in prompts])


@pytest.mark.parametrize("model", PROMPTS_BY_MODEL)
def test_parity_on_texts_that_are_not_probes(model, tmp_path):
    assert not set(TEXTS) & set(SHORT_TEXTS)
    bundle = export_in_subprocess(model, tmp_path)
    reference_vectors = compute_reference_for_both_roles(model)
    dimensions = (768, 256) if model == EMBEDDING_GEMMA else (None,)

    for runtime, dimension in product(RUNTIMES, dimensions):
        embedder = vecpact.load(bundle, runtime, "float32", dimension)
        actual = np.concatenate([embedder.embed(TEXTS, role=role).vectors for role in ("query", "document")])
        truncated = reference_vectors[:, :dimension]
        min_cosine = compute_min_cosine(truncated / np.linalg.norm(truncated, axis=1, keepdims=True), actual)
        print(f"\n{model} on {runtime} with dimension {actual.shape[1]}: lowest cosine {min_cosine:.7f}")
        assert min_cosine >= 0.9999

    assert embedder.preprocessor.count_tokens([LONG_TEXT])[0] > 2 * ATTENTION_WINDOW_BY_MODEL.get(model, 0)


def test_modernbert_avoids_the_rounding_errors_that_change_its_attention_sink(tmp_path):
    texts = ["cd $(basename $1 .tar.gz)", "kill $(lsof -t -i:8080)"]

    bundle = export_in_subprocess(MODERNBERT, tmp_path, "--dtype", "w8a8", "--max-tokens", "128")

    prompt = PROMPTS_BY_MODEL[MODERNBERT]["document"]
    expected = load_reference_model(resolve_checkpoint(MODERNBERT)).encode(texts, prompt=prompt, batch_size=1)
    assert compute_min_cosine(expected, vecpact.load(bundle).embed(texts).vectors) >= 0.999
    assert not Bundle.open(bundle).passes_precision_check("bfloat16")


def test_bundle_with_weights_over_2_gb_can_be_moved_and_loaded(tmp_path):
    model = "FacebookAI/xlm-roberta-large"

    bundle = export_in_subprocess(model, tmp_path, "--pooling", "mean", "--max-tokens", "128")
    moved_bundle = bundle.rename(tmp_path / "moved")

    assert (moved_bundle / WEIGHTS_FILE).stat().st_size > 2**31
    reference_model = load_reference_model(resolve_checkpoint(model))
    expected = reference_model.encode(SHORT_SAMPLES, batch_size=1, normalize_embeddings=True)
    for runtime in RUNTIMES:
        actual = vecpact.load(moved_bundle, runtime, "float32").embed(SHORT_SAMPLES).vectors
        assert compute_min_cosine(expected, actual) >= 0.9999
