"""The cutover gate without labeled queries."""

import random

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index, Migration

from helpers import stores
from helpers.fake_embedder import FakeEmbedder


class SynonymEmbedder(FakeEmbedder):
    """Treats the words `7a` and `7b` as synonyms, whereas FakeEmbedder treats them as unrelated."""

    def vector(self, text):
        return super().vector(" ".join(word.rstrip("abcd.") for word in text.split()))


def make_documents(sentence_count):
    """Return documents whose sentences all name the same eight topics, each sentence with different synonyms."""
    rng = random.Random(0)
    documents = []
    for number in range(120):
        topics = rng.sample(range(40), 8)
        sentences = []
        for variant in "abcd"[:sentence_count]:
            sentences.append(" ".join(f"{topic}{variant}" for topic in topics) + ".")
        documents.append(Document(str(number), " ".join(sentences)))
    return documents


@stores.all_stores
def test_gate_refuses_a_model_that_matches_only_words(make_location):
    with Index.create(make_location("kb"), SynonymEmbedder("topics", 64)) as index:
        index.add(make_documents(sentence_count=3))
        Migration(index).run(FakeEmbedder("words", 256))

        with pytest.raises(vecpact.Refused, match="would fall") as failure:
            Migration(index).cutover()

    assert failure.value.comparison.ndcg.baseline > 0.9
    assert failure.value.comparison.ndcg.value < 0.2


def test_gate_accepts_a_model_that_matches_meaning_equally_well(tmp_path):
    with Index.create(tmp_path / "kb", SynonymEmbedder("old", 64)) as index:
        index.add(make_documents(sentence_count=3))
        Migration(index).run(SynonymEmbedder("new", 96))

        comparison = Migration(index).cutover()

    np.testing.assert_allclose([comparison.ndcg.baseline, comparison.ndcg.value], 1)
    assert comparison.queries == 360


def test_single_sentence_texts_need_labeled_queries_to_compare_two_models(tmp_path):
    with Index.create(tmp_path / "kb", SynonymEmbedder("old", 64)) as index:
        index.add(make_documents(sentence_count=1))
        Migration(index).run(FakeEmbedder("new", 64))

        with pytest.raises(vecpact.Refused, match="Pass labeled queries with `queries`"):
            Migration(index).cutover()
        assert index.contract.model_revision == "old"


def test_single_sentence_texts_can_compare_variants_of_one_model(tmp_path):
    with Index.create(tmp_path / "kb", SynonymEmbedder("old", 64)) as index:
        index.add(make_documents(sentence_count=1))
        migration = Migration(index)

        migration.run(dim=4)
        with pytest.raises(vecpact.Refused, match="would fall"):
            migration.cutover()
        migration.finish()

        migration.run(storage="float16")
        assert migration.cutover().agreement > 0.99
