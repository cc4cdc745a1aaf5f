"""The route /v1/embeddings, and the routes that describe the served models."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from fastapi import APIRouter, Request, Response

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.provenance import normalize_and_tag
from vecpact.contract.vectors import Vectors
from vecpact.server.embedding_inputs import RequestInputs, parse_inputs, tokenize_inputs
from vecpact.server.errors import ApiError
from vecpact.server.metrics import ServerMetrics
from vecpact.server.responses import build_json_response
from vecpact.server.schemas import EmbeddingRequest, Truncation
from vecpact.server.served_models import ModelSelection, ServedModel, select_model
from vecpact.serving.embedder import Embedder
from vecpact.serving.media.types import Media, MediaEmbedding

# A larger request is tokenized in a thread, so that the event loop stays responsive.
_MAX_INLINE_TEXTS = 16
_MAX_INLINE_CHARACTERS = 4096

# Takes the HTTP request and the model name in it. It raises ApiError for a name that it does not know.
ResolveModel = Callable[[Request, str | None], Awaitable[ModelSelection]]


@dataclass(frozen=True)
class _RequestEmbeddings:
    """The tagged vectors of a request's inputs, with the contract and the counts that the response reports."""

    vectors: Vectors
    contract: Contract
    token_count: int
    truncated_count: int


def create_embeddings_router(
    models: Sequence[ServedModel],
    metrics: ServerMetrics,
    *,
    default_truncation: Truncation = "NONE",
    resolve_model: ResolveModel | None = None,
) -> APIRouter:
    """Return the router for /v1/embeddings, /v1/models, /v1/contract and /v1/tokenizer.

    Args:
        models: The models that /v1/models lists.
        metrics: Receives the numbers of tokens and of truncated texts.
        default_truncation: Applies to a request without `truncate`.
        resolve_model: Replaces the lookup of a request's model among `models`.
    """
    router = APIRouter(prefix="/v1")
    # Media are embedded one at a time. While they wait in this executor, they occupy no thread that text needs.
    media_executor = ThreadPoolExecutor(max_workers=1)

    async def find_model(http_request: Request, name: str | None) -> ModelSelection:
        if resolve_model is None:
            return select_model(models, name)
        return await resolve_model(http_request, name)

    @router.post("/embeddings")
    async def create_embeddings(request: EmbeddingRequest, http_request: Request) -> Response:
        """Embed texts or media. The response also has the fingerprint of the vectors' contract."""
        selection = await find_model(http_request, request.model)
        model = selection.model
        embeddings = await _embed_inputs(parse_inputs(request, selection, default_truncation), model, media_executor)
        metrics.token_count.labels(model.name).inc(embeddings.token_count)
        metrics.truncated_count.labels(model.name).inc(embeddings.truncated_count)

        fingerprint = embeddings.contract.fingerprint
        content = {
            "object": "list",
            "data": _serialize_vectors(embeddings.vectors, as_base64=request.encoding_format == "base64"),
            "model": model.name,
            "usage": {"prompt_tokens": embeddings.token_count, "total_tokens": embeddings.token_count},
            "fingerprint": fingerprint,
            "truncated": embeddings.truncated_count,
        }
        headers = {"x-vecpact-fingerprint": fingerprint, "x-vecpact-truncated": str(embeddings.truncated_count)}
        return build_json_response(content, headers)

    @router.get("/models")
    async def list_models() -> Response:
        """List the served models with the fingerprints of their contracts."""
        return build_json_response({"object": "list", "data": [_serialize_model(model) for model in models]})

    @router.get("/contract")
    async def get_contract(http_request: Request, model: str | None = None) -> Response:
        """Return a model's contract, the settings behind its hashes, and its probes."""
        served_model = (await find_model(http_request, model)).model
        embedder = served_model.embedder
        return build_json_response(
            {"model": served_model.name, **embedder.spec.to_json(), "precision_failure": embedder.precision_failure}
        )

    @router.get("/tokenizer")
    async def get_tokenizer(http_request: Request, model: str | None = None) -> Response:
        """Return the tokenizer and the settings that a client needs to split text into chunks for a model."""
        preprocessor = (await find_model(http_request, model)).model.embedder.preprocessor
        return await asyncio.to_thread(lambda: build_json_response(preprocessor.to_json()))  # it can have 30 MB

    return router


async def _embed_inputs(inputs: RequestInputs, model: ServedModel, media_executor: Executor) -> _RequestEmbeddings:
    preprocessor = model.embedder.preprocessor
    if _can_tokenize_inline(inputs.texts, inputs.titles or ()):
        tokenized = tokenize_inputs(inputs, preprocessor)
    else:
        tokenized = await asyncio.to_thread(tokenize_inputs, inputs, preprocessor)

    vectors = await asyncio.wrap_future(model.scheduler.submit(tokenized.texts, inputs.role))
    token_count = sum(len(text.token_ids) for text in tokenized.texts)

    for index, media in inputs.media_by_index.items():  # in ascending order, so each index is the final one
        embedding = await asyncio.wrap_future(media_executor.submit(_embed_media, model.embedder, media, index))
        vectors = np.insert(vectors, index, embedding.vector, axis=0)
        token_count += embedding.token_count

    contract = tokenized.contract
    return _RequestEmbeddings(
        vectors=normalize_and_tag(vectors[:, : contract.dimension], contract, inputs.role, tokenized.text_ids),
        contract=contract,
        token_count=token_count,
        truncated_count=sum(text.is_truncated for text in tokenized.texts),
    )


def _can_tokenize_inline(texts: Sequence[str], titles: Sequence[str]) -> bool:
    if len(texts) > _MAX_INLINE_TEXTS:
        return False
    return sum(map(len, texts)) + sum(map(len, titles)) <= _MAX_INLINE_CHARACTERS


def _embed_media(embedder: Embedder, media: Media, index: int) -> MediaEmbedding:
    try:
        return embedder.embed_media(media)
    except InputError as error:
        raise ApiError(f"input[{index}]: {error}", param="input") from error


def _serialize_vectors(vectors: Vectors, *, as_base64: bool) -> list[JsonObject]:
    data = []
    for index, vector in enumerate(vectors):
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return data


def _serialize_model(model: ServedModel) -> JsonObject:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "vecpact",
        "fingerprint": model.embedder.contract.fingerprint,
    }
