"""With a Qdrant that has API keys, the proxy gives a caller nothing that Qdrant itself would refuse."""

import json
from contextlib import closing

import grpc
import httpx2
import pytest
from qdrant_client import QdrantClient, models

from helpers.applications.endpoint import run_external_endpoint
from helpers.applications.registry import APPLICATION_NAMES, open_application
from helpers.applications.workload import assert_searchable, make_note
from helpers.fake_embedder import FakeEmbedder
from helpers.qdrant_upstream import needs_binary, record_requests, run_qdrant_binary

pytestmark = [needs_binary, pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")]

WRITE_KEY = "write-key"
READ_KEY = "read-key"
NOTES = [make_note(number) for number in range(3)]
NEW_NOTE = make_note(3)

# How each library reports the statuses 401 and 403, or their equivalents in gRPC.
UNAUTHORIZED_PATTERN = r"Unexpected Response: 401|StatusCode\.UNAUTHENTICATED|^401 "
FORBIDDEN_PATTERN = r"Unexpected Response: 403|StatusCode\.PERMISSION_DENIED|^403 "


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    with (
        run_qdrant_binary(tmp_path_factory.mktemp("qdrant"), WRITE_KEY, READ_KEY) as address,
        record_requests(address) as upstream,
    ):
        yield upstream


@pytest.fixture
def qdrant(upstream):
    with closing(QdrantClient(upstream.address.url, api_key=WRITE_KEY, timeout=60)) as client:
        yield client


@pytest.fixture
def populated_collection(proxy, collection_name, make_settings):
    """The name of a collection that the key holder has just used, so that the proxy's caches contain it."""
    with open_application("rest", make_settings(proxy, collection_name, api_key=WRITE_KEY)) as application:
        application.write_notes(NOTES)
        assert_searchable(application, NOTES[0])
    return collection_name


def read_contents(qdrant, collection):
    points, _ = qdrant.scroll(collection, with_vectors=True)
    return points, qdrant.get_collection(collection).config, qdrant.get_collections()


def list_writes(model, collection):
    """Return a call of a client for each kind of write. With the write key, the first five need the model."""
    text = NEW_NOTE.text
    document = models.Document(text=text, model=model.name)
    point = models.PointStruct(id=NEW_NOTE.id, vector=model.vector(text).tolist(), payload={"text": text})
    document_point = point.model_copy(update={"vector": document})
    wrong_point = point.model_copy(update={"vector": model.vector("another text").tolist()})
    tagged_point = point.model_copy(update={"vector": model.embed([text]).vectors[0].tolist()})
    vectors = models.PointVectors(id=NOTES[0].id, vector=model.vector(NOTES[0].text).tolist())
    upsert = models.UpsertOperation(upsert=models.PointsList(points=[point]))
    params = models.VectorParams(size=model.contract.dimension, distance=models.Distance.COSINE)
    return [
        lambda client: client.upsert(collection, [point]),
        lambda client: client.upsert(collection, [document_point]),
        lambda client: client.update_vectors(collection, [vectors]),
        lambda client: client.batch_update_points(collection, [upsert]),
        lambda client: client.upsert(collection, [wrong_point]),
        lambda client: client.upsert(collection, [tagged_point]),
        lambda client: client.set_payload(collection, {"tenant": "green"}, [NOTES[0].id]),
        lambda client: client.delete(collection, [NOTES[0].id]),
        lambda client: client.update_collection(collection, metadata={"owner": "guest"}),
        lambda client: client.create_collection(f"{collection}-new", params),
        lambda client: client.delete_collection(collection),
    ]


def list_reads(model, collection):
    """Return a call of a client for each kind of read, among them some that the guard would refuse with details."""
    document = models.Document(text=NOTES[0].text, model=model.name)
    tagged_vector = model.embed([NOTES[0].text], "query").vectors[0].tolist()
    return [
        lambda client: client.get_collections(),
        lambda client: client.get_collection(collection),
        lambda client: client.get_collection(f"{collection}-absent"),
        lambda client: client.scroll(collection, with_vectors=True),
        lambda client: client.query_points(collection, tagged_vector),
        lambda client: client.query_points(collection, document),
        lambda client: client.query_points(collection, [1.0]),
        lambda client: client.query_points(collection, tagged_vector, using="absent"),
        lambda client: client.create_collection(f"{collection}-new", models.VectorParams(size=1, distance="Euclid")),
    ]


def connect_client(server, api_key, protocol):
    client = QdrantClient(
        server.url,
        grpc_port=server.grpc_port,
        prefer_grpc=protocol == "grpc",
        api_key=api_key,
        cloud_inference=True,
        check_compatibility=False,
    )
    return closing(client)


def describe_refusal(call, client, pattern):
    """Return the status and the message with which a call is refused."""
    with pytest.raises(Exception, match=pattern) as error:
        call(client)
    if isinstance(error.value, grpc.RpcError):
        return error.value.code(), error.value.details()

    body = error.value.content.decode()  # Qdrant reports a missing key as plain text, and other errors as JSON
    return error.value.status_code, json.loads(body)["status"]["error"] if body.startswith("{") else body


@pytest.mark.parametrize("name", APPLICATION_NAMES)
def test_application_needs_the_write_key_to_write_and_a_key_to_connect(
    name, proxy, qdrant, collection_name, model, make_settings
):
    with open_application(name, make_settings(proxy, collection_name, api_key=WRITE_KEY)) as application:
        application.write_notes(NOTES)
    contents = read_contents(qdrant, collection_name)
    with open_application(name, make_settings(proxy, collection_name, api_key=READ_KEY)) as application:
        assert_searchable(application, NOTES[0])

    # These vectors have no tags, so the proxy could verify them only with its model.
    with run_external_endpoint(FakeEmbedder(model.name, model.contract.dimension).vector) as endpoint:
        model.calls = 0
        with open_application(name, make_settings(proxy, collection_name, endpoint.url, READ_KEY)) as application:
            with pytest.raises(Exception, match=FORBIDDEN_PATTERN):
                application.write_notes([NEW_NOTE])
            with pytest.raises(Exception, match=FORBIDDEN_PATTERN):
                application.delete_notes([NOTES[0].id])
        with (
            pytest.raises(Exception, match=UNAUTHORIZED_PATTERN),
            open_application(name, make_settings(proxy, collection_name, endpoint.url)) as application,
        ):
            application.write_notes([NEW_NOTE])
        assert model.calls == 0
        assert read_contents(qdrant, collection_name) == contents

        with open_application(name, make_settings(proxy, collection_name, endpoint.url, WRITE_KEY)) as application:
            application.write_notes([NEW_NOTE])
        assert model.calls == 1


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_read_only_key_writes_nothing_and_runs_no_model(protocol, proxy, upstream, qdrant, populated_collection, model):
    writes = list_writes(model, populated_collection)
    contents = read_contents(qdrant, populated_collection)
    model.calls = 0
    upstream.requests.clear()

    with connect_client(proxy, READ_KEY, protocol) as client:
        for write in writes:
            describe_refusal(write, client, FORBIDDEN_PATTERN)

    assert model.calls == 0
    assert read_contents(qdrant, populated_collection) == contents
    assert {request.headers.get("api-key") for request in upstream.requests} == {READ_KEY}


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
@pytest.mark.parametrize("api_key", [None, "wrong-key"])
def test_caller_without_a_valid_key_gets_only_qdrants_own_refusal(
    api_key, protocol, proxy, upstream, qdrant, populated_collection, model, monkeypatch
):
    monkeypatch.setenv("QDRANT_API_KEY", WRITE_KEY)
    calls = list_reads(model, populated_collection) + list_writes(model, populated_collection)
    contents = read_contents(qdrant, populated_collection)
    model.calls = 0
    upstream.requests.clear()

    with (
        connect_client(proxy, api_key, protocol) as proxy_client,
        connect_client(upstream.address, api_key, protocol) as direct_client,
    ):
        for call in calls:
            expected = describe_refusal(call, direct_client, UNAUTHORIZED_PATTERN)
            assert describe_refusal(call, proxy_client, UNAUTHORIZED_PATTERN) == expected

    assert model.calls == 0
    assert read_contents(qdrant, populated_collection) == contents
    assert {request.headers.get("api-key") for request in upstream.requests} == {api_key}


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong-key"}], ids=["no key", "wrong key"])
def test_proxys_own_routes_reveal_nothing_without_a_valid_key(headers, proxy, populated_collection, model):
    model.calls = 0
    responses = [
        proxy.client.get(path, headers=headers) for path in ("/v1/models", "/v1/contract", "/v1/tokenizer", "/metrics")
    ]
    for model_name in (model.name, populated_collection, "absent"):
        body = {"model": f"{model_name}-query", "input": "any text"}
        responses.append(proxy.client.post("/v1/embeddings", json=body, headers=headers))

    assert {response.status_code for response in responses} == {httpx2.codes.UNAUTHORIZED}
    assert len({response.text for response in responses}) == 1
    assert model.name not in responses[0].text
    assert model.calls == 0
