"""The routes that write to and search an index."""

import json

import pytest

from helpers import servers, tiny_models

VECTOR = [1.0] * tiny_models.DIMENSION


@pytest.fixture
def server(embedder, tmp_path):
    with servers.run_vecpact_server({"tiny": embedder}, index=tmp_path / "kb") as client:
        yield client


def post_json(server, path, **body):
    """Send `body` with json.dumps, which unlike httpx can encode NaN and a surrogate."""
    return server.post(path, content=json.dumps(body), headers={"content-type": "application/json"})


def count_documents(server):
    return server.get("index").json()["documents"]


def test_documents_and_vectors_are_stored_searched_and_deleted(server, embedder):
    documents = [
        {"id": "a", "text": "red fox", "metadata": {"year": 1}},
        {"id": "b", "text": tiny_models.make_text(200)},
    ]
    assert post_json(server, "documents", documents=documents).json()["stored"] == 2
    assert post_json(server, "documents", documents=documents).json()["unchanged"] == 2

    (hit,) = post_json(server, "search", query="fox", where={"year": 1}).json()["hits"]
    expected_score = embedder.embed(["fox"], "query").vectors[0] @ embedder.embed(["red fox"]).vectors[0]
    assert hit["id"] == "a"
    assert hit["score"] == pytest.approx(expected_score, abs=1e-5)
    assert post_json(server, "search", query=tiny_models.make_text(99)).json()["truncated"]

    fingerprint = embedder.contract.fingerprint
    assert post_json(server, "vectors", ids=["c"], vectors=[VECTOR], fingerprint=fingerprint).json()["stored"] == 1
    assert post_json(server, "search", vector=VECTOR, k=1, fingerprint=fingerprint).json()["hits"][0]["id"] == "c"

    assert post_json(server, "documents/delete", ids=["a", "x"]).json() == {"deleted": 1}
    assert count_documents(server) == 2


def test_tags_and_texts_replace_the_declared_contract(server, embedder, other):
    vectors = embedder.embed(["red fox"]).vectors.tolist()
    foreign_vectors = other.embed(["red fox"]).vectors.tolist()
    fingerprint = embedder.contract.fingerprint

    assert post_json(server, "vectors", ids=["a"], vectors=foreign_vectors, fingerprint=fingerprint).status_code == 409
    assert post_json(server, "search", vector=foreign_vectors[0], fingerprint=fingerprint).status_code == 409
    assert post_json(server, "vectors", ids=["a"], vectors=[VECTOR], texts=["red fox"]).status_code == 422
    assert post_json(server, "vectors", ids=["a"], vectors=[VECTOR]).json()["error"]["param"] == "fingerprint"
    assert count_documents(server) == 0

    assert post_json(server, "vectors", ids=["a"], vectors=vectors).json()["stored"] == 1
    assert post_json(server, "search", vector=vectors[0]).json()["hits"][0]["id"] == "a"


@pytest.mark.parametrize(
    ("path", "body"), [("vectors", {"ids": ["a"], "vectors": [VECTOR]}), ("search", {"vector": VECTOR})]
)
def test_contract_mismatch_gives_409_with_the_differences(server, embedder, path, body):
    other_contract = {**embedder.contract.to_json(), "dtype": "float16"}
    for contract_fields, differing_field in (
        ({"contract": other_contract}, "dtype"),
        ({"fingerprint": "0" * 64}, "fingerprint"),
    ):
        response = post_json(server, path, **body, **contract_fields)
        assert response.status_code == 409
        assert [difference["field"] for difference in response.json()["error"]["differences"]] == [differing_field]

    assert post_json(server, path, **body).status_code == 400


@pytest.mark.parametrize(
    "invalid_vector",
    [
        pytest.param([float("nan"), *VECTOR[1:]], id="nan"),
        pytest.param([0] * tiny_models.DIMENSION, id="zero"),
        pytest.param(VECTOR[1:], id="too-short"),
        pytest.param([True, *VECTOR[1:]], id="bool"),
        pytest.param(None, id="null"),
    ],
)
def test_invalid_vector_gives_422_with_its_row_and_nothing_is_stored(server, embedder, invalid_vector):
    response = post_json(
        server, "vectors", ids=["a", "b"], vectors=[VECTOR, invalid_vector], fingerprint=embedder.contract.fingerprint
    )

    assert response.status_code == 422
    assert response.json()["error"]["row"] == 1
    assert response.json()["error"]["id"] == "b"
    assert count_documents(server) == 0


@pytest.mark.parametrize(
    "invalid_fields", [{"text": "\ud83d"}, {"id": "\ud83d"}, {"metadata": {"a": "\ud83d"}}, {"id": "a"}]
)
def test_invalid_document_gives_400_and_nothing_is_stored(server, invalid_fields):
    documents = [{"id": "a", "text": "hi"}, {"id": "b", "text": "hi", **invalid_fields}]

    response = post_json(server, "documents", documents=documents)

    assert response.status_code == 400
    assert count_documents(server) == 0
