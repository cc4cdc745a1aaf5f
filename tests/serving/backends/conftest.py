import pytest

from helpers import tiny_models


@pytest.fixture(scope="module")
def encode_request(checkpoint):
    """Embed a request body with sentence-transformers, as an endpoint does that adds no prompt by default."""
    model = tiny_models.load_reference_model(checkpoint)
    return lambda body, prompt="": model.encode(body["input"], prompt=prompt, normalize_embeddings=True)
