import gc
import io
import json
import os

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import vecpact
from vecpact.cli import main

from helpers import stores, tiny_models

PROMPTS = {"query": "query: ", "document": "passage: "}

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["VECPACT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Exclude imported objects from garbage collection, which each export runs several times."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # torch's compiler reports every object that is not collected at exit as a leak


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_models.save_checkpoint(tmp_path_factory.mktemp("a") / "model", prompts=PROMPTS)


@pytest.fixture(scope="session")
def bundle(checkpoint):
    return vecpact.export(checkpoint, checkpoint.with_name("bundle")).path


@pytest.fixture(scope="session")
def other_bundle(tmp_path_factory):
    """A bundle with the same name, dimension and prompts as `bundle`, but with other weights."""
    directory = tmp_path_factory.mktemp("b") / "model"
    tiny_models.save_checkpoint(directory, seed=1, prompts=PROMPTS)
    return vecpact.export(directory, directory.with_name("bundle")).path


@pytest.fixture(scope="session")
def embedder(bundle):
    return vecpact.load(bundle, dtype="float32")


@pytest.fixture(scope="session")
def other(other_bundle):
    """The embedder of `other_bundle`."""
    return vecpact.load(other_bundle, dtype="float32")


@pytest.fixture
def index(make_location, embedder):
    with vecpact.Index.create(make_location("kb"), embedder) as index:
        yield index


@pytest.fixture
def make_location(request, tmp_path, monkeypatch):
    """A function from a name to the location of a new index: a directory, or each of `stores.parametrize_stores`."""
    store_kind = getattr(request, "param", "directory")
    with stores.open_location_factory(store_kind, tmp_path, monkeypatch) as location_factory:
        yield location_factory


@pytest.fixture
def contract():
    return vecpact.Contract(
        model_revision="toy-model-r1",
        processor_revision="toy-processor-r1",
        runtime_revision="python-toy-r1",
        dtype="python-float",
        dimension=3,
        normalization="truncate-then-l2-v1",
        prompt_policy="toy-query-doc-policy-v1",
    )


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in the test's directory and check its exit status. With --json, `.json` is the parsed output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0, input=""):
        stdin = io.BufferedReader(io.BytesIO(input.encode()))
        result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
        expected_statuses = status if isinstance(status, tuple) else (status,)
        assert result.exit_code in expected_statuses, result.output
        if "--json" in arguments and result.stdout:
            result.json = json.loads(result.stdout)
        return result

    return run_command
