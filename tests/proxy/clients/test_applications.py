"""Each client library works through the proxy with only its URLs configured."""

import pytest

import vecpact
from vecpact.proxy.options import ProxyOptions

from helpers.applications.endpoint import run_external_endpoint
from helpers.applications.registry import APPLICATION_NAMES, CLIENT_NAMES, open_application
from helpers.applications.workload import assert_best_match, assert_searchable, make_note
from helpers.fake_embedder import make_sentence
from helpers.proxy import run_proxy

NOTES = [make_note(number) for number in range(8)]


@pytest.mark.parametrize("name", APPLICATION_NAMES)
def test_application_creates_writes_searches_and_deletes(name, proxy, upstream, collection_name, model, make_settings):
    deleted_note, *kept_notes = NOTES
    with open_application(name, make_settings(proxy, collection_name)) as application:
        application.write_notes(NOTES)
        for note in NOTES:
            assert_searchable(application, note)

        other_tenant_ids = {note.id for note in NOTES if note.tenant == "blue"}
        matches = application.search_notes(deleted_note.text, "blue")
        assert len(matches) == 3
        assert {match.id for match in matches} <= other_tenant_ids

        application.delete_notes([deleted_note.id])
        assert deleted_note.id not in [match.id for match in application.search_notes(deleted_note.text, "red")]
        assert application.list_texts() == {note.id: note.text for note in kept_notes}

    with vecpact.Index.open(f"{upstream.address.url}/{collection_name}", model) as index:
        assert index.contract == model.contract
        result = vecpact.audit(index)
    assert (result.points, result.left) == (len(kept_notes), 0)


@pytest.mark.parametrize("name", [name for name in APPLICATION_NAMES if name != "llama-index"])
def test_provenance_tags_survive_the_client(name, proxy, collection_name, make_settings):
    with open_application(name, make_settings(proxy, collection_name)) as application:
        application.write_notes(NOTES)

    counters = proxy.gateway.counters
    assert (counters.written_points, counters.embedded_texts) == (len(NOTES), 0)


@pytest.mark.parametrize("name", CLIENT_NAMES)
def test_client_sends_batches_and_nested_prefetches(name, proxy, qdrant, collection_name, make_settings):
    with open_application(name, make_settings(proxy, collection_name)) as application:
        application.upsert_in_batch(NOTES)
        application.update_vectors_in_batch(NOTES[:2])

        assert_best_match(application.search_with_prefetches([NOTES[0].text] * 3), NOTES[0])
        batch_matches = application.search_in_batch([note.text for note in NOTES])
        for matches, note in zip(batch_matches, NOTES, strict=True):
            assert_best_match(matches, note)

    points, _ = qdrant.scroll(collection_name)
    assert [point.payload["is_marked"] for point in points] == [True] * len(NOTES)


@pytest.mark.parametrize("name", APPLICATION_NAMES)
def test_existing_application_moves_to_the_proxy_after_adopt(
    name, proxy, upstream, collection_name, model, make_settings
):
    location = f"{upstream.address.url}/{collection_name}"
    settings = make_settings(proxy, collection_name)
    with (
        run_external_endpoint(model.vector) as endpoint,
        open_application(name, make_settings(upstream.address, collection_name, endpoint.url)) as application,
    ):
        application.write_notes(NOTES[:4])

    with open_application(name, settings) as application:
        with pytest.raises(Exception, match="has no contract"):
            application.write_notes(NOTES[4:6])
        vecpact.adopt(location, model)
        application.write_notes(NOTES[4:6])

    with vecpact.Index.open(location, model) as index:
        migration = vecpact.Migration(index)
        migration.run(dim=64)
        with open_application(name, settings) as application:
            application.write_notes(NOTES[6:])
        migration.finish()  # abandons the migration

        with open_application(name, settings) as application:
            for note in NOTES:
                assert_searchable(application, note)
        result = vecpact.audit(index, reembed=True)
    assert (result.points, result.left) == (len(NOTES), 0)


def test_haystack_embeds_metadata_if_the_proxy_has_its_template(upstream, proxy, collection_name, model, make_settings):
    with (
        open_application(
            "haystack", make_settings(proxy, collection_name), meta_fields_to_embed=["tenant"]
        ) as application,
        pytest.raises(Exception, match="computed from another text"),
    ):
        application.write_notes(NOTES)

    with run_proxy(upstream.url, [model], ProxyOptions(text_field="{meta.tenant}\n{content}")) as template_proxy:
        settings = make_settings(template_proxy, f"{collection_name}-template")
        with open_application("haystack", settings, meta_fields_to_embed=["tenant"]) as application:
            application.write_notes(NOTES)
            assert_searchable(application, NOTES[0])
        assert template_proxy.gateway.counters.embedded_texts == 0


@pytest.mark.parametrize("name", ["langchain", "llama-index", "haystack"])
def test_framework_writes_a_text_over_the_token_limit_if_the_proxy_truncates(
    name, upstream, collection_name, model, make_settings
):
    notes = [NOTES[0], NOTES[1]._replace(text=make_sentence(1, length=300))]
    with (
        run_proxy(upstream.url, [model], truncation="END") as proxy,
        open_application(name, make_settings(proxy, collection_name)) as application,
    ):
        application.write_notes(notes)
        assert application.list_texts() == {note.id: note.text for note in notes}

    with vecpact.Index.open(f"{upstream.address.url}/{collection_name}", model) as index:
        result = vecpact.audit(index, reembed=True)
    assert (result.embedded, result.left) == (len(notes), 0)
