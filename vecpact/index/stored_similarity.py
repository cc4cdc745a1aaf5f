"""Cosine similarity between stored vectors and new embeddings of the same texts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.vectors import Vectors, compute_row_cosines
from vecpact.index.embedding import embed_inputs
from vecpact.index.embedding_inputs import EmbeddablePoints, select_embeddable_points
from vecpact.index.filters import all_of, has_vector
from vecpact.index.handle import IndexHandle
from vecpact.index.resolver import EmbedderResolver
from vecpact.serving.embedder import Embedder

_MAX_NORM_ERROR = 0.01  # more than normalization in bfloat16 causes


@dataclass(frozen=True)
class SampleSimilarities:
    """The result of comparing a sample of stored vectors with new embeddings.

    Attributes:
        document_ids: The document of each compared point.
        cosines: The cosine similarity of each compared point.
        invalid_count: The number of sampled vectors that are zero or not finite. They are not compared, because they
            do not show which model wrote them.
    """

    document_ids: list[str]
    cosines: NDArray[np.float64]
    invalid_count: int

    @property
    def worst_cosine(self) -> float | None:
        """The lowest cosine similarity, or None if no point was compared."""
        return float(self.cosines.min()) if self.document_ids else None

    def list_ids_below(self, threshold: float) -> list[str]:
        """Return the document id of each point whose cosine similarity is below `threshold`."""
        return [self.document_ids[row] for row in np.flatnonzero(self.cosines < threshold)]


def is_valid_vector(vector: Vectors) -> bool:
    """Return whether the vector is finite and not all zeros."""
    return bool(np.isfinite(vector).all() and vector.any())


def find_valid_rows(vectors: Vectors) -> NDArray[np.intp]:
    """Return the indices of the rows that are finite and not all zeros."""
    return np.flatnonzero(np.isfinite(vectors).all(axis=1) & vectors.any(axis=1))


def find_unnormalized_rows(vectors: Vectors) -> NDArray[np.intp]:
    """Return the indices of the rows whose norm is not 1. Qdrant normalizes for Cosine distance, but not for Dot."""
    norms = np.linalg.norm(vectors.astype(np.float64), axis=1)
    return np.flatnonzero(np.abs(norms - 1) > _MAX_NORM_ERROR)


def compute_stored_cosines(
    resolver: EmbedderResolver, embedder: Embedder, vector_name: str, embeddable: EmbeddablePoints
) -> NDArray[np.float64]:
    """Embed each point again, and return the cosine similarity of the result to the point's stored vector.

    A stored vector that is longer than the embedder's dimension is truncated first.
    """
    if not embeddable.points:
        return np.empty(0)

    dimension = embedder.contract.dimension
    stored_vectors = np.stack([point.vectors[vector_name][:dimension] for point in embeddable.points])
    new_vectors = embed_inputs(resolver, embedder, embeddable.inputs).vectors
    return compute_row_cosines(stored_vectors, new_vectors)


def compare_sample(handle: IndexHandle, embedder: Embedder, vector_name: str, sample_size: int) -> SampleSimilarities:
    """Compare a random sample of stored vectors with new embeddings of their texts.

    Args:
        handle: The index. It does not need to accept the embedder's contract.
        embedder: The embedder that computes the new embeddings.
        vector_name: The named vector to read.
        sample_size: The maximum number of points to sample.

    Returns:
        The cosine similarity of each sampled point that has a valid vector and can be embedded.
    """
    schema = handle.state.schema
    sample_filter = all_of(schema.embedded_filter, has_vector(vector_name))
    points = handle.store.sample_points(sample_filter, sample_size, schema.text_fields, [vector_name])
    valid_points = [point for point in points if is_valid_vector(point.vectors[vector_name])]

    embeddable = select_embeddable_points(handle, embedder, valid_points)
    cosines = compute_stored_cosines(EmbedderResolver(handle.states), embedder, vector_name, embeddable)
    document_ids = [schema.get_document_id(point) for point in embeddable.points]
    return SampleSimilarities(document_ids, cosines, invalid_count=len(points) - len(valid_points))
