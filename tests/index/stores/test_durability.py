"""An index directory under a power failure, a full disk, missing files, a read-only mount and a long HNSW build."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Migration

from helpers.fake_embedder import FakeEmbedder, make_sentence

EMBEDDER = FakeEmbedder("a")
DOCUMENTS = [Document(str(number), make_sentence(number)) for number in range(50)]
HNSW_VECTORS = np.random.default_rng(0).normal(size=(20_100, 3))  # enough to start an HNSW build
HNSW_IDS = [str(row) for row in range(len(HNSW_VECTORS))]
NO_PERIODIC_COMMIT = "commit=600"  # a mount option, so that only an explicit sync reaches the disk

LARGE_INGEST_PROGRAM = """
import sys, numpy, vecpact
contract = vecpact.Contract("m", "p", "r", "float32", 3, "truncate-then-l2-v1", "none")
with vecpact.Index.create(sys.argv[1], contract) as index:
    metadata = [{"blob": numpy.random.default_rng(seed).bytes(30_000).hex()} for seed in range(1024)]
    try:
        index.add_vectors(list(map(str, range(1024))), numpy.ones((1024, 3)), contract=contract, metadata=metadata)
    except vecpact.VecpactError as error:
        print(error)
"""


@pytest.fixture
def make_disk_image(tmp_path):
    if os.geteuid() != 0 or not shutil.which("mkfs.ext4"):
        pytest.skip("a disk image needs root and mkfs.ext4")

    def make_image(mebibytes):
        image = tmp_path / "disk.img"
        subprocess.run(["mkfs.ext4", "-q", "-m0", image, f"{mebibytes}M"], check=True)
        return image

    return make_image


@contextmanager
def mount_image(image, *options):
    mount_point = image.with_suffix(".mount")
    mount_point.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-o", ",".join(["loop", *options]), image, mount_point]).returncode != 0:
        pytest.skip("this host cannot mount a disk image")
    try:
        yield mount_point
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)


def simulate_power_failure(image):
    """Return a copy of what has reached the disk. It lacks the page cache of the mounted file system."""
    crashed_image = image.with_stem("crashed")
    subprocess.run(["cp", "--sparse=always", image, crashed_image], check=True)
    return crashed_image


def remove_matching_paths(directory, pattern):
    paths = list(directory.glob(pattern))
    assert paths
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def test_acknowledged_writes_survive_a_power_failure(make_disk_image):
    image = make_disk_image(400)
    with mount_image(image, NO_PERIODIC_COMMIT) as disk, Index.create(disk / "new/kb", EMBEDDER) as index:
        for document in DOCUMENTS:
            index.add([document])
        index.delete(["0"])
        Migration(index).run(dim=16)
        index.add_vectors(["external"], np.ones((1, 32)), contract=EMBEDDER.contract)
        crashed_image = simulate_power_failure(image)

    with mount_image(crashed_image) as disk, Index.open(disk / "new/kb", EMBEDDER) as index:
        status = Migration(index).status()
        assert index.count() == 50
        assert status.phase == "filling"
        assert status.without_inactive == 0
        assert index.search(make_sentence(49), k=1)[0].id == "49"
        assert vecpact.audit(index).left == 0


def test_hnsw_build_survives_a_power_failure(make_disk_image, contract):
    image = make_disk_image(600)
    with mount_image(image, NO_PERIODIC_COMMIT) as disk, Index.create(disk / "kb", contract) as index:
        index.add_vectors(HNSW_IDS, HNSW_VECTORS, contract=contract)
        index.add_vectors(["last"], [[1, 0, 0]], contract=contract)
        crashed_image = simulate_power_failure(image)

    with mount_image(crashed_image) as disk, Index.open(disk / "kb") as index:
        assert index.count() == 20_101
        assert index.store.count_indexed_vectors() == 20_100
        assert index.search_vector([1, 0, 0], contract=contract, k=1)[0].id == "last"


def test_large_metadata_on_a_small_disk_is_refused_and_does_not_crash(make_disk_image):
    with mount_image(make_disk_image(120)) as disk:
        command = [sys.executable, "-c", LARGE_INGEST_PROGRAM, disk / "kb"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "MiB of space left" in result.stdout

        with Index.open(disk / "kb") as index:
            assert index.count() == 0


def test_read_only_index_can_be_searched_and_copied(make_disk_image, tmp_path):
    image = make_disk_image(200)
    with mount_image(image) as disk, Index.create(disk / "kb", EMBEDDER) as index:
        index.add(DOCUMENTS)

    with (
        mount_image(image, "ro") as disk,
        Index.open(disk / "kb", EMBEDDER) as index,
        Index.open(disk / "kb") as second_reader,
    ):
        assert index.search(make_sentence(7), k=1)[0].id == "7"
        assert second_reader.count() == 50

        with pytest.raises(vecpact.InputError, match="read-only"):
            index.add(DOCUMENTS)
        with pytest.raises(vecpact.InputError, match="read-only"):
            index.delete(["7"])
        with pytest.raises(vecpact.InputError, match="read-only"):
            Migration(index).run(dim=8)

        assert vecpact.copy(index, tmp_path / "copy").documents == 50


@pytest.mark.parametrize(
    "pattern",
    ["points", "points/*", "points/segments/*", "points/segments/*/version.info", "points/segments/*/*mapping*"],
)
def test_missing_files_are_reported(cli, tmp_path, bundle, pattern):
    cli("ingest", "kb", "-", "--model", bundle, input='{"id": "a", "text": "red fox"}')
    remove_matching_paths(tmp_path / "kb", "points/wal/*")  # the engine could restore the points from its log
    remove_matching_paths(tmp_path / "kb", pattern)

    for _ in range(2):  # the first attempt must not hide the damage from the second
        message = cli("search", "kb", "fox", status=1).stderr
        assert "is damaged" in message or "are complete" in message


def test_searches_run_during_the_hnsw_build(tmp_path, contract, monkeypatch):
    top_ids_during_build = []

    def search_until_exit(command, **options):
        with subprocess.Popen(command) as process:
            while process.poll() is None:
                top_ids_during_build.append(index.search_vector(HNSW_VECTORS[7], contract=contract, k=1)[0].id)
        return subprocess.CompletedProcess(command, process.returncode)

    with Index.create(tmp_path / "kb", contract) as index:
        monkeypatch.setattr(subprocess, "run", search_until_exit)
        index.add_vectors(HNSW_IDS, HNSW_VECTORS, contract=contract)
        assert set(top_ids_during_build) == {"7"}
        assert index.store.count_indexed_vectors() == index.count() == len(HNSW_VECTORS)
    assert not list(tmp_path.glob("kb/.points*"))


def test_failed_hnsw_build_loses_no_points(tmp_path, contract, monkeypatch):
    monkeypatch.setattr("vecpact.index.stores.edge_optimizer._OPTIMIZER_PROGRAM", "raise MemoryError")
    with Index.create(tmp_path / "kb", contract) as index:
        with pytest.raises(vecpact.VecpactError, match=r"MemoryError.*All writes are stored"):
            index.add_vectors(HNSW_IDS, HNSW_VECTORS, contract=contract)
        assert index.count() == len(HNSW_VECTORS)


def test_migrated_vector_stays_on_disk_and_quantized(tmp_path):
    with Index.create(tmp_path / "kb", EMBEDDER, quantization="scalar") as index:
        index.add(DOCUMENTS)
        migration = Migration(index)
        migration.run(storage="float16")
        migration.cutover(force=True)
        migration.finish()

    config = json.loads((tmp_path / "kb/points/edge_config.json").read_text())
    (vector_config,) = config["vectors"].values()
    assert vector_config["datatype"] == "float16"
    assert vector_config["memory"] == "cold"
    assert "scalar" in config["quantization_config"]
