"""Searches that check the query against the contract, and that follow a concurrent migration."""

from numpy.typing import ArrayLike

from vecpact.contract.fingerprint import Contract
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_query
from vecpact.index.filters import Where
from vecpact.index.handle import IndexHandle
from vecpact.index.query_validation import validate_query
from vecpact.index.search import Hit, search_documents, select_top_hits
from vecpact.index.state import IndexState
from vecpact.serving.media.types import Media


def search_by_query(context: IndexContext, query: str | Media, k: int, where: Where | None) -> list[Hit]:
    """Embed `query` and return the nearest `k` documents. See `Index.search`."""

    def search_state(state: IndexState) -> list[Hit]:
        embedding = embed_query(context.resolver, state, query, split_media=True)
        hits = []
        for vector in embedding.vectors:
            hits += search_documents(context.handle, embedding.named_vector.name, vector, k, where)
        return select_top_hits(hits, k)

    return context.states.retry_on_state_change(search_state)


def search_by_vector(
    handle: IndexHandle, vector: ArrayLike, contract: Contract | None, k: int, where: Where | None
) -> list[Hit]:
    """Validate `vector` and return the nearest `k` documents. See `Index.search_vector`."""

    def search_state(state: IndexState) -> list[Hit]:
        query = validate_query(state, handle.location, [vector], contract=contract, must_fit_float32=False)
        return search_documents(handle, query.named_vector.name, query.vectors[0], k, where)

    return handle.states.retry_on_state_change(search_state)
