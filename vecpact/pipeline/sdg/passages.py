"""Splitting of documents into passages, and grouping of the passages that a question is written about."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import hash_json
from vecpact.data.chunking import DEFAULT_CHUNK_TOKENS, Chunker
from vecpact.data.documents import SourceDocument
from vecpact.pipeline.dataset import Passage, normalize_text
from vecpact.serving.preprocessing import TextPreprocessor

_GROUP_SIZE_CYCLE = (1, 1, 1, 2, 1, 1, 1, 3)
_MIN_PASSAGE_TOKENS = 12
_MAX_CHARACTERS_PER_TOKEN = 8  # a tokenizer may read a long run of an unknown script as one token

# The keys of the stored and printed counts of omitted input.
_EXCESS_DOCUMENTS = "documents past the limit"
_EXCESS_PASSAGES = "passages past the limit"
_DUPLICATE_PASSAGES = "repeated passages"


@dataclass(frozen=True)
class PassageSample:
    """The passages that questions are generated from.

    Attributes:
        passages: The passages, by id.
        omitted_counts: The numbers of omitted documents and passages, by reason.
    """

    passages: dict[str, Passage]
    omitted_counts: dict[str, int]


@dataclass(frozen=True)
class PassageGroup:
    """One to three consecutive passages of a document, which form the context of a question.

    Attributes:
        passage_ids: The passages. Each one is a hop of the question.
        token_count: Their total number of tokens.
        question_count: The number of questions to generate.
    """

    passage_ids: list[str]
    token_count: int
    question_count: int


def sample_passages(
    documents: Iterable[SourceDocument], preprocessor: TextPreprocessor, max_passages: int
) -> PassageSample:
    """Chunk documents as an index would, and keep each distinct passage once.

    Args:
        documents: The documents. They are taken in the order of their ids' hashes until the limit is reached.
        preprocessor: The embedding model's tokenizer and prompts.
        max_passages: The maximum number of passages.

    Raises:
        InputError: If two of the sampled documents have the same id.
    """
    chunker = Chunker(preprocessor, DEFAULT_CHUNK_TOKENS)
    omitted_counts: Counter[str] = Counter()

    def iter_nonempty_documents() -> Iterator[SourceDocument]:
        for source in documents:
            if not source.document.is_empty:
                omitted_counts[_EXCESS_DOCUMENTS] += 1  # decremented for each document that is used
                yield source

    candidates = heapq.nsmallest(
        max_passages, iter_nonempty_documents(), key=lambda source: hash_json(source.document.id)
    )

    passages: dict[str, Passage] = {}
    seen_texts: set[str] = set()
    seen_ids: set[str] = set()
    for source in candidates:
        if len(passages) >= max_passages:
            break
        document_id = source.document.id
        if document_id in seen_ids:
            raise InputError(
                f"{source.location}: the id {format_value(document_id)} is repeated; give each document a unique id"
            )
        seen_ids.add(document_id)
        omitted_counts[_EXCESS_DOCUMENTS] -= 1

        for chunk_index, passage in enumerate(_split_passages(source, chunker)):
            normalized_text = normalize_text(passage.text)
            if normalized_text in seen_texts:
                omitted_counts[_DUPLICATE_PASSAGES] += 1
            elif len(passages) >= max_passages:
                omitted_counts[_EXCESS_PASSAGES] += 1
            else:
                seen_texts.add(normalized_text)
                passages[f"{document_id}#{chunk_index}"] = passage

    return PassageSample(passages, {reason: count for reason, count in omitted_counts.items() if count})


def _split_passages(source: SourceDocument, chunker: Chunker) -> list[Passage]:
    document = source.document
    title = chunker.truncate_title(document.title)
    (chunks,) = chunker.split_documents([source])
    return [Passage(document.text[chunk.start : chunk.end], title, document.id) for chunk in chunks]


def group_passages(
    passages: dict[str, Passage], preprocessor: TextPreprocessor, tokens_per_question: int, max_hops: int
) -> list[PassageGroup]:
    """Group the consecutive passages of each document. Very short passages are in no group.

    Args:
        passages: The passages, in the order of their documents.
        preprocessor: Counts the tokens.
        tokens_per_question: A group gets one question for each this many tokens, and at least one.
        max_hops: The maximum number of passages in a group.

    Returns:
        The groups, sorted by their numbers of passages and tokens, so that those in one batch are similar.
    """
    token_counts = _estimate_token_counts(passages, preprocessor)
    ids_by_document: dict[str, list[str]] = {}
    for passage_id, passage in passages.items():
        if token_counts[passage_id] >= _MIN_PASSAGE_TOKENS:
            ids_by_document.setdefault(passage.source, []).append(passage_id)

    groups = []
    group_sizes = cycle(_GROUP_SIZE_CYCLE)
    for passage_ids in ids_by_document.values():
        start = 0
        while start < len(passage_ids):
            end = start + min(next(group_sizes), max_hops)
            group_ids = passage_ids[start:end]
            token_count = sum(token_counts[passage_id] for passage_id in group_ids)
            question_count = max(1, round(token_count / tokens_per_question))
            groups.append(PassageGroup(group_ids, token_count, question_count))
            start = end
    return sorted(groups, key=lambda group: (len(group.passage_ids), group.token_count))


def _estimate_token_counts(passages: dict[str, Passage], preprocessor: TextPreprocessor) -> dict[str, int]:
    token_counts = preprocessor.count_tokens([passage.text for passage in passages.values()])
    return {
        passage_id: max(token_count, len(passage.text) // _MAX_CHARACTERS_PER_TOKEN)
        for (passage_id, passage), token_count in zip(passages.items(), token_counts, strict=True)
    }
