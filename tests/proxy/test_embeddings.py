"""/v1/embeddings on the proxy: keys, collection names, and model names that follow migrations."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Migration
from vecpact.proxy import access, embeddings, model_lookup

from helpers.fake_embedder import FakeEmbedder, make_sentence
from helpers.proxy import run_proxy, run_qdrant_stub
from helpers.servers import wait_until

DOCUMENTS = [Document(str(number), make_sentence(number)) for number in range(3)]
LONG_REFRESH_SECONDS = 3600


@pytest.fixture
def old():
    return FakeEmbedder("old")


@pytest.fixture
def new():
    return FakeEmbedder("new", 48)


@pytest.fixture
def create_index(upstream, collection_name):
    """A function that creates and fills a collection whose name is `collection_name` and a suffix."""
    with ExitStack() as stack:

        def create(embedder, suffix=""):
            index = stack.enter_context(Index.create(f"{upstream.address.url}/{collection_name}{suffix}", embedder))
            index.add(DOCUMENTS)
            return index

        yield create


# A model's name is resolved among all collections, and those of a shared server would take part.
on_fake_qdrant = pytest.mark.parametrize("upstream", ["fake"], indirect=True)


def post_embeddings(proxy, model, key=None, **fields):
    headers = {"authorization": f"Bearer {key}"} if key else None
    return proxy.client.post("/v1/embeddings", json={"model": model, "input": "red fox", **fields}, headers=headers)


def get_fingerprint(proxy, model):
    response = post_embeddings(proxy, model)
    assert response.status_code == 200, response.text
    return response.json()["fingerprint"]


def get_error_message(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def replace_model(index, embedder=None, **options):
    """Migrate up to the cutover, and return the migration."""
    migration = Migration(index)
    migration.run(embedder, **options)
    migration.cutover(force=True)
    return migration


@contextmanager
def freeze_cache_clock(monkeypatch):
    """Keep every cached resolution within its lifetime."""
    with monkeypatch.context() as patch:
        patch.setattr(embeddings, "time", type("FrozenTime", (), {"monotonic": lambda: 0.0}))
        yield


@pytest.mark.parametrize("key", [None, "wrong"])
def test_caller_without_a_valid_key_gets_nothing_and_costs_no_model_time(old, key):
    with run_qdrant_stub("secret") as qdrant, run_proxy(qdrant.url, [old]) as proxy:
        assert post_embeddings(proxy, "old", "secret").status_code == 200
        old.calls = 0

        response = post_embeddings(proxy, "old", key)
        paths = ["/v1/models", "/v1/contract", "/v1/tokenizer", "/v1/metrics", "/metrics"]
        statuses = {proxy.client.get(path, headers={"api-key": key or ""}).status_code for path in paths}

    assert response.status_code == 401
    assert response.json()["error"]["code"] == "invalid_api_key"
    assert statuses == {401}
    assert old.calls == 0


def test_revoked_key_is_refused(old, monkeypatch):
    monkeypatch.setattr(access, "REFRESH_SECONDS", 0)
    with run_qdrant_stub("first", "second") as qdrant, run_proxy(qdrant.url, [old]) as proxy:
        assert proxy.client.get("/v1/models", headers={"api-key": "first"}).status_code == 200

        qdrant.keys.remove("first")

        assert proxy.client.get("/v1/models", headers={"api-key": "first"}).status_code == 401


def test_key_that_cannot_be_checked_is_refused(old):
    with run_qdrant_stub("secret") as qdrant, run_proxy(qdrant.url, [old]) as proxy:
        qdrant.is_available = False
        old.calls = 0

        assert post_embeddings(proxy, "old", "secret").status_code == 503
        assert old.calls == 0


def test_caches_evict_their_oldest_entries(old, monkeypatch):
    monkeypatch.setattr(access, "MAX_CACHED_CREDENTIALS", 2)
    monkeypatch.setattr(access, "REFRESH_SECONDS", LONG_REFRESH_SECONDS)
    monkeypatch.setattr(embeddings, "MAX_CACHED_RESOLUTIONS", 2)
    lookup_keys = []
    resolve_name = model_lookup.ModelLookup.resolve_name

    def record_lookup(lookup, name):
        lookup_keys.append(key)
        return resolve_name(lookup, name)

    monkeypatch.setattr(model_lookup.ModelLookup, "resolve_name", record_lookup)
    with run_qdrant_stub("a", "b", "c") as qdrant, run_proxy(qdrant.url, [old]) as proxy:
        with freeze_cache_clock(monkeypatch):
            for key in "aabcca":
                assert post_embeddings(proxy, "old", key).status_code == 200
        qdrant.keys = {"d"}
        statuses = [proxy.client.get("/v1/models", headers={"authorization": f"Bearer {key}"}) for key in "cab"]

    assert lookup_keys == list("abca")
    assert [response.status_code for response in statuses] == [200, 200, 401]


def test_default_truncation_applies_to_a_request_without_the_field():
    embedder = FakeEmbedder("old", max_tokens=8)
    with run_qdrant_stub() as qdrant, run_proxy(qdrant.url, [embedder], truncation="END") as proxy:
        assert post_embeddings(proxy, "old", input=make_sentence(0, 20)).json()["truncated"] == 1


def test_collection_name_selects_its_model_and_dimension(upstream, create_index, collection_name, old, new):
    create_index(new.truncate(24))

    with run_proxy(upstream.url, [old, new]) as proxy:
        response = post_embeddings(proxy, collection_name).json()
        conflict = post_embeddings(proxy, f"{collection_name}-query", input_type="passage")

    expected_vector = new.truncate(24).embed(["red fox"]).vectors[0]
    np.testing.assert_array_equal(np.float32(response["data"][0]["embedding"]), expected_vector)
    assert "disagree" in get_error_message(conflict, 400)


@pytest.mark.parametrize(
    "name", [None, "missing", "-query", "..", "a/b", "a\nb", "x" * 300], ids=lambda name: ascii(name)[:9]
)
def test_unknown_name_is_refused_with_the_served_names(upstream, old, new, name):
    with run_proxy(upstream.url, [old, new]) as proxy:
        assert "(old, new)" in get_error_message(post_embeddings(proxy, name), 404)


def test_collection_of_a_model_that_is_not_served_is_refused(upstream, create_index, collection_name, old, new):
    create_index(new)

    with run_proxy(upstream.url, [old]) as proxy:
        message = get_error_message(post_embeddings(proxy, collection_name), 404)

    assert f"needs the model 'new' with the contract {new.contract.short_fingerprint}" in message


@on_fake_qdrant
def test_two_replicas_follow_each_step_of_a_migration_at_once(
    upstream, create_index, collection_name, old, new, monkeypatch
):
    migration = Migration(create_index(old))
    migration.run(new)

    def assert_resolved(embedder):
        for proxy in (first_proxy, second_proxy):
            for name in ("old", "old-query", collection_name):
                assert get_fingerprint(proxy, name) == embedder.contract.fingerprint
            assert get_fingerprint(proxy, "new") == new.contract.fingerprint

    with (
        run_proxy(upstream.url, [old, new]) as first_proxy,
        run_proxy(upstream.url, [old, new]) as second_proxy,
        freeze_cache_clock(monkeypatch),
    ):
        assert_resolved(old)
        migration.cutover(force=True)
        assert_resolved(new)
        migration.rollback()
        assert_resolved(old)
        migration.cutover(force=True)
        migration.finish()
        assert_resolved(new)


@on_fake_qdrant
def test_name_is_cached_until_the_refresh_interval_ends(upstream, create_index, old, new, monkeypatch):
    index = create_index(old)

    with run_proxy(upstream.url, [old, new]) as proxy:
        with freeze_cache_clock(monkeypatch), ThreadPoolExecutor(8) as pool:
            assert set(pool.map(get_fingerprint, [proxy] * 16, ["old"] * 16)) == {old.contract.fingerprint}
        assert sum(request.path.startswith("/collections/") for request in upstream.requests) == 1

        replace_model(index, new).finish()
        assert get_fingerprint(proxy, "old") == new.contract.fingerprint


@on_fake_qdrant
def test_first_collection_ends_the_cache_entry_of_an_unused_model(upstream, create_index, old, new, monkeypatch):
    with run_proxy(upstream.url, [old, new]) as proxy, freeze_cache_clock(monkeypatch):
        assert get_fingerprint(proxy, "old") == old.contract.fingerprint

        replace_model(create_index(old), new)

        assert get_fingerprint(proxy, "old") == new.contract.fingerprint


@on_fake_qdrant
def test_smaller_dimension_changes_nothing_for_clients(upstream, create_index, collection_name, old):
    replace_model(create_index(old), dim=16).finish()

    with run_proxy(upstream.url, [old]) as proxy:
        assert get_fingerprint(proxy, "old") == old.contract.fingerprint
        assert get_fingerprint(proxy, collection_name) == old.contract.fingerprint


@on_fake_qdrant
def test_model_has_a_successor_only_after_all_of_its_collections_agree(upstream, create_index, old, new):
    first_index = create_index(old, "-a")
    second_index = create_index(old, "-b")
    third = FakeEmbedder("third")
    replace_model(first_index, new).finish()

    with run_proxy(upstream.url, [old, new, third]) as proxy, run_proxy(upstream.url, [new, third]) as restarted_proxy:
        assert get_fingerprint(proxy, "old") == old.contract.fingerprint
        assert "needs the model 'old'" in get_error_message(post_embeddings(restarted_proxy, "old"), 404)

        replace_model(second_index, third).finish()
        assert get_fingerprint(proxy, "old") == old.contract.fingerprint
        assert "name of the collection" in get_error_message(post_embeddings(restarted_proxy, "old"), 404)

        replace_model(second_index, new)
        wait_until(lambda: get_fingerprint(proxy, "old") == new.contract.fingerprint)
        assert get_fingerprint(restarted_proxy, "old-passage") == new.contract.fingerprint


@on_fake_qdrant
def test_damaged_collection_does_not_affect_the_others(upstream, qdrant, create_index, collection_name, old, new):
    qdrant.create_collection(f"{collection_name}-a", {}, metadata={"vecpact": "damaged"})
    replace_model(create_index(old, "-b"), new)

    with run_proxy(upstream.url, [old, new]) as proxy:
        assert get_fingerprint(proxy, "old") == new.contract.fingerprint


@on_fake_qdrant
def test_directory_name_of_a_replaced_model_works_after_a_restart(upstream, create_index, bundle, new, tmp_path):
    with vecpact.load(shutil.copytree(bundle, tmp_path / "v1"), dtype="float32") as embedder:
        replace_model(create_index(embedder), new).finish()

    with run_proxy(upstream.url, [new]) as proxy:
        assert get_fingerprint(proxy, "v1") == new.contract.fingerprint


@on_fake_qdrant
def test_auto_model_is_loaded_in_the_runtime_of_a_collection(upstream, create_index, collection_name, bundle):
    auto_embedder = vecpact.load(bundle, dtype="float32")
    auto_runtime = "openvino" if "openvino" in auto_embedder.contract.runtime_revision else "onnxruntime"
    other_runtime = "onnxruntime" if auto_runtime == "openvino" else "openvino"
    pinned_fingerprint = create_index(vecpact.load(bundle, other_runtime, "float32")).contract.fingerprint
    assert pinned_fingerprint != auto_embedder.contract.fingerprint
    query_path = f"/collections/{collection_name}/points/query"
    query = {"query": {"text": DOCUMENTS[0].text, "model": "tiny"}}

    with run_proxy(upstream.url, {"tiny": auto_embedder}) as proxy:
        assert proxy.client.post(query_path, json=query).status_code == 200
        for name in ("tiny-query", f"{collection_name}-query"):
            assert get_fingerprint(proxy, name) == pinned_fingerprint

    with run_proxy(upstream.url, {"tiny": vecpact.load(bundle, auto_runtime, "float32")}) as proxy:
        query_response = proxy.client.post(query_path, json=query)
        embeddings_response = post_embeddings(proxy, f"{collection_name}-query")
    assert other_runtime in query_response.json()["status"]["error"]
    assert other_runtime in get_error_message(embeddings_response, 404)
