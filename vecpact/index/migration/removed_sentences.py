"""Comparison of two named vectors without labeled queries.

A sentence is removed from a stored text and used as a query, and the remainder of that text is the relevant result.
A model that only matches words scores poorly, because the remainder does not contain the query.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, chain

import numpy as np

from vecpact.contract.vectors import Vectors, truncate_vectors
from vecpact.evaluation.comparison import Comparison, compare_rankings
from vecpact.evaluation.exact_search import remove_duplicates
from vecpact.evaluation.metrics import Rankings
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_inputs
from vecpact.index.embedding_inputs import EmbeddingInputs
from vecpact.index.filters import all_of, has_vector, none_of
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point
from vecpact.index.state import IndexState
from vecpact.utils.progress import create_progress_bar

MAX_QUERIES = 500
_SAMPLE_SIZE = 2000  # the number of points that are searched
_MAX_QUERIES_PER_TEXT = 4
_MIN_SENTENCE_WORDS = 4
_MAX_SCANNED_CHARACTERS = 1000  # when the words of a sentence are counted
_EMBEDDING_BATCH_SIZE = 100
_RETRIEVED_POINT_COUNT = 200  # well over the ranking depth, because several points may belong to one document
_RANKING_DEPTH = 10

# With fewer queries, or with an old model that is closer to a random ranking, the scores do not measure quality.
_MIN_QUERIES = 30
_MIN_USED_TEXT_FRACTION = 0.25  # of the sampled texts
_MIN_NDCG_ABOVE_RANDOM = 0.1

# A sentence ends at terminal punctuation, at a blank line or, in Thai, at a space.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？।])|\n\s*\n|(?<=[\u0e00-\u0e7f]) (?=[\u0e00-\u0e7f])")
# In scripts without spaces, a word is approximated as two Chinese or Japanese characters, or five Thai or Lao ones.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[\u0e00-\u0eff]{1,5}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")


@dataclass(frozen=True)
class _SentenceQuery:
    """A sentence of the sampled point at `point_index`, which should retrieve the `remainder` of that point's text."""

    text: str
    remainder: str
    point_index: int


@dataclass(frozen=True)
class _QueryEmbeddings:
    """The vectors of the queries and of their remainders, with one row for each query."""

    queries: Vectors
    remainders: Vectors


def compare_on_removed_sentences(context: IndexContext, state: IndexState, progress: bool) -> Comparison | None:
    """Compare the inactive vector with the active one on a sample of the stored texts.

    Returns:
        The comparison, or None if the texts are unsuitable, so that the scores would not measure quality.
    """
    schema = state.schema
    sample_filter = all_of(*map(has_vector, state.vector_names), schema.text_filter, none_of(schema.media_filter))
    points = context.store.sample_points(sample_filter, _SAMPLE_SIZE, schema.text_fields, state.vector_names)

    queries = _choose_sentences(schema, points)
    used_text_count = len({query.point_index for query in queries})
    if len(queries) < _MIN_QUERIES or used_text_count < _MIN_USED_TEXT_FRACTION * len(points):
        return None

    old_vector, new_vector = state.named_vectors
    embeddings = _embed_queries(context, state, old_vector, points, queries, progress)
    old_rankings = _rank_sample(schema, old_vector, points, queries, embeddings)
    if not new_vector.is_derivable_from(old_vector):
        embeddings = _embed_queries(context, state, new_vector, points, queries, progress)
    new_rankings = _rank_sample(schema, new_vector, points, queries, embeddings)

    document_ids = [schema.get_document_id(point) for point in points]
    query_texts = {str(number): query.text for number, query in enumerate(queries)}
    qrels = {str(number): {document_ids[query.point_index]: 1} for number, query in enumerate(queries)}
    comparison = compare_rankings(query_texts, qrels, old_rankings, new_rankings)

    random_ndcg = _compute_random_ndcg(len(set(document_ids)))
    return comparison if comparison.ndcg.baseline - random_ndcg >= _MIN_NDCG_ABOVE_RANDOM else None


def _choose_sentences(schema: PayloadSchema, points: Sequence[Point]) -> list[_SentenceQuery]:
    """Take one sentence from each text that has several, and further sentences only if that gives too few queries."""
    rng = random.Random(0)
    # Element n holds the query from the n-th sentence of each text, after the sentences have been shuffled.
    queries_by_round: list[list[_SentenceQuery]] = [[] for _ in range(_MAX_QUERIES_PER_TEXT)]
    for point_index in rng.sample(range(len(points)), len(points)):
        text = schema.get_text(points[point_index])
        title = schema.get_title(points[point_index])
        sentences = [part.strip() for part in _SENTENCE_END.split(text) if _is_sentence(part)]
        rng.shuffle(sentences)

        for queries, sentence in zip(queries_by_round, sentences, strict=False):
            remainder = text.replace(sentence, "").strip()
            if _is_sentence(remainder) and sentence not in title:
                queries.append(_SentenceQuery(sentence, remainder, point_index))
        if len(queries_by_round[0]) == MAX_QUERIES:
            break
    return list(chain.from_iterable(queries_by_round))[:MAX_QUERIES]


def _is_sentence(text: str) -> bool:
    return len(_WORD.findall(text[:_MAX_SCANNED_CHARACTERS])) >= _MIN_SENTENCE_WORDS


def _embed_queries(
    context: IndexContext,
    state: IndexState,
    named_vector: NamedVector,
    points: Sequence[Point],
    queries: Sequence[_SentenceQuery],
    progress: bool,
) -> _QueryEmbeddings:
    embedder = context.resolver.get_embedder(state, named_vector)

    remainder_vectors = []
    with create_progress_bar(progress, "Measuring quality", len(queries), " queries") as progress_bar:
        for batch in batched(queries, _EMBEDDING_BATCH_SIZE, strict=False):
            titles = [state.schema.get_title(points[query.point_index]) for query in batch]
            inputs = EmbeddingInputs([query.remainder for query in batch], titles)
            remainder_vectors.append(embed_inputs(context.resolver, embedder, inputs).vectors)
            progress_bar.update(len(batch))

    query_vectors = embedder.embed([query.text for query in queries], "query").vectors
    return _QueryEmbeddings(query_vectors, np.concatenate(remainder_vectors))


def _rank_sample(
    schema: PayloadSchema,
    named_vector: NamedVector,
    points: Sequence[Point],
    queries: Sequence[_SentenceQuery],
    embeddings: _QueryEmbeddings,
) -> Rankings:
    """Search the stored vectors exactly, with the vector of each query's source text replaced by its remainder's."""
    query_vectors = truncate_vectors(embeddings.queries, named_vector.contract.dimension)
    remainder_vectors = truncate_vectors(embeddings.remainders, named_vector.contract.dimension)
    stored_vectors = np.nan_to_num(np.stack([point.vectors[named_vector.name] for point in points]))

    scores = query_vectors @ stored_vectors.T  # (query count, point count)
    source_indices = [query.point_index for query in queries]
    scores[range(len(queries)), source_indices] = (query_vectors * remainder_vectors).sum(axis=1)

    document_ids = np.array([schema.get_document_id(point) for point in points])
    top_indices = np.argsort(-scores, axis=1, kind="stable")[:, :_RETRIEVED_POINT_COUNT]
    rankings = {}
    for number, ranked_ids in enumerate(document_ids[top_indices].tolist()):
        rankings[str(number)] = remove_duplicates(ranked_ids)[:_RANKING_DEPTH]
    return rankings


def _compute_random_ndcg(document_count: int) -> float:
    """Return the expected nDCG@10 of a random ranking of `document_count` documents, of which one is relevant."""
    ranks = np.arange(1, min(_RANKING_DEPTH, document_count) + 1)
    return float((1 / np.log2(ranks + 1)).sum() / document_count)
