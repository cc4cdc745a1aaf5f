import pytest

from helpers import servers, tiny_models


@pytest.fixture(scope="session")
def run_triton_server():
    """The context manager that starts Triton. A test that requests it is skipped if Triton is not installed."""
    if servers.TRITON is None:
        pytest.skip("`make test` installs NVIDIA's Triton wheel, which exists only for Linux")
    return servers.run_triton_server


@pytest.fixture(scope="session")
def prompt_length_bundle(tmp_path_factory):
    """A bundle that excludes its prompt from pooling, so that its graph has a third input with one value per row."""
    checkpoint = tiny_models.save_checkpoint(
        tmp_path_factory.mktemp("prompt-length") / "model",
        include_prompt=False,
        prompts={"query": "query: ", "document": "the passage: "},
    )
    return tiny_models.export_checkpoint(checkpoint)
