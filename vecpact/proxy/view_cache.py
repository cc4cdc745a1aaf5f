"""Reads of collection views with the caller's credentials, and a bounded cache of them."""

import time
from dataclasses import dataclass

from vecpact.contract.json_types import JsonObject
from vecpact.index.collection_metadata import get_encoded_metadata, parse_collection_state
from vecpact.index.state import REFRESH_SECONDS, IndexState
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.errors import UpstreamError
from vecpact.proxy.options import ProxyOptions
from vecpact.proxy.upstream import Upstream, format_collection_path
from vecpact.proxy.vector_names import is_reserved_name

MAX_CACHED_VIEWS = 1024
_MAX_PARSED_STATES = 256


@dataclass(frozen=True, slots=True)
class _CachedView:
    view: CollectionView
    read_started_at: float  # a value of time.monotonic()
    expires_at: float


@dataclass(frozen=True, slots=True)
class _ParsedState:
    encoded_metadata: JsonObject
    state: IndexState | None


class ViewCache:
    """Reads views, and keeps each one for the credentials that read it.

    A cached view therefore also shows that Qdrant accepted those credentials a few seconds ago.
    """

    def __init__(self, upstream: Upstream, options: ProxyOptions) -> None:
        self._upstream = upstream
        self._options = options
        self._views: dict[tuple[str, bytes], _CachedView] = {}  # by collection and hash of the credentials
        self._states: dict[str, _ParsedState] = {}  # by collection; all callers share the parsed objects

    def find_cached(self, caller: Caller, collection: str) -> CollectionView | None:
        """Return the view that this caller read at most the state's `refresh_seconds` ago, if there is one."""
        cached = self._views.get((collection, caller.credentials_hash))
        if cached is not None and time.monotonic() < cached.expires_at:
            return cached.view
        return None

    async def read(self, caller: Caller, collection: str) -> CollectionView:
        """Return a cached view, or else the current one."""
        return self.find_cached(caller, collection) or await self.refresh(caller, collection)

    async def refresh(self, caller: Caller, collection: str) -> CollectionView:
        """Read the current view from Qdrant.

        Raises:
            UpstreamError: If the collection does not exist, or the caller may not read it.
            InputError: If its state is damaged.
        """
        key = (collection, caller.credentials_hash)
        started_at = time.monotonic()
        try:
            description = await self._upstream.fetch_result(caller, "GET", format_collection_path(collection))
        except UpstreamError:
            self._views.pop(key, None)
            raise

        view = self.parse(collection, description)
        lifetime = await self._get_lifetime(caller, view)

        latest = self._views.get(key)  # a concurrent request may have cached a newer view meanwhile
        if latest is None or latest.read_started_at <= started_at:
            insert_bounded(self._views, key, _CachedView(view, started_at, started_at + lifetime), MAX_CACHED_VIEWS)
        return view

    def parse(self, collection: str, description: JsonObject) -> CollectionView:
        """Return the view of a collection's info, without caching it."""
        state = self._parse_state(collection, description)
        allows_unguarded = self._options.allows_unguarded(collection)
        return CollectionView(collection, description, state, allows_unguarded=allows_unguarded)

    def clear(self) -> None:
        """Forget all views."""
        self._views.clear()

    def _parse_state(self, collection: str, description: JsonObject) -> IndexState | None:
        """Return the state in `description`. Parsing verifies hashes, so it runs only if the metadata has changed."""
        encoded_metadata = get_encoded_metadata(description)
        parsed = self._states.get(collection)
        if parsed is None or parsed.encoded_metadata != encoded_metadata:
            parsed = _ParsedState(encoded_metadata, parse_collection_state(description, collection))
        insert_bounded(self._states, collection, parsed, _MAX_PARSED_STATES)
        return parsed.state

    async def _get_lifetime(self, caller: Caller, view: CollectionView) -> float:
        if view.state is None:
            return REFRESH_SECONDS

        # If an alias moves, Qdrant refuses a vector name that contains the old fingerprint. An adopted vector has no
        # such name, so a view of it through an alias is not cached.
        is_adopted = not all(map(is_reserved_name, view.state.vector_names))
        if is_adopted and view.name in await self._upstream.list_aliases(caller):
            return 0
        return view.state.refresh_seconds


def insert_bounded[K, V](cache: dict[K, V], key: K, value: V, max_size: int) -> None:
    """Insert an entry as the newest, and evict the oldest if there are more than `max_size`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > max_size:
        del cache[next(iter(cache))]
