"""The proxy's rules as one interface, which the REST and gRPC transports both call."""

from collections.abc import Iterable, Mapping, Sequence

from packaging.version import Version

from vecpact.contract.errors import Refused, VecpactError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_rules import ContractPin, build_contract_pin, check_metadata_keys, check_new_vector_names
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.context import GuardContext, GuardCounters
from vecpact.proxy.errors import get_http_status
from vecpact.proxy.models import ModelPool, VariantLoader
from vecpact.proxy.operations import DenseParams, QueryStage, StageRoute, WriteOperation
from vecpact.proxy.options import DEFAULT_PROXY_OPTIONS, ProxyOptions
from vecpact.proxy.query_guard import guard_query
from vecpact.proxy.upstream import Upstream
from vecpact.proxy.view_cache import ViewCache
from vecpact.proxy.write_guard import guard_write
from vecpact.serving.embedder import Embedder

_MIN_METADATA_VERSION = "1.16"  # an older server ignores the metadata of a create request


class Gateway:
    """Enforces the contracts of the collections on one Qdrant server or cluster. It must be used on one event loop.

    Each request to Qdrant carries the credentials of the caller that it is made for. Any method can therefore raise
    UpstreamError if Qdrant refuses those, and UnavailableError if it does not respond.

    Args:
        upstream: The client for Qdrant. The caller closes it.
        embedders: The served models. A new collection is pinned to the first one that has its dimension.
        options: The operator's settings.
        load_variant: Loads a served model in another runtime or dtype, for a collection that needs it.

    Attributes:
        counters: Totals for metrics.
    """

    def __init__(
        self,
        upstream: Upstream,
        embedders: Sequence[Embedder],
        options: ProxyOptions = DEFAULT_PROXY_OPTIONS,
        *,
        load_variant: VariantLoader | None = None,
    ) -> None:
        self.upstream = upstream
        self.options = options
        self.counters = GuardCounters()
        self._views = ViewCache(upstream, options)
        self._models = ModelPool(embedders, load_variant)
        self._context = GuardContext(upstream, self._views, self._models, options, self.counters)

    def close(self) -> None:
        """Stop the threads that wait for the models."""
        self._models.close()

    def report_error(self, error: VecpactError) -> int:
        """Count a failed request, and return the HTTP status of its response."""
        self.counters.refusals[type(error).__name__] += 1
        return get_http_status(error)

    async def read_view(self, caller: Caller, collection: str, *, fresh: bool = False) -> CollectionView:
        """Read what the guard needs to know about a collection.

        Args:
            caller: The sender of the request.
            collection: A collection's name or an alias.
            fresh: Bypass the cache, whose views are up to the state's `refresh_seconds` old. Every write needs this.
        """
        if fresh:
            return await self._views.refresh(caller, collection)
        return await self._views.read(caller, collection)

    def parse_view(self, collection: str, description: JsonObject) -> CollectionView:
        """Return the view of collection info that Qdrant's REST API has just returned."""
        return self._views.parse(collection, description)

    async def is_outdated(self, caller: Caller, view: CollectionView) -> bool:
        """Return whether the collection's vectors have changed, so that a read that Qdrant refused should be redone."""
        return not view.has_same_vectors(await self._views.refresh(caller, view.name))

    def forget_views(self) -> None:
        """Empty the cache, after a request has created or deleted a collection or changed an alias."""
        self._views.clear()

    async def guard_write(
        self, caller: Caller, view: CollectionView, operations: Sequence[WriteOperation]
    ) -> CollectionView:
        """Check the operations of one request, and set `guarded_vectors` on each of their points.

        Before a model runs, Qdrant must confirm that the caller may write. Afterward the state is read again, so that
        no request with the name of a dropped vector is sent.

        Args:
            caller: The sender of the request.
            view: A view that was read with `fresh`.
            operations: The operations, in the order in which Qdrant will apply them.

        Returns:
            The view that the vectors belong to. The request must be forwarded at once.

        Raises:
            InvalidVector: If a vector is malformed, or is not the embedding of its point's text.
            ContractMismatch: If the collection does not accept the contract of a vector.
            InputError: If a vector's name is unknown, or an untagged vector needs a declared contract.
            Refused: If the collection has no contract, or an operation could change an embedded text.
            ForbiddenOperation: If an operation deletes a guarded vector.
        """
        return await guard_write(self._context, caller, view, operations)

    async def guard_query(
        self, caller: Caller, collection: str, stages: Sequence[QueryStage]
    ) -> tuple[CollectionView, list[StageRoute]]:
        """Check every query and prefetch of one request, and embed their Documents.

        Args:
            caller: The sender of the request.
            collection: A collection's name or an alias.
            stages: The queries and prefetches.

        Returns:
            The view that was used, and the changes that each stage needs.

        Raises:
            InvalidVector: If a vector is malformed.
            ContractMismatch: If the collection does not accept the contract of a vector or of a lookup collection.
            InputError: If a vector's name is unknown, or an untagged vector needs a declared contract.
            Refused: If the collection has no contract.
        """
        return await guard_query(self._context, caller, collection, stages)

    async def plan_collection(
        self,
        caller: Caller,
        name: str,
        dense: Mapping[str, DenseParams],
        sparse_names: Iterable[str],
        metadata_keys: Iterable[str],
    ) -> ContractPin | None:
        """Check a request to create a collection, and select its contract.

        Args:
            caller: The sender of the request.
            name: The name of the new collection.
            dense: Its dense vectors, by name.
            sparse_names: The names of its sparse vectors.
            metadata_keys: The top-level keys of its metadata.

        Returns:
            The changes to the request, or None if the collection has no dense vector or the operator exempts it.

        Raises:
            Refused: If not exactly one vector fits a served model, or the server cannot store a contract.
            ContractMismatch: If no served model has the contract that the caller declares.
            ForbiddenOperation: If a vector name or a metadata key is reserved for vecpact.
        """
        sparse_names = list(sparse_names)
        check_metadata_keys(metadata_keys)
        check_new_vector_names([*dense, *sparse_names])
        if not dense or self.options.allows_unguarded(name):
            return None

        await self.upstream.check_credentials(caller)  # an error from here on names the served models
        pin = build_contract_pin(dense, self._models.embedders, caller.fingerprint, self.options.text_field)
        if pin.client_name in sparse_names:  # Qdrant cannot notice this, because the dense vector is renamed
            raise Refused(f"a dense and a sparse vector are both named {format_value(pin.client_name)}. Rename one.")

        version = Version(await self.upstream.fetch_version(caller)).base_version
        if Version(version) < Version(_MIN_METADATA_VERSION):
            raise Refused(
                f"storing a contract in a collection needs Qdrant {_MIN_METADATA_VERSION}, and the server runs "
                f"{version}. Upgrade it."
            )
        return pin
