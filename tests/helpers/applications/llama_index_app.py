"""An application on LlamaIndex. It embeds a node's metadata with its text, and replaces the newlines between them."""

from typing import override

from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.embeddings.openai import OpenAIEmbedding
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient

from helpers.applications.base import SEARCH_LIMIT, TIMEOUT_SECONDS, Application, Match


class LlamaIndexApplication(Application):
    """It creates the collection with its first write."""

    def __init__(self, settings):
        self._client = QdrantClient(settings.url, api_key=settings.api_key, timeout=TIMEOUT_SECONDS)
        self._store = QdrantVectorStore(settings.collection, self._client, max_retries=0)
        self._index = VectorStoreIndex.from_vector_store(
            self._store, _create_embedding(settings, settings.document_model)
        )
        self._query_embedding = _create_embedding(settings, settings.query_model)

    @override
    def write_notes(self, notes):
        nodes = [TextNode(id_=note.id, text=note.text, metadata={"tenant": note.tenant}) for note in notes]
        self._index.insert_nodes(nodes)

    @override
    def search_notes(self, text, tenant):
        retriever = self._index.as_retriever(
            embed_model=self._query_embedding,
            similarity_top_k=SEARCH_LIMIT,
            filters=MetadataFilters(filters=[MetadataFilter(key="tenant", value=tenant)]),
        )
        return [Match(result.node_id, result.text, result.score) for result in retriever.retrieve(text)]

    @override
    def delete_notes(self, note_ids):
        self._index.delete_nodes(note_ids)

    @override
    def list_texts(self):
        return {node.node_id: node.text for node in self._store.get_nodes()}

    @override
    def close(self):
        self._client.close()


def _create_embedding(settings, model):
    # `model` accepts only OpenAI's own names.
    return OpenAIEmbedding(
        model_name=model, api_base=settings.embeddings_url, api_key=settings.embeddings_key, max_retries=0
    )
