"""Under injected faults, no acknowledged write is lost, no deleted point returns, and every vector matches its text."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from vecpact import Collection, Index
from vecpact.index.filters import all_of
from vecpact.index.payload import PayloadSchema
from vecpact.index.stores.factory import connect_server_store

from helpers import fault_scenarios, stores

TESTS_DIRECTORY = Path(fault_scenarios.__file__).parents[1]


@pytest.fixture
def scenario(make_location, monkeypatch):
    monkeypatch.setattr("vecpact.index.migration.backfill_pass._TEXT_PAGE_SIZE", 8)
    monkeypatch.setattr("vecpact.index.state.REFRESH_SECONDS", 0.02)
    with ExitStack() as stack:
        first_client = stack.enter_context(Index.create(make_location("kb"), fault_scenarios.OLD))

        def open_index(embedders):
            if make_location.kind == "directory":  # all clients of a directory share one store
                return fault_scenarios.open_client(first_client.store, embedders)
            location = Collection(make_location.client, make_location.collection("kb"))
            store = stack.enter_context(closing(connect_server_store(location)))
            return fault_scenarios.open_client(store, embedders)

        yield fault_scenarios.Scenario(open_index, seed=int(os.environ.get("FAULT_SEED", 0)))


@stores.parametrize_stores("directory", "local", "server")
def test_migration_survives_concurrent_writers_and_kills(scenario):
    scenario.run()

    print(f"{scenario.kill_count} kills, {scenario.acknowledged_count} acknowledged writes")
    assert scenario.kill_count >= 10
    assert scenario.acknowledged_count >= 200


@stores.parametrize_stores("directory", "local", "server")
def test_scenario_fails_without_the_write_condition(scenario, monkeypatch):
    monkeypatch.setattr(PayloadSchema, "build_version_filter", lambda self, points: all_of())

    with pytest.raises(AssertionError, match="has the vector of another text"):
        scenario.run()


def test_migration_of_a_directory_survives_sigkill(tmp_path):
    Index.create(tmp_path / "kb", fault_scenarios.OLD).close()
    command = [sys.executable, "-m", fault_scenarios.__name__, tmp_path / "kb"]

    for kill_count in range(100):
        seed = str(kill_count)
        process = subprocess.run([*command, seed], cwd=TESTS_DIRECTORY, capture_output=True)
        if process.returncode != -signal.SIGKILL:
            break

    assert process.returncode == 0, process.stderr.decode()
    assert kill_count >= 3
