"""Resolution of the `model` of a request to /v1/embeddings, which follows the migrations of collections."""

import asyncio
import time
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import Request

from vecpact.contract.errors import UnavailableError
from vecpact.proxy.caller import Caller
from vecpact.proxy.errors import UpstreamError
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.model_lookup import ModelLookup, Resolution
from vecpact.proxy.model_registry import ModelRegistry
from vecpact.proxy.view_cache import insert_bounded
from vecpact.server.errors import ApiError
from vecpact.server.served_models import ModelSelection

MAX_CACHED_RESOLUTIONS = 1024

type _CacheKey = tuple[str, bytes]  # the name, and the hash of the credentials


@dataclass(frozen=True)
class _CachedLookup:
    task: asyncio.Task[Resolution]  # concurrent requests share it
    started_at: float  # a value of time.monotonic()


class ModelResolver:
    """Resolves model names with the caller's credentials, and caches the results.

    A result is used for at most the `refresh_seconds` of its collections. While one of them is being migrated, its
    state is read for every request, so that no replica issues a vector that another replica already refuses.
    """

    def __init__(self, gateway: Gateway, registry: ModelRegistry) -> None:
        self._gateway = gateway
        self._registry = registry
        self._lookups: dict[_CacheKey, _CachedLookup] = {}

    async def resolve_model(self, request: Request, name: str | None) -> ModelSelection:
        """Return the model for a served name, a collection's name, or the name of a model that has been replaced.

        Raises:
            ApiError: If the name is unknown or ambiguous, or Qdrant refuses the caller.
            UnavailableError: If Qdrant does not respond.
        """
        caller = Caller.from_headers(request.headers.items())
        try:
            return (await self._resolve(caller, name or "")).selection
        except UpstreamError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise UnavailableError(f"Qdrant responded with status {error.status}. Try again shortly.") from None
            raise ApiError(f"Qdrant refused the request: {error}", param="model", status=error.status) from None

    async def _resolve(self, caller: Caller, name: str) -> Resolution:
        key = (name, caller.credentials_hash)
        cached = self._lookups.get(key)
        if cached is None:
            return await self._look_up(key, caller, likely_collection=None)

        resolution = await asyncio.shield(cached.task)
        is_expired = time.monotonic() >= cached.started_at + resolution.lifetime
        if not is_expired and await self._is_current(caller, resolution):
            return resolution

        latest = self._lookups.get(key)
        if latest is not None and latest is not cached:  # a concurrent request has noticed it too
            return await asyncio.shield(latest.task)
        return await self._look_up(key, caller, resolution.deciding_collection)

    async def _look_up(self, key: _CacheKey, caller: Caller, likely_collection: str | None) -> Resolution:
        lookup = ModelLookup(self._gateway, self._registry, caller, likely_collection)
        cached = _CachedLookup(asyncio.create_task(lookup.resolve_name(key[0])), time.monotonic())

        def forget_failure(task: asyncio.Task[Resolution]) -> None:
            has_failed = task.cancelled() or task.exception() is not None
            if has_failed and self._lookups.get(key) is cached:
                del self._lookups[key]

        cached.task.add_done_callback(forget_failure)
        insert_bounded(self._lookups, key, cached, MAX_CACHED_RESOLUTIONS)
        return await asyncio.shield(cached.task)

    async def _is_current(self, caller: Caller, resolution: Resolution) -> bool:
        """Check what can change a resolution within its lifetime: a migration's next step, or a first collection."""
        try:
            for view in resolution.migrating_views:
                if await self._gateway.is_outdated(caller, view):
                    return False
        except UpstreamError:  # the collection has been deleted, or the key revoked
            return False

        if resolution.unrelated_collections is None:
            return True
        return resolution.unrelated_collections.issuperset(await self._gateway.upstream.list_collections(caller))
