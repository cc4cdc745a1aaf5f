"""What an index stores in a Qdrant collection: its metadata, its vector names and the payloads of its points."""

import base64
import json
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from qdrant_client import QdrantClient

import vecpact

from helpers import deterministic_models

ONE_PIXEL_GIF = base64.b64decode("R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs=")


class StopFollowing(Exception):
    """Ends `Migration.run(follow=True)`."""


@pytest.fixture
def client():
    with closing(QdrantClient(":memory:")) as client:
        yield client


def read_metadata(client):
    """Return the metadata of the collection `kb`, whose values are JSON text."""
    metadata = client.get_collection("kb").config.metadata
    return {key: json.loads(value) for key, value in metadata.items() if value is not None}


def read_points(client):
    points, _ = client.scroll("kb", limit=100, with_vectors=True)
    points.sort(key=lambda point: (point.payload["id"], point.payload["chunk"]))
    return [{"id": point.id, "payload": point.payload, "vector": point.vector} for point in points]


def test_text_points(snapshot, client, load_embedder, base_bundle):
    embedder = load_embedder(base_bundle)
    Path("long.md").write_text(deterministic_models.make_text(80, seed=0))
    Path("rows.jsonl").write_text('{"id": "row", "title": "bread", "text": "red fox", "tags": {"year": 2027}}\n')
    with vecpact.Index.create(vecpact.Collection(client, "kb"), embedder) as index:
        index.ingest(vecpact.Sources("long.md", "rows.jsonl"))
        index.add([vecpact.Document("added", "blue sea")])
        vectors = embedder.embed(["lazy dog"]).vectors
        index.add_vectors(["external"], vectors, contract=embedder.contract, texts=["lazy dog"])
    snapshot.assert_matches("index/text-points", read_points(client))


def test_media_points_and_metadata(snapshot, client, load_embedder, media_bundle, media_files):
    with vecpact.Index.create(vecpact.Collection(client, "kb"), load_embedder(media_bundle)) as index:
        index.ingest(vecpact.Sources(media_files))
        index.add([vecpact.Document("bytes", "red", media=vecpact.Media(ONE_PIXEL_GIF, "image"))])

    from_bytes, *from_files = read_points(client)
    snapshot.assert_matches("index/media-bytes-point", from_bytes)
    snapshot.assert_matches("index/media-file-points", from_files, masked_keys=["hash", "sha256"])
    snapshot.assert_matches("index/media-metadata", read_metadata(client), masked_keys=["id"])


def test_guarded_collection(snapshot, client, load_embedder, base_bundle):
    guard = vecpact.Guard.create(client, "kb", load_embedder(base_bundle), text_field="body")
    name, vector = guard.query("red fox")
    outputs = {"metadata": read_metadata(client), "documents": guard.documents(["red fox"]), "query": [name, vector]}
    snapshot.assert_matches("index/guard", outputs, masked_keys=["id"])


def test_index_of_bare_contract(snapshot, client, contract):
    vecpact.Index.create(vecpact.Collection(client, "kb"), contract).close()
    snapshot.assert_matches("index/bare-contract", read_metadata(client), masked_keys=["id"])


def test_metadata_in_each_migration_phase(snapshot, client, load_embedder, base_bundle, monkeypatch):
    location = vecpact.Collection(client, "kb")
    metadata_by_phase = {}
    update_collection = client.update_collection

    def update_and_record(*args, **kwargs):
        result = update_collection(*args, **kwargs)
        metadata = read_metadata(client)
        metadata_by_phase[metadata["vecpact"]["phase"]] = metadata
        return result

    monkeypatch.setattr(client, "update_collection", update_and_record)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # there are no other clients to wait for
    with vecpact.Index.create(location, load_embedder(base_bundle)) as index:
        index.add([vecpact.Document("a", "red fox"), vecpact.Document("b", "blue sea")])
        vecpact.certify(location, load_embedder(base_bundle, "openvino"))
        migration = vecpact.Migration(index)
        migration.run(dim=16)
        migration.cutover(force=True)
        migration.rollback()
        migration.cutover(force=True)
        migration.finish()

    assert metadata_by_phase.keys() == {"steady", "filling", "switched", "rolled back", "finishing"}
    for phase, metadata in metadata_by_phase.items():
        snapshot.assert_matches(f"index/phase-{phase.replace(' ', '-')}", metadata, masked_keys=["id"])


def test_metadata_key_of_incomplete_write(client, load_embedder, base_bundle, monkeypatch):
    def remove_new_vector_once(seconds):
        new_vector_name = read_metadata(client)["vecpact"]["inactive"]["name"]
        client.delete_vectors("kb", [new_vector_name], [read_points(client)[0]["id"]])
        monkeypatch.setattr(time, "sleep", stop_following)

    def stop_following(seconds):
        raise StopFollowing

    with vecpact.Index.create(vecpact.Collection(client, "kb"), load_embedder(base_bundle)) as index:
        index.add([vecpact.Document("a", "red fox")])
        migration = vecpact.Migration(index)
        migration.run(dim=16)
        monkeypatch.setattr(time, "sleep", remove_new_vector_once)
        with pytest.raises(StopFollowing):
            migration.run(follow=True)

    assert datetime.fromisoformat(read_metadata(client)["vecpact-late-write"]).tzinfo == UTC
