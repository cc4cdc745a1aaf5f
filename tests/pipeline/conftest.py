import json
import random

import pytest

import vecpact

from helpers import tiny_models


@pytest.fixture(scope="session")
def pairs_path(tmp_path_factory):
    """A file of pairs in which each query word corresponds to another word of the passage, which requires training."""
    rng = random.Random(0)
    query_words = tiny_models.WORDS[:10]
    passage_words = tiny_models.WORDS[10:20]

    lines = []
    for _ in range(300):
        indices = rng.sample(range(10), 4)
        query = " ".join(query_words[index] for index in indices)
        positive = " ".join(passage_words[index] for index in sorted(indices))
        lines.append(json.dumps({"query": query, "positive": positive}) + "\n")

    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="session")
def prepared_directory(pairs_path, embedder):
    directory = pairs_path.with_name("prepared")
    vecpact.prep(pairs_path, embedder, directory)
    return directory


@pytest.fixture
def documents_directory(tmp_path):
    """Twelve documents with one to five random paragraphs, and a last paragraph that they all share."""
    directory = tmp_path / "docs"
    directory.mkdir()
    for number in range(12):
        rng = random.Random(number)
        paragraphs = [" ".join(rng.choices(tiny_models.WORDS, k=50)) for _ in range(1 + number % 5)]
        paragraphs.append("the sea cat " * 16)
        (directory / f"{number}.md").write_text("\n\n".join(paragraphs))
    return directory
