"""An application on qdrant-client and OpenAI's SDK."""

from typing import override

from openai import OpenAI
from qdrant_client import QdrantClient, models

from helpers.applications.base import SEARCH_LIMIT, TIMEOUT_SECONDS, ClientApplication, Match

_MARK_ALL_POINTS = models.SetPayloadOperation(
    set_payload=models.SetPayload(payload={"is_marked": True}, filter=models.Filter())
)
_PAGE_SIZE = 10_000


class RestApplication(ClientApplication):
    prefer_grpc = False

    def __init__(self, settings):
        self._settings = settings
        self._collection = settings.collection
        self._openai = OpenAI(base_url=settings.embeddings_url, api_key=settings.embeddings_key, max_retries=0)
        self._client = QdrantClient(
            settings.url,
            grpc_port=settings.grpc_port,
            prefer_grpc=self.prefer_grpc,
            api_key=settings.api_key,
            timeout=TIMEOUT_SECONDS,
        )

        params = models.VectorParams(size=settings.dimension, distance=models.Distance.COSINE)
        if not self._client.collection_exists(self._collection):
            self._client.create_collection(self._collection, params)
        actual = self._client.get_collection(self._collection).config.params.vectors
        assert isinstance(actual, models.VectorParams), f"expected one unnamed vector, found {actual}"
        assert (actual.size, actual.distance) == (params.size, params.distance), f"expected {params}, found {actual}"

    @override
    def write_notes(self, notes):
        self._client.upsert(self._collection, self._build_points(notes))

    @override
    def search_notes(self, text, tenant):
        (vector,) = self._embed_texts([text], self._settings.query_model)
        condition = models.FieldCondition(key="tenant", match=models.MatchValue(value=tenant))
        response = self._client.query_points(
            self._collection, vector, query_filter=models.Filter(must=[condition]), limit=SEARCH_LIMIT
        )
        return _list_matches(response)

    @override
    def delete_notes(self, note_ids):
        self._client.delete(self._collection, note_ids)

    @override
    def list_texts(self):
        points, _ = self._client.scroll(self._collection, limit=_PAGE_SIZE)
        return {point.id: point.payload["text"] for point in points}

    @override
    def upsert_in_batch(self, notes):
        upserts = [
            models.UpsertOperation(upsert=models.PointsList(points=[point])) for point in self._build_points(notes)
        ]
        self._client.batch_update_points(self._collection, [_MARK_ALL_POINTS, *upserts])

    @override
    def update_vectors_in_batch(self, notes):
        points = [models.PointVectors(id=point.id, vector=point.vector) for point in self._build_points(notes)]
        update = models.UpdateVectorsOperation(update_vectors=models.UpdateVectors(points=points))
        self._client.batch_update_points(self._collection, [_MARK_ALL_POINTS, update])

    @override
    def search_with_prefetches(self, texts):
        outer_vector, *inner_vectors = self._embed_texts(texts, self._settings.query_model)
        prefetch = None
        for vector in reversed(inner_vectors):
            prefetch = models.Prefetch(query=vector, prefetch=prefetch, limit=SEARCH_LIMIT)
        response = self._client.query_points(self._collection, outer_vector, prefetch=prefetch, limit=SEARCH_LIMIT)
        return _list_matches(response)

    @override
    def search_in_batch(self, texts):
        vectors = self._embed_texts(texts, self._settings.query_model)
        requests = [models.QueryRequest(query=vector, limit=SEARCH_LIMIT, with_payload=True) for vector in vectors]
        return list(map(_list_matches, self._client.query_batch_points(self._collection, requests)))

    @override
    def close(self):
        self._client.close()
        self._openai.close()

    def _embed_texts(self, texts, model):
        return [item.embedding for item in self._openai.embeddings.create(model=model, input=texts).data]

    def _build_points(self, notes):
        vectors = self._embed_texts([note.text for note in notes], self._settings.document_model)
        return [
            models.PointStruct(id=note.id, vector=vector, payload={"text": note.text, "tenant": note.tenant})
            for note, vector in zip(notes, vectors, strict=True)
        ]


class GrpcApplication(RestApplication):
    prefer_grpc = True


def _list_matches(response):
    return [Match(point.id, point.payload["text"], point.score) for point in response.points]
