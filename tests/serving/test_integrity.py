"""A loaded embedder runs the weights that were hashed or refuses, however its bundle's files change."""

import os
import shutil

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index

from helpers import stores, tiny_models

TEXTS = [tiny_models.make_text(5 + number % 40, number) + f" {number}" for number in range(200)]


def replace_directory(directory, source):
    shutil.rmtree(directory)
    shutil.copytree(source, directory)


def overwrite_weight_files(directory, source):
    """With the old sizes and modification times, as `rsync --inplace --times` can leave them."""
    for file in (*directory.glob("*.data"), *directory.glob("*.safetensors")):
        stat = file.stat()
        with file.open("r+b") as writer:
            writer.write((source / file.name).read_bytes())
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("change", [replace_directory, overwrite_weight_files])
@pytest.mark.parametrize("is_warm", [False, True], ids=["after a search", "after bulk work"])
def test_no_foreign_vector_is_stored(bundle, other_bundle, embedder, tmp_path, runtime, change, is_warm):
    directory = shutil.copytree(bundle, tmp_path / "bundle")
    Index.create(tmp_path / "kb", vecpact.load(directory, runtime, "float32")).close()
    with Index.open(tmp_path / "kb") as index:
        index.search("red fox")
        if is_warm:
            index.embedder.embed(TEXTS)
        change(directory, other_bundle)
        try:
            index.add([Document(str(number), text) for number, text in enumerate(TEXTS)])
        except vecpact.Refused as error:
            assert "was changed or removed" in str(error)
            assert index.count() == 0
            assert not (is_warm and change is replace_directory)  # a running server is not affected by a new export
        else:
            stores.assert_embedded(index, embedder)


def test_replacement_with_an_identical_bundle_is_accepted(bundle, embedder, tmp_path):
    directory = shutil.copytree(bundle, tmp_path / "bundle")
    loaded = vecpact.load(directory, "onnxruntime", "float32")
    replace_directory(directory, bundle)
    np.testing.assert_allclose(loaded.embed(TEXTS).vectors, embedder.embed(TEXTS).vectors, atol=1e-5)


def test_torch_keeps_its_weights_when_the_checkpoint_is_overwritten(checkpoint, other_bundle, embedder, tmp_path):
    directory = shutil.copytree(checkpoint, tmp_path / "model")
    loaded = vecpact.load(tiny_models.export_checkpoint(directory), "torch", "float32")
    overwrite_weight_files(directory, other_bundle.with_name("model"))
    np.testing.assert_allclose(loaded.embed(TEXTS).vectors, embedder.embed(TEXTS).vectors, atol=1e-5)


def test_failed_bundle_lookup_is_retried_after_the_bundle_is_restored(bundle, tmp_path):
    directory = shutil.copytree(bundle, tmp_path / "bundle")
    with Index.create(tmp_path / "kb", vecpact.load(directory)) as index:
        index.add([Document("a", "red fox")])
    directory.rename(tmp_path / "moved")
    with Index.open(tmp_path / "kb") as index:
        with pytest.raises(vecpact.InputError, match="needs a model"):
            index.search("fox")
        (tmp_path / "moved").rename(directory)
        assert index.search("fox")[0].id == "a"
