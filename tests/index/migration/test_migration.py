import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Migration
from vecpact.data.index_marker import STATE_FILE
from vecpact.index.migration.backfill import BackfillResult
from vecpact.index.migration.gate import GateFailed

from helpers import fault_scenarios, servers, stores, tiny_models
from helpers.fake_embedder import FakeEmbedder, make_sentence

DOCUMENTS = [
    Document(str(number), f"first {make_sentence(number)}\n\n{make_sentence(number)} again") for number in range(40)
]


class FakeClock:
    """A replacement for the `time` module in which only `sleep` advances the clock."""

    def __init__(self):
        self.seconds = 0.0

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


@pytest.fixture
def old_embedder():
    return FakeEmbedder("old")


@pytest.fixture
def new_embedder():
    return FakeEmbedder("new", 48)


@pytest.fixture
def populated_index(make_location, old_embedder):
    with Index.create(make_location("kb"), old_embedder) as index:
        index.add(DOCUMENTS)
        yield index


@pytest.fixture
def open_second_client(make_location, populated_index):
    def open_client(embedders):
        if make_location.kind == "directory":
            return fault_scenarios.open_client(populated_index.store, embedders)
        return Index.open(make_location("kb"), embedders)

    return open_client


@stores.all_stores
def test_migration_cutover_then_rollback(populated_index, old_embedder, new_embedder):
    migration = Migration(populated_index)
    initial_metadata = populated_index.store.read_metadata()

    plan = migration.plan(new_embedder)
    assert plan.method == "embed"
    assert plan.points == 40
    assert plan.bytes_added == 40 * 48 * 4
    assert plan.blockers == []
    assert [difference.field for difference in plan.differences] == ["model_revision", "dimension"]
    assert populated_index.store.read_metadata() == initial_metadata

    assert migration.run(new_embedder) == BackfillResult(embedded=40, left=0)
    stores.assert_embedded(populated_index, old_embedder)

    assert migration.cutover().ndcg.value > 0.9
    populated_index.add([Document("late", "red fox", "a title")])
    stores.assert_embedded(populated_index, new_embedder)

    migration.rollback()
    stores.assert_embedded(populated_index, old_embedder)

    assert migration.finish().contract == new_embedder.contract
    assert populated_index.contract == old_embedder.contract
    assert populated_index.count() == 41
    assert migration.status().phase == "steady"


@stores.all_stores
@pytest.mark.parametrize("change", [{"dim": 24}, {"storage": "float16"}], ids=str)
def test_derived_vector_needs_the_model_only_for_verification(populated_index, old_embedder, change):
    migration = Migration(populated_index)
    old_embedder.calls = 0

    assert migration.plan(**change).method == "derive"
    assert migration.run(**change).derived == 40
    assert old_embedder.calls == 32

    populated_index.add([Document("late", "red fox")])
    assert old_embedder.calls == 33

    migration.cutover(max_drop=0.5)
    migration.finish()
    for chunk in stores.read_chunks(populated_index):
        expected = old_embedder.vector(chunk.payload["text"])[: change.get("dim")]
        np.testing.assert_allclose(chunk.vector, expected / np.linalg.norm(expected), atol=1e-3)
    assert populated_index.search("red fox")[0].id == "late"


def test_vector_is_not_derived_from_vectors_that_fail_verification(populated_index, old_embedder):
    old_embedder.blind = True

    with pytest.raises(vecpact.ParityError, match="audit"):
        Migration(populated_index).run(dim=8)
    assert populated_index.states.state.inactive is None


@stores.all_stores
def test_gate_refuses_a_worse_model_and_force_skips_only_the_gate(populated_index, open_second_client, old_embedder):
    worse_embedder = FakeEmbedder("blind", blind=True)
    migration = Migration(populated_index)
    migration.run(worse_embedder)

    with pytest.raises(GateFailed, match="would fall") as failure:
        migration.cutover()
    assert failure.value.comparison.verdict == "worse"

    open_second_client([old_embedder]).add([Document("late", "red fox")])
    with pytest.raises(vecpact.Refused, match="1 points lack"):
        migration.cutover(force=True)
    assert populated_index.contract == old_embedder.contract

    migration.run()
    migration.cutover(force=True)
    assert populated_index.contract == worse_embedder.contract


@stores.all_stores
def test_missing_text_and_long_chunks_block_embedding_but_not_derivation(populated_index, old_embedder):
    populated_index.add([Document("long", make_sentence(0, 100))])
    populated_index.add_vectors(["bare"], np.ones((1, 32)), contract=old_embedder.contract)
    short_context_embedder = FakeEmbedder("short", max_tokens=50)

    missing_text_blocker, token_limit_blocker = Migration(populated_index).plan(short_context_embedder).blockers
    assert "1 points have no text, such as ['bare']" in missing_text_blocker
    assert "1 chunks are over the model's limit of 50 tokens, as in ['long']" in token_limit_blocker
    with pytest.raises(vecpact.Refused, match="cannot start"):
        Migration(populated_index).run(short_context_embedder)

    assert Migration(populated_index).run(dim=16) == BackfillResult(derived=42, left=0)


def test_writer_with_both_models_chunks_for_the_lower_token_limit(populated_index):
    short_context_embedder = FakeEmbedder("short", max_tokens=50)
    Migration(populated_index).run(short_context_embedder)

    assert populated_index.add([Document("long", make_sentence(0, 180))]).truncated == 0

    assert Migration(populated_index).status().without_inactive == 0
    texts = [chunk.payload["text"] for chunk in stores.read_chunks(populated_index)]
    assert max(short_context_embedder.preprocessor.count_tokens(texts)) <= 50


@stores.parametrize_stores("server")
def test_status_detects_incomplete_writes_while_they_are_being_backfilled(
    make_location, populated_index, old_embedder, new_embedder
):
    populated_index.states.update_state(lambda state: replace(state, refresh_seconds=1))
    migration = Migration(populated_index)
    migration.run(new_embedder)
    stop_event = threading.Event()

    def write_with_old_model():
        with Index.open(make_location("kb"), old_embedder) as outdated_client:
            while not stop_event.wait(0.1):
                outdated_client.add([Document("late", f"w{time.monotonic()}")])

    with ThreadPoolExecutor() as pool, Index.open(make_location("kb"), [old_embedder, new_embedder]) as follower_index:
        writer = pool.submit(write_with_old_model)
        follower = pool.submit(Migration(follower_index).run, follow=True)
        try:
            assert migration.status().arriving
            with pytest.raises(vecpact.Refused, match=r"still arrive|points lack"):
                migration.cutover(force=True)
        finally:
            stop_event.set()
            writer.result()
            time.sleep(1)
            final_status = migration.status()
            migration.finish()

        assert not final_status.arriving
        assert final_status.without_inactive == 0
        assert follower.result().embedded > 0


@stores.all_stores
def test_second_of_two_concurrent_migrations_is_refused(
    populated_index, open_second_client, old_embedder, new_embedder, monkeypatch
):
    second_client = open_second_client([old_embedder])
    update_state = populated_index.states.update_state

    def start_other_migration_first(edit):
        monkeypatch.setattr(populated_index.states, "update_state", update_state)
        Migration(second_client).run(dim=8)
        return update_state(edit)

    monkeypatch.setattr(populated_index.states, "update_state", start_other_migration_first)

    with pytest.raises(vecpact.Refused, match="at the same time"):
        Migration(populated_index).run(new_embedder)
    with pytest.raises(vecpact.Refused, match="is in progress"):
        Migration(populated_index).run(new_embedder)
    assert populated_index.states.state.inactive.contract.dimension == 8


@stores.all_stores
@pytest.mark.parametrize("step_count", [1, 2, 3], ids=["run", "cutover", "finish"])
def test_write_is_repeated_if_a_migration_advances_during_it(
    populated_index, open_second_client, old_embedder, new_embedder, monkeypatch, step_count
):
    populated_index.resolver.add_embedders(new_embedder)
    migration = Migration(open_second_client([old_embedder, new_embedder]))
    steps = [lambda: migration.run(new_embedder), migration.cutover, migration.finish]
    upsert_points = populated_index.store.upsert_points

    def migrate_then_upsert(points):
        monkeypatch.setattr(populated_index.store, "upsert_points", upsert_points)
        for run_step in steps[:step_count]:
            run_step()
        upsert_points(points)

    monkeypatch.setattr(populated_index.store, "upsert_points", migrate_then_upsert)

    populated_index.add([Document("3", "red fox")])

    assert migration.status().without_inactive == 0
    stores.assert_embedded(populated_index, old_embedder if step_count == 1 else new_embedder)


def test_max_rate_limits_the_points_per_second(populated_index, new_embedder, monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("vecpact.index.migration.backfill_pass.time", clock)

    Migration(populated_index).run(new_embedder, max_rate=10)

    assert clock.seconds == pytest.approx(4)


@stores.parametrize_stores("directory", "server")
def test_no_search_fails_during_a_migration(populated_index, open_second_client, old_embedder, new_embedder):
    reader = open_second_client([old_embedder, new_embedder])
    migration = Migration(populated_index)
    stop_event = threading.Event()

    def search_until_stopped():
        dimensions = []
        while not stop_event.is_set():
            assert reader.search(make_sentence(7), k=1)[0].id == "7"
            dimensions.append(reader.embedder.contract.dimension)
        return dimensions

    with ThreadPoolExecutor() as pool:
        searches = pool.submit(search_until_stopped)
        try:
            migration.run(new_embedder)
            migration.cutover()
            migration.rollback()
            migration.cutover()
            migration.finish()
        finally:
            stop_event.set()

    dimensions = searches.result()
    assert dimensions[0] == 32
    assert dimensions[-1] == 48


@stores.parametrize_stores("server")
def test_http_server_with_both_models_follows_a_migration(make_location, cli, embedder, other, other_bundle):
    location = make_location("kb")
    documents = [{"id": str(number), "text": tiny_models.make_text(5, number)} for number in range(10)]

    def assert_searches_with(server, expected_embedder):
        response = server.post("search", json={"query": "red fox"}).json()
        assert response["fingerprint"] == expected_embedder.contract.fingerprint
        assert len(response["hits"]) == 10

    with servers.run_vecpact_server({"old": embedder, "new": other}, index=location) as server:
        assert server.post("documents", json={"documents": documents}).json()["stored"] == 10

        cli("migrate", "run", location, "--model", other_bundle, "--dtype", "float32")
        assert_searches_with(server, embedder)
        cli("migrate", "cutover", location, "--force")
        assert_searches_with(server, other)
        cli("migrate", "finish", location, "--yes")
        assert_searches_with(server, other)


def test_migrate_commands_on_a_directory(cli, tmp_path, bundle, other_bundle):
    records = [{"id": str(number), "text": f"{tiny_models.make_text(9, number)} {number}"} for number in range(20)]
    jsonl = "".join(json.dumps(record) + "\n" for record in records)
    cli("ingest", "kb", "-", "--model", bundle, input=jsonl)
    state_path = tmp_path / "kb" / STATE_FILE
    initial_state = state_path.read_bytes()

    plan = cli("migrate", "plan", "kb", "--dim", 16, "--widths", "--json").json
    assert plan["method"] == "derive"
    assert [score["dimension"] for score in plan["widths"]] == [32, 16, 8]
    assert "runtime_revision" in cli("migrate", "plan", "kb", "--runtime", "torch").stdout
    assert state_path.read_bytes() == initial_state

    assert cli("migrate", "run", "kb", "--dim", 16, "--json").json["derived"] == 20
    assert cli("migrate", "run", "kb", "--dim", 16, "--json").json["derived"] == 0
    cli("migrate", "run", "kb", "--model", other_bundle, status=3)
    cli("migrate", "rollback", "kb", status=3)
    assert "vecpact migrate cutover" in cli("migrate", "status", "kb").stdout

    cli("migrate", "cutover", "kb", "--max-drop", -1, "--report", "gate.html", status=3)
    assert "data:image/svg" in (tmp_path / "gate.html").read_text()
    assert cli("migrate", "cutover", "kb", "--max-drop", 1, "--json").json["gate"]["queries"] == 20

    assert "drops the old vector" in cli("migrate", "finish", "kb", status=2).stderr
    cli("migrate", "finish", "kb", "--yes")
    assert cli("info", "kb", "--json").json["contract"]["dimension"] == 16
    assert cli("ingest", "kb", "-", "--json", input=jsonl).json["unchanged"] == 20

    assert cli("migrate", "run", "kb", "--dim", 32, "--json").json["embedded"] == 20
    cli("migrate", "cutover", "kb", "--force")
    cli("audit", "kb")
