import random

import pytest
from hypothesis import given, strategies

from vecpact import Document
from vecpact.data.chunking import DEFAULT_CHUNK_TOKENS, Chunker
from vecpact.data.documents import SourceDocument

from helpers import tiny_models

MODEL_MAX_TOKENS = 64
TEXT_FRAGMENTS = [*tiny_models.WORDS, " ", " ", ". ", "\n\n", "向", "é", "🦊"]


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return tiny_models.load_reference_model(checkpoint).tokenizer


def split_text(embedder, text, title=""):
    chunker = Chunker(embedder.preprocessor, DEFAULT_CHUNK_TOKENS)
    (chunks,) = chunker.split_documents([SourceDocument(Document("a", text, title))])
    return [text[chunk.start : chunk.end] for chunk in chunks]


def remove_whitespace(text):
    return "".join(text.split())


@pytest.mark.parametrize("prefix", ["", "x"])
@pytest.mark.parametrize("letters", [tiny_models.CHINESE, tiny_models.THAI], ids=["Chinese", "Thai"])
def test_chunks_of_text_without_spaces_fit_the_limit_and_cover_the_text(embedder, tokenizer, letters, prefix):
    text = prefix + "".join(random.Random(0).choices(letters, k=20_000))

    chunks = split_text(embedder, text)

    assert "".join(chunks) == text
    assert max(len(tokenizer(f"passage: {chunk}").input_ids) for chunk in chunks) <= MODEL_MAX_TOKENS


@given(strategies.lists(strategies.sampled_from(TEXT_FRAGMENTS), max_size=400))
def test_chunks_of_any_text_fit_the_limit_with_their_title(embedder, tokenizer, fragments):
    text = "".join(fragments)

    chunks = split_text(embedder, text, title="red fox")

    assert remove_whitespace("".join(chunks)) == remove_whitespace(text)
    assert max(len(tokenizer(f"passage: red fox {chunk}").input_ids) for chunk in chunks) <= MODEL_MAX_TOKENS


def test_text_is_split_between_paragraphs(embedder):
    sentences = [tiny_models.make_text(20, start) for start in range(3)]
    paragraphs = [f"{sentence}. {sentence}.\n\n" for sentence in sentences]

    assert split_text(embedder, "".join(paragraphs)) == paragraphs


def test_title_longer_than_a_chunk_is_truncated_and_counted(index):
    title = tiny_models.make_text(300)

    report = index.add([Document("a", "red fox", title)])

    assert report.embedded == 1
    assert report.truncated == 1
    assert index.search("fox")[0].title == title
