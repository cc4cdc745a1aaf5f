import json

import pytest
from qdrant_client import models

import vecpact
from vecpact import Guard, Index, Migration
from vecpact.index.filters import all_of
from vecpact.index.payload import PayloadSchema
from vecpact.index.text_sources import AUTO_TEXT_FIELD

from helpers import stores
from helpers.fake_embedder import FakeEmbedder

EMBEDDER = FakeEmbedder("a")
OTHER_EMBEDDER = FakeEmbedder("b")
TEMPLATE = r"{meta.title}\n{meta.year}\n{content}"
NODE = json.dumps({"text": "node text", "metadata": {}})


def create_collection(make_location, text_field, payloads, texts):
    """Create an application's collection with one point for each payload, and return its location."""
    collection_name = make_location.collection("kb")
    guard = Guard.create(make_location.client, collection_name, EMBEDDER, text_field=text_field)
    points = [
        models.PointStruct(id=point_id, vector=vectors, payload=payloads[point_id])
        for point_id, vectors in enumerate(guard.documents(texts))
    ]
    make_location.client.upsert(collection_name, points)
    return make_location("kb")


@pytest.mark.parametrize(
    ("text_field", "payload", "expected_text"),
    [
        (TEMPLATE, {"meta": {"title": "Fox", "year": 2027}, "content": "red"}, "Fox\n2027\nred"),
        (TEMPLATE, {"meta": {"title": "Fox", "year": None}, "content": "red"}, "Fox\nred"),
        (TEMPLATE, {"meta": {"year": 0}, "content": "red"}, "0\nred"),
        (TEMPLATE, {"meta": {"title": ["a", "b"]}, "content": "red"}, "['a', 'b']\nred"),
        (TEMPLATE, {"meta": "no object", "content": r"{meta.title}\n"}, r"{meta.title}\n"),
        (TEMPLATE, {"meta": {"title": ""}, "content": ""}, ""),
        ("passage: {title}\t{body}.", {"title": "Fox", "body": "red"}, "passage: Fox\tred."),
        ("passage: {title} - {body}", {}, ""),
        ("{auto}", {"auto": "red", "text": "blue"}, "red"),
        (AUTO_TEXT_FIELD, {"body": "last", "page_content": "first"}, "first"),
        (AUTO_TEXT_FIELD, {"text": "", "document": {"id": 1}, "content": "red"}, "red"),
        (AUTO_TEXT_FIELD, {"text": "flattened metadata", "_node_content": NODE}, "node text"),
        (AUTO_TEXT_FIELD, {"text": "red", "_node_content": "malformed"}, "red"),
        (AUTO_TEXT_FIELD, {"title": "Fox"}, ""),
        ("meta.year", {"meta": {"year": 2027}}, ""),
    ],
)
def test_text_is_computed_from_the_payload(text_field, payload, expected_text):
    assert PayloadSchema(text_field).get_payload_text(payload) == expected_text


@pytest.mark.parametrize("template", ["{title", "{title}}", "{}", "{{title}}", '{"title"}'])
def test_malformed_template_is_refused(template):
    with pytest.raises(vecpact.InputError, match=r"brace|quotes"):
        PayloadSchema(template)


def test_schema_lists_the_keys_that_the_text_depends_on():
    assert PayloadSchema(TEMPLATE).text_key_paths == [("meta", "title"), ("meta", "year"), ("content",)]
    assert PayloadSchema(TEMPLATE).text_keys == {"meta", "content"}
    assert PayloadSchema(None).text_keys == {"text", "title", "media"}
    assert {"_node_content", "page_content", "body"} <= PayloadSchema(AUTO_TEXT_FIELD).text_keys


@stores.collection_stores
@pytest.mark.parametrize(
    ("text_field", "edits"),
    [
        (
            TEMPLATE,
            [
                ({"meta": {"title": "Fox"}, "content": "red"}, {"meta": {"title": "Dog"}}),
                ({"content": "red"}, {"meta": {"title": "Dog"}}),
                ({"meta": {"year": 2027}, "content": "red"}, {"meta": {"year": 2028}}),
                ({"meta": {"year": 0.5}, "content": "red"}, {"meta": {}}),
                ({"meta": {"title": ["a", "b"]}, "content": "red"}, {"meta": {"title": ["a", "c"]}}),
                ({"meta": {"title": {"en": "Fox"}, "year": True}, "content": "red"}, {"content": "blue"}),
            ],
        ),
        (
            AUTO_TEXT_FIELD,
            [
                ({"content": "red"}, {"content": "blue"}),
                ({"content": "red"}, {"page_content": "blue"}),
                ({"text": "", "body": "red"}, {"text": "blue"}),
            ],
        ),
    ],
    ids=["template", "auto"],
)
def test_version_filter_matches_until_the_text_changes(make_location, text_field, edits):
    client = make_location.client
    collection_name = make_location.collection("kb")
    location = create_collection(make_location, text_field, [payload for payload, _ in edits], ["red"] * len(edits))

    with Index.open(location, EMBEDDER) as index:
        schema = index.states.state.schema
        points = list(index.store.iter_points(None, schema.version_fields))
        version_filter = all_of(schema.build_version_filter(points))

        client.set_payload(collection_name, {"views": 1}, [point.id for point in points])
        assert index.store.count_points(version_filter) == len(edits)
        for point_id, (_, changes) in enumerate(edits):
            client.set_payload(collection_name, changes, [point_id])
        assert index.store.count_points(version_filter) == 0


@stores.collection_stores
@pytest.mark.parametrize(
    ("text_field", "payloads", "texts"),
    [
        (
            TEMPLATE,
            [{"meta": {"title": "Fox", "year": 2027}, "content": "red"}, {"content": "blue sea"}],
            ["Fox\n2027\nred", "blue sea"],
        ),
        (AUTO_TEXT_FIELD, [{"_node_content": NODE}, {"text": "", "body": "blue sea"}], ["node text", "blue sea"]),
    ],
    ids=["template", "auto"],
)
def test_collection_is_searched_audited_and_migrated(make_location, text_field, payloads, texts):
    with Index.open(create_collection(make_location, text_field, payloads, texts), EMBEDDER) as index:
        migration = Migration(index)
        assert migration.run(dim=16).derived == 2
        migration.finish()
        assert migration.run(OTHER_EMBEDDER).embedded == 2
        migration.cutover(force=True)

        assert vecpact.audit(index).left == 0
        for text in texts:
            (hit,) = index.search(text, k=1)
            assert hit.text == text
            assert hit.score == pytest.approx(1, abs=1e-5)
