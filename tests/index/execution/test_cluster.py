"""Ingest and migration on a real Ray cluster."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import vecpact
from vecpact import Cluster, Document, Index, Migration
from vecpact.index.execution.cluster import WorkerAllocation, allocate_workers
from vecpact.index.migration.backfill import BackfillResult

from helpers import ray_cluster, stores, tiny_models
from helpers.tags import assert_chunks_tagged

pytestmark = pytest.mark.filterwarnings("error:.*will be removed in Ray")

DOCUMENTS = [
    Document(f"d{number}", f"{number} {tiny_models.make_text(5 + number % 90, number)}", metadata={"n": number})
    for number in range(600)
]


class FatalDocument(Document):
    """Kills the worker that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


@pytest.fixture(scope="module")
def two_node_cluster():
    """The address of a running cluster, and the cache directory of each node."""
    with pytest.MonkeyPatch.context() as patch, ray_cluster.start_two_nodes() as cluster:
        for name, value in ray_cluster.LOOPBACK.items():
            patch.setenv(name, value)
        patch.setattr("vecpact.index.ingest.job._MAX_BATCH_DOCUMENTS", 20)
        yield cluster


def find_worker_pids(cache_directory):
    """Return the process ids of the Ray Data workers on the node that has `cache_directory`."""
    pids = []
    for process_directory in Path("/proc").glob("[0-9]*"):
        try:
            is_worker = (process_directory / "cmdline").read_bytes().startswith(b"ray::MapWorker")
            if is_worker and os.fsencode(cache_directory) in (process_directory / "environ").read_bytes():
                pids.append(int(process_directory.name))
        except OSError:  # The process has exited.
            continue
    return pids


def read_payloads(index):
    """Return the id and payload of each point, without the random write token."""
    return [(chunk.id, {**chunk.payload, "write_token": None}) for chunk in stores.read_chunks(index)]


def read_vectors(index):
    return np.stack([chunk.vector for chunk in stores.read_chunks(index)])


@stores.parametrize_stores("directory", "server")
def test_result_equals_a_local_run_although_a_worker_is_killed(make_location, two_node_cluster, embedder, other):
    address, cache_directories = two_node_cluster
    second_node_pids = []

    def iter_documents_and_kill_worker():
        yield from DOCUMENTS[:300]
        second_node_pids.extend(find_worker_pids(cache_directories[1]))
        os.kill(second_node_pids[0], signal.SIGKILL)
        yield from DOCUMENTS[300:]

    with (
        Index.create(make_location("local"), embedder) as local_index,
        Index.create(make_location("ray"), embedder) as ray_index,
    ):
        local_index.add(DOCUMENTS)
        report = ray_index.add(iter_documents_and_kill_worker(), cluster=Cluster(address))

        assert len(second_node_pids) == 1
        assert report.stored + report.unchanged == len(DOCUMENTS)
        assert read_payloads(ray_index) == read_payloads(local_index)
        np.testing.assert_allclose(read_vectors(ray_index), read_vectors(local_index), atol=1e-5)
        assert_chunks_tagged(stores.read_chunks(ray_index), embedder.contract)

        migration = Migration(ray_index)
        result = migration.run(other, cluster=Cluster(address))
        assert result == BackfillResult(embedded=local_index.store.count_points(), left=0)
        migration.cutover(force=True)
        stores.assert_embedded(ray_index, other)


def test_worker_with_another_bundle_is_refused_before_any_write(
    cli, two_node_cluster, bundle, other_bundle, monkeypatch
):
    address, cache_directories = two_node_cluster
    driver_bundle = shutil.copytree(bundle, cache_directories[0] / "model")
    shutil.copytree(other_bundle, cache_directories[1] / "model")
    monkeypatch.setenv("VECPACT_CACHE", str(cache_directories[0]))
    Path("a.txt").write_text("the red fox")

    result = cli("ingest", "kb", "a.txt", "--model", driver_bundle, "--ray", address, status=3)
    assert "a worker on" in result.stderr
    assert "model_revision" in result.stderr
    assert cli("info", "kb", "--json").json["documents"] == 0

    result = cli("ingest", "kb", "a.txt", "--ray", address, "--ray-gpus", 1, status=1)
    assert "resources for 0 workers" in result.stderr


def test_migrate_command_runs_on_the_cluster(cli, two_node_cluster, bundle, other_bundle, other):
    address, _ = two_node_cluster
    Path("a.txt").write_text("the red fox")
    cli("ingest", "kb", "a.txt", "--model", bundle)

    assert "workers on Ray" in cli("migrate", "run", "kb", "--model", other_bundle, "--ray", address).stderr

    cli("migrate", "cutover", "kb", "--force")
    with Index.open("kb") as index:
        stores.assert_embedded(index, other)


def test_address_without_a_port_is_refused():
    with pytest.raises(vecpact.InputError, match="HOST:PORT"):
        Cluster("local")


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, [{"CPU": 32}, {"CPU": 0}, {"CPU": 16}], WorkerAllocation(worker_count=6, cpus_per_worker=8)),
        ({}, [{"CPU": 2}, {"CPU": 12}], WorkerAllocation(worker_count=7, cpus_per_worker=2)),
        ({"workers": 3}, [{"CPU": 4}, {"CPU": 4}], WorkerAllocation(worker_count=3, cpus_per_worker=2)),
        ({"gpus": 0.5}, [{"CPU": 16, "GPU": 2}, {"CPU": 64}], WorkerAllocation(worker_count=4, cpus_per_worker=4)),
    ],
)
def test_node_resources_are_divided_among_workers(settings, nodes, expected):
    assert allocate_workers(Cluster("auto", **settings), nodes) == expected


@stores.parametrize_stores("server")
def test_batch_that_kills_every_worker_ends_the_run(make_location, two_node_cluster, embedder):
    address, _ = two_node_cluster
    with (
        Index.create(make_location("kb"), embedder) as index,
        pytest.raises(vecpact.VecpactError, match="died on the same"),
    ):
        index.add([FatalDocument("a", "red fox")], cluster=Cluster(address, workers=1))
