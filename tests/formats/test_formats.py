"""Files that an earlier version stored. An archive is never regenerated; a new format adds its own.

The archive of format 1 has a bundle with media encoders, and an index with a certificate and an unfinished migration.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import vecpact
from vecpact.serving.bundle import Bundle

from helpers import stores, tiny_models

ACTIVE_FINGERPRINT = "72afc9dd71593ab216de4b960f3bf19309742f4dafec3b1f54f9a311f783696f"
INACTIVE_FINGERPRINT = "ac290f3fc996c316aeeb8573a78c16bfc22f3cf1c62569a4a24a3d7af13baef7"


@pytest.fixture(autouse=True)
def extracted_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name("1.tar.xz")) as archive:
        archive.extractall(filter="data")


def test_bundle_keeps_its_fingerprint_and_passes_parity():
    spec = Bundle.open(Path("bundle")).build_spec("onnxruntime-cpu-1.32+media-torch-cpu-2.14-float32", "float32")
    assert spec.contract.fingerprint == ACTIVE_FINGERPRINT

    results = vecpact.verify("bundle")
    assert all(result.passed for result in results)
    assert {"alone", "image", "audio", "video"} <= results[0].cases.keys()


def test_index_is_intact_and_its_migration_can_continue():
    assert len(vecpact.info("index")["certificates"]) == 1
    embedder = vecpact.load("bundle", dtype="float32")
    vecpact.certify("index", embedder)  # the installed runtime may be newer than the archive's

    with vecpact.Index.open("index", embedder) as index:
        assert index.contract.fingerprint == ACTIVE_FINGERPRINT
        assert index.count() == 3
        assert index.store.count_points() == 5

        (hit,) = index.search("fox", where={"year": 2027})
        assert (hit.id, hit.title, hit.text) == ("007", "Café", "the red fox")
        assert index.add([vecpact.Document("long", tiny_models.make_text(150))]).unchanged == 1
        assert index.search(vecpact.Media("circle.png"))[0].score == pytest.approx(1, abs=1e-4)

        truncated_vectors = np.stack([chunk.vector[:16] for chunk in stores.read_chunks(index)])
        expected_vectors = truncated_vectors / np.linalg.norm(truncated_vectors, axis=1, keepdims=True)
        vecpact.Migration(index).cutover(force=True)
        assert index.contract.fingerprint == INACTIVE_FINGERPRINT
        actual_vectors = np.stack([chunk.vector for chunk in stores.read_chunks(index)])
        np.testing.assert_allclose(actual_vectors, expected_vectors, atol=1e-6)

        assert index.states.state.client_vector is None
        assert index.states.state.previous_models == ()
        assert vecpact.audit(index, sample=0).left == 0

        vecpact.Migration(index).finish()
        assert ACTIVE_FINGERPRINT in [contract.fingerprint for contract in index.states.state.previous_contracts]


@pytest.mark.parametrize("file", ["bundle/manifest.json", "index/vecpact-index.json"])
def test_newer_format_is_refused_with_the_file_name(file):
    tiny_models.edit_json(Path(file), lambda content: content.update(format=2))
    with pytest.raises(vecpact.VecpactError, match=f"{file} has format 2, and this vecpact reads up to 1"):
        vecpact.info(Path(file).parent)
