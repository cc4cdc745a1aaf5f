"""A notes service with its own payloads, a tenant filter and hybrid search.

before.py embeds and writes vectors directly. after.py is the same service with vecpact's guard.
"""

import zlib
from collections import Counter

from qdrant_client import AsyncQdrantClient, models

import vecpact


def build_sparse_vector(text: str) -> models.SparseVector:
    word_counts = Counter(zlib.crc32(word.encode()) for word in text.lower().split())
    return models.SparseVector(indices=list(word_counts), values=list(word_counts.values()))


class Notes:
    async def start(self, client: AsyncQdrantClient, collection: str, model: str) -> None:
        self.client = client
        self.collection = collection
        self.embedder = vecpact.load(model)
        if not await client.collection_exists(collection):
            dense = models.VectorParams(size=self.embedder.contract.dimension, distance=models.Distance.COSINE)
            await client.create_collection(collection, {"dense": dense}, {"keywords": models.SparseVectorParams()})
            await client.create_payload_index(collection, "tenant", models.PayloadSchemaType.KEYWORD)

    async def save(self, tenant: str, notes: dict[int, str]) -> None:
        dense_vectors = [{"dense": vector.tolist()} for vector in self.embedder.embed(notes.values()).vectors]
        points = []
        for (note_id, body), dense in zip(notes.items(), dense_vectors, strict=True):
            vectors = {**dense, "keywords": build_sparse_vector(body)}
            points.append(models.PointStruct(id=note_id, vector=vectors, payload={"tenant": tenant, "body": body}))
        await self.client.upsert(self.collection, points)

    async def find(self, tenant: str, question: str) -> list[models.ScoredPoint]:
        vector_name, vector = "dense", self.embedder.embed([question], role="query").vectors[0].tolist()
        tenant_filter = models.Filter(must=[models.FieldCondition(key="tenant", match=models.MatchValue(value=tenant))])
        prefetch = [
            models.Prefetch(query=vector, using=vector_name, filter=tenant_filter),
            models.Prefetch(query=build_sparse_vector(question), using="keywords", filter=tenant_filter),
        ]
        fusion = models.FusionQuery(fusion=models.Fusion.RRF)
        response = await self.client.query_points(self.collection, fusion, prefetch=prefetch)
        return response.points
