"""An application on Haystack."""

from typing import override

from haystack import Document
from haystack.components.embedders import OpenAIDocumentEmbedder, OpenAITextEmbedder
from haystack.document_stores.types import DuplicatePolicy
from haystack.utils import Secret
from haystack_integrations.components.retrievers.qdrant import QdrantEmbeddingRetriever
from haystack_integrations.document_stores.qdrant import QdrantDocumentStore

from helpers.applications.base import SEARCH_LIMIT, TIMEOUT_SECONDS, Application, Match


class HaystackApplication(Application):
    def __init__(self, settings, meta_fields_to_embed=None):
        endpoint = {
            "api_base_url": settings.embeddings_url,
            "api_key": Secret.from_token(settings.embeddings_key),
            "max_retries": 0,
        }
        self._document_embedder = OpenAIDocumentEmbedder(
            model=settings.document_model,
            meta_fields_to_embed=meta_fields_to_embed,
            raise_on_failure=True,
            progress_bar=False,
            **endpoint,
        )
        self._query_embedder = OpenAITextEmbedder(model=settings.query_model, **endpoint)
        self._store = QdrantDocumentStore(
            url=settings.url,
            api_key=Secret.from_token(settings.api_key) if settings.api_key else None,
            index=settings.collection,
            embedding_dim=settings.dimension,
            progress_bar=False,
            timeout=TIMEOUT_SECONDS,
        )
        self._retriever = QdrantEmbeddingRetriever(self._store, top_k=SEARCH_LIMIT)
        self._store.count_documents()  # the store creates or validates the collection on first use

    @override
    def write_notes(self, notes):
        documents = [Document(id=note.id, content=note.text, meta={"tenant": note.tenant}) for note in notes]
        self._store.write_documents(self._document_embedder.run(documents)["documents"], DuplicatePolicy.OVERWRITE)

    @override
    def search_notes(self, text, tenant):
        vector = self._query_embedder.run(text)["embedding"]
        result = self._retriever.run(vector, filters={"field": "meta.tenant", "operator": "==", "value": tenant})
        return [Match(document.id, document.content, document.score) for document in result["documents"]]

    @override
    def delete_notes(self, note_ids):
        self._store.delete_documents(note_ids)

    @override
    def list_texts(self):
        return {document.id: document.content for document in self._store.filter_documents()}

    @override
    def close(self):
        self._store.close()
        self._document_embedder.close()
        self._query_embedder.close()
