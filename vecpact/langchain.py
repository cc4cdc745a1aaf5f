"""An adapter from `Guard` to LangChain's `Embeddings` interface."""

from typing import override

from vecpact.contract.errors import ContractMismatch
from vecpact.index.embedding import embed_query
from vecpact.index.guard import Guard
from vecpact.utils.dependencies import require_extra

require_extra("langchain", "the LangChain adapter", "langchain_core")

from langchain_core.embeddings import Embeddings  # noqa: E402  (so that a missing extra is reported by its name)


class GuardedEmbeddings(Embeddings):
    """LangChain embeddings whose vectors match the contract of a guarded collection.

    A LangChain vector store uses one named vector, so pass it `vector_name`. After a migration's cutover, create this
    object and the store again: from then on `embed_documents` raises ContractMismatch, and so does `embed_query` once
    the old vector has been dropped.

    Args:
        guard: The guard of the collection.

    Attributes:
        guard: The guard of the collection.
        vector_name: The named vector that was active when this object was created.
    """

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.vector_name = guard.states.state.active.name

    @override
    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        rows = self.guard.documents(texts)
        if self.guard.states.state.active.name != self.vector_name:
            raise self._build_cutover_error()
        return [row[self.vector_name] for row in rows]

    @override
    def embed_query(self, text: str) -> list[float]:
        state = self.guard.states.state
        for named_vector in state.named_vectors:
            if named_vector.name == self.vector_name:
                embedding = embed_query(self.guard.resolver, state, text, named_vector)
                vector: list[float] = embedding.vectors[0].tolist()
                return vector
        raise self._build_cutover_error()

    def _build_cutover_error(self) -> ContractMismatch:
        return ContractMismatch(
            f"{self.guard.store.location} has switched to another named vector. Create the GuardedEmbeddings and the "
            "LangChain store again."
        )
