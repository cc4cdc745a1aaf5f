"""Embedding of queries, documents and points for the named vectors of an index."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vecpact.contract.errors import InputError, InvalidVector
from vecpact.contract.provenance import derive_vectors
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import validate_and_normalize
from vecpact.index.embedding_inputs import EmbeddingInputs, extract_embedding_inputs
from vecpact.index.matching import VectorBinding
from vecpact.index.named_vector import NamedVector
from vecpact.index.points import Point
from vecpact.index.query_validation import QueryEmbedding
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState
from vecpact.index.validation import VectorsByName
from vecpact.serving.embedder import Embedder, Embeddings
from vecpact.serving.media.types import Media
from vecpact.serving.preprocessing import encode_text

logger = logging.getLogger("vecpact")


@dataclass(frozen=True)
class NamedEmbeddings:
    """The embeddings of some inputs for every named vector that a write includes.

    Attributes:
        vectors: For each vector name, a matrix with one row for each input.
        truncated_count: The number of inputs that exceeded the token limit, for the model that truncated the most.
    """

    vectors: VectorsByName
    truncated_count: int


@dataclass(frozen=True)
class EmbeddingCounts:
    """The work that `embed_missing_vectors` did.

    Attributes:
        embedded_count: The number of points that were embedded.
        truncated_count: The number of those that exceeded the token limit.
    """

    embedded_count: int = 0
    truncated_count: int = 0


def embed_query(
    resolver: EmbedderResolver,
    state: IndexState,
    query: str | Media,
    named_vector: NamedVector | None = None,
    *,
    split_media: bool = False,
) -> QueryEmbedding:
    """Embed a query for a search.

    Args:
        resolver: The resolver of the index.
        state: The index state.
        query: The text or media to search for.
        named_vector: The vector to search. Defaults to the choice of `EmbedderResolver.get_query_embedder`.
        split_media: Embed each span of a long recording separately, which gives one row for each.

    Raises:
        InputError: If the query is empty or outside the model's vocabulary.
        ContractMismatch: If this client has no embedder that the index accepts.
    """
    if not isinstance(query, Media):
        _check_query_not_empty(query)  # before a model is loaded for it

    if named_vector is None:
        binding = resolver.get_query_embedder(state)
    else:
        binding = VectorBinding(named_vector, resolver.get_embedder(state, named_vector))
    embedder = binding.embedder

    contents: Sequence[str | Media] = [query]
    if isinstance(query, str):
        check_query_text(embedder, query)
    elif split_media:
        contents = embedder.split_media(query)

    embeddings = _validate_embeddings(binding, contents, embedder.embed(contents, role="query"))
    if embeddings.truncated:
        logger.warning("the query was truncated to the model's limit of %d tokens", embedder.preprocessor.max_tokens)
    return QueryEmbedding(binding.named_vector, embeddings.vectors)


def check_query_text(embedder: Embedder, text: str) -> None:
    """Raise InputError if a query is empty or outside the vocabulary of `embedder`."""
    _check_query_not_empty(text)
    if reasons := embedder.preprocessor.find_unknown_texts([text]):
        raise InputError(f"the query is refused: {reasons[0]}.")


def embed_inputs(resolver: EmbedderResolver, embedder: Embedder, inputs: EmbeddingInputs) -> Embeddings:
    """Embed `inputs` as a write to the index would, whether or not the index accepts the contract of `embedder`."""
    titles = inputs.titles
    if titles:
        chunker = resolver.get_chunker(embedder)
        titles = [chunker.truncate_title(title) for title in titles]
    return embedder.embed(inputs.contents, "document", titles)


def embed_documents(resolver: EmbedderResolver, state: IndexState, inputs: EmbeddingInputs) -> NamedEmbeddings:
    """Embed `inputs` for every named vector that a write from this client includes.

    A vector that is a truncation of the other is derived from it, without a second model call.

    Raises:
        ContractMismatch: If this client has no embedder that the active vector accepts.
        InvalidVector: If the model returns a vector that is not finite or is all zeros.
    """
    bindings = resolver.get_write_embedders(state)
    bindings.sort(key=lambda binding: binding.named_vector.contract.dimension, reverse=True)

    embeddings: Embeddings | None = None
    vectors_by_name = {}
    truncated_count = 0
    for binding in bindings:
        if embeddings is None or not embeddings.contract.can_truncate_to(binding.embedder.contract):
            embeddings = embed_inputs(resolver, binding.embedder, inputs)
            embeddings = _validate_embeddings(binding, inputs.contents, embeddings)
            truncated_count = max(truncated_count, embeddings.truncated)
        dimension = binding.named_vector.contract.dimension
        vectors_by_name[binding.named_vector.name] = derive_vectors(
            embeddings.vectors, [embeddings.contract], dimension
        )
    return NamedEmbeddings(vectors_by_name, truncated_count)


def embed_missing_vectors(resolver: EmbedderResolver, state: IndexState, points: Sequence[Point]) -> EmbeddingCounts:
    """Give each point, in place, the vectors that a write needs, and remove those that the index does not have.

    Args:
        resolver: The resolver of the index.
        state: The index state.
        points: All chunks of the documents to write.

    Raises:
        InvalidVector: If the model returns an invalid vector. The error names the document.
    """
    required_names = {binding.named_vector.name for binding in resolver.get_write_embedders(state)}
    index_vector_names = state.vector_names
    for point in points:
        for vector_name in point.vectors.keys() - index_vector_names:
            del point.vectors[vector_name]

    incomplete_points = [point for point in points if not required_names <= point.vectors.keys()]
    if not incomplete_points:
        return EmbeddingCounts()

    inputs = extract_embedding_inputs(resolver.states, incomplete_points, points)
    try:
        embeddings = embed_documents(resolver, state, inputs)
    except InvalidVector as error:
        document_id = None if error.row is None else state.schema.get_document_id(incomplete_points[error.row])
        raise InvalidVector(error.cause, error.row, document_id) from None

    for vector_name, vectors in embeddings.vectors.items():
        for point, vector in zip(incomplete_points, vectors, strict=True):
            point.vectors[vector_name] = vector
    return EmbeddingCounts(len(incomplete_points), embeddings.truncated_count)


def _check_query_not_empty(text: str) -> None:
    if not encode_text(text, "the query").strip():
        raise InputError("the query is empty. Enter a question or some keywords.")


def _validate_embeddings(binding: VectorBinding, contents: Sequence[str | Media], embeddings: Embeddings) -> Embeddings:
    """Verify the media probes for `contents`, then check the contract and the values that the embedder returned."""
    named_vector, embedder = binding
    embedder.verify_media_probes(named_vector.spec.media_probes, contents)
    if embeddings.contract not in named_vector.accepted_contracts:
        raise named_vector.spec.build_mismatch_error(EmbeddingSpec(embeddings.contract), "the index")
    return replace(embeddings, vectors=validate_and_normalize(embeddings.vectors, named_vector.contract.dimension))
