"""An application on LangChain, with hybrid search."""

import zlib
from collections import Counter
from typing import override

from langchain_core.documents import Document
from langchain_openai import OpenAIEmbeddings
from langchain_qdrant import QdrantVectorStore, RetrievalMode, SparseEmbeddings, SparseVector
from qdrant_client import models

from helpers.applications.base import SEARCH_LIMIT, TIMEOUT_SECONDS, Application, Match

_PAGE_SIZE = 10_000


class WordCountEmbeddings(SparseEmbeddings):
    @override
    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    @override
    def embed_query(self, text):
        counts = Counter(zlib.crc32(word.encode()) for word in text.split())
        return SparseVector(indices=list(counts), values=list(counts.values()))


class LangChainApplication(Application):
    """A score is a reciprocal rank fusion: 1 if both searches rank the note first, at most 0.5 if one misses it."""

    def __init__(self, settings):
        embeddings = OpenAIEmbeddings(
            base_url=settings.embeddings_url,
            api_key=settings.embeddings_key,
            model=settings.document_model,
            check_embedding_ctx_length=False,  # otherwise it sends tiktoken's token ids instead of text
            max_retries=0,
        )
        self._store = QdrantVectorStore.construct_instance(
            embeddings,
            RetrievalMode.HYBRID,
            WordCountEmbeddings(),
            client_options={"url": settings.url, "api_key": settings.api_key, "timeout": TIMEOUT_SECONDS},
            collection_name=settings.collection,
        )

    @override
    def write_notes(self, notes):
        self._store.add_documents([Document(note.text, id=note.id, metadata={"tenant": note.tenant}) for note in notes])

    @override
    def search_notes(self, text, tenant):
        condition = models.FieldCondition(key="metadata.tenant", match=models.MatchValue(value=tenant))
        results = self._store.similarity_search_with_score(text, SEARCH_LIMIT, models.Filter(must=[condition]))
        return [Match(document.metadata["_id"], document.page_content, score) for document, score in results]

    @override
    def delete_notes(self, note_ids):
        self._store.delete(note_ids)

    @override
    def list_texts(self):
        points, _ = self._store.client.scroll(self._store.collection_name, limit=_PAGE_SIZE)
        return {point.id: point.payload["page_content"] for point in points}

    @override
    def close(self):
        self._store.client.close()
