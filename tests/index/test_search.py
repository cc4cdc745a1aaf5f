"""Search returns the nearest documents, each once, in a deterministic order."""

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index

from helpers import stores, tiny_models
from helpers.fake_embedder import FakeEmbedder

pytestmark = stores.all_stores


def test_ranks_and_scores_match_the_reference_model(index, checkpoint):
    texts = [tiny_models.make_text(3 + number, number) for number in range(20)]
    index.add([Document(str(number), text) for number, text in enumerate(texts)])
    document_vectors = tiny_models.compute_reference_vectors(checkpoint, texts, "passage: ")
    query_vector = tiny_models.compute_reference_vectors(checkpoint, ["red fox"], "query: ")[0]
    scores = document_vectors @ query_vector

    hits = index.search("red fox", k=5)

    assert [int(hit.id) for hit in hits] == np.argsort(-scores)[:5].tolist()
    np.testing.assert_allclose([hit.score for hit in hits], np.sort(scores)[::-1][:5], atol=1e-5)


def test_many_chunks_of_one_document_do_not_displace_other_documents(index):
    long_text = "red fox " * 2000
    index.add([Document("long", long_text), Document("b", "blue sea"), Document("c", "moon")])

    hits_by_id = {hit.id: hit for hit in index.search("red fox " * 29, k=3)}

    assert hits_by_id.keys() == {"long", "b", "c"}
    start, end = hits_by_id["long"].span
    assert hits_by_id["long"].text == long_text[start:end]


def test_equal_scores_are_ordered_by_id(make_location, contract):
    ids = [f"{number:03}" for number in range(100)]
    with Index.create(make_location("kb"), contract) as index:
        index.add_vectors(ids[::-1], np.ones((100, 3)), contract=contract)
        hits = index.search_vector([1, 2, 3], contract=contract, k=3)
    assert [hit.id for hit in hits] == ids[:3]


@pytest.mark.parametrize(
    ("where", "expected_ids"),
    [
        ({"year": 2020}, ["a", "b"]),
        ({"year": "2020"}, ["c"]),
        ({"year": 2020, "draft": True}, ["a"]),
        ({"draft": 1}, ["b"]),
        ({"tags": "x"}, ["b"]),
        ({"author.name": ["Ré", "Li"]}, ["a", "c"]),
        ({"a b[0]": None}, ["c"]),
        ({"year": []}, []),
    ],
)
def test_where_filters_by_metadata(index, where, expected_ids):
    index.add(
        [
            Document("a", "hi", metadata={"year": 2020, "draft": True, "author": {"name": "Ré"}}),
            Document("b", "hi", metadata={"year": 2020.0, "draft": 1, "tags": ["x", "y"]}),
            Document("c", "hi", metadata={"year": "2020", "author.name": "Li", "a b[0]": None}),
        ]
    )
    assert sorted(hit.id for hit in index.search("hi", where=where)) == expected_ids


def test_filtered_search_finds_the_nearest_matches_at_any_selectivity(make_location, contract):
    vectors = np.random.default_rng(0).normal(size=(4000, 3))
    scores = vectors[:, 0] / np.linalg.norm(vectors, axis=1)
    rows = np.arange(len(vectors))
    masks = {"half": rows % 2 == 0, "rare": rows % 20 == 0, "far": scores < 0, "two": rows < 2}
    metadata = [{key: bool(mask[row]) for key, mask in masks.items()} for row in rows]

    with Index.create(make_location("kb"), contract) as index:
        index.add_vectors([str(row) for row in rows], vectors, contract=contract, metadata=metadata)
        for key, mask in masks.items():
            hits = index.search_vector([1, 0, 0], contract=contract, k=3, where={key: True})
            expected_rows = rows[mask][np.argsort(-scores[mask])][:3]
            assert [int(hit.id) for hit in hits] == expected_rows.tolist()


@pytest.mark.parametrize(
    "arguments", [{"query": " "}, {"query": "hi", "k": 0}, {"query": "hi", "where": {"a": {"gt": 1}}}]
)
def test_invalid_search_arguments_are_refused(index, arguments):
    with pytest.raises(vecpact.InputError):
        index.search(**arguments)


def test_ties_and_long_documents_fetch_a_bounded_number_of_chunks(make_location, monkeypatch):
    with Index.create(make_location("kb"), FakeEmbedder("a"), chunk_tokens=8) as index:
        index.add([Document(str(number), "red fox") for number in range(1000)])
        index.add([Document("long", "blue sea " * 4000)])
        query_points = index.store.query_points
        limits = []

        def record_limit(vector_name, vector, limit, *arguments):
            limits.append(limit)
            return query_points(vector_name, vector, limit, *arguments)

        monkeypatch.setattr(index.store, "query_points", record_limit)

        assert [hit.score for hit in index.search("red fox", k=3)] == pytest.approx([1, 1, 1])
        assert sum(limits) < 150

        limits.clear()
        assert [hit.id == "long" for hit in index.search("blue sea", k=3)] == [True, False, False]
        assert sum(limits) < 400
