"""The search through a caller's collections for the model that a name currently stands for."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from itertools import batched
from pathlib import PurePath

from vecpact.contract.errors import UnavailableError, VecpactError, format_value
from vecpact.index.matching import can_derive_vector
from vecpact.index.named_vector import NamedVector
from vecpact.index.previous_models import PreviousModel
from vecpact.index.state import REFRESH_SECONDS, IndexState, Phase
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.errors import UpstreamError
from vecpact.proxy.gateway import Gateway
from vecpact.proxy.model_registry import ModelRegistry, is_same_source_model
from vecpact.server.errors import ApiError
from vecpact.server.served_models import ModelSelection, ServedModel, select_model, split_role_suffix

_MAX_NAME_LENGTH = 255  # Qdrant's limit for a collection
_DOT_SEGMENTS = ("", ".", "..")  # in a URL, these would select another route
_MAX_CONCURRENT_READS = 8
# With these statuses, a name is not that of a collection which the caller may read.
_NO_COLLECTION_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.UNPROCESSABLE_CONTENT,
)


@dataclass(frozen=True)
class Resolution:
    """The model for a name, and what that result depends on.

    Attributes:
        selection: The result.
        lifetime: The number of seconds for which it may be used.
        deciding_collection: A collection that led to this result, if there is one.
        migrating_views: The collections whose migration can change the result at any time.
        unrelated_collections: All of the caller's collections if none has ever used the model, and otherwise None.
    """

    selection: ModelSelection
    lifetime: float = REFRESH_SECONDS
    deciding_collection: str | None = None
    migrating_views: Sequence[CollectionView] = ()
    unrelated_collections: frozenset[str] | None = None


@dataclass(frozen=True)
class _NamedModel:
    """The model that a client names. If it is not served, only the names that collections record can identify it."""

    name: str
    served: ServedModel | None

    def matches(self, record: NamedVector | PreviousModel) -> bool:
        if self.served is not None:
            return is_same_source_model(self.served.embedder.contract, record.contract)
        return self.name == record.model or (record.bundle is not None and self.name == PurePath(record.bundle).name)

    def is_replaced_in(self, state: IndexState) -> bool:
        if state.phase == Phase.CUT_OVER and state.inactive is not None and self.matches(state.inactive):
            return True
        return any(map(self.matches, state.previous_models))


class ModelLookup:
    """One resolution of a name, from the current state of the collections that a caller may read.

    Args:
        gateway: Reads the collections.
        registry: The served models.
        caller: The sender of the request.
        likely_collection: The collection to read first. If it still uses the model, no other one is read.
    """

    def __init__(
        self, gateway: Gateway, registry: ModelRegistry, caller: Caller, likely_collection: str | None
    ) -> None:
        self._gateway = gateway
        self._registry = registry
        self._caller = caller
        self._likely_collection = likely_collection

    async def resolve_name(self, name: str) -> Resolution:
        """Resolve a served name, or else a collection's name, or else the name of a model that a collection records.

        Each of these may end in "-query" or "-passage".

        Raises:
            ApiError: If the name is unknown, or no served model is the right one for all collections that used it.
        """
        served_selection = None
        with suppress(ApiError):
            served_selection = select_model(self._registry.models, name)
        if served_selection is not None:
            resolution = await self._follow_model(_NamedModel(name, served_selection.model))
            if resolution is not None:
                return replace(resolution, selection=replace(resolution.selection, role=served_selection.role))

        role_by_name = dict([(name, None), split_role_suffix(name)])
        if 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable():
            for resolve in (self._resolve_collection, self._resolve_recorded_model):
                for base_name, role in role_by_name.items():
                    if resolution := await resolve(base_name):
                        return replace(resolution, selection=replace(resolution.selection, role=role))

        served_names = ", ".join(model.name for model in self._registry.models)
        raise _build_not_found_error(
            f"model is {format_value(name)}, but it must be a served model ({served_names}) or a collection that has "
            "a contract. Set model to one of these names."
        )

    async def _resolve_collection(self, name: str) -> Resolution | None:
        view = None if name in _DOT_SEGMENTS else await self._read_view(name)
        if view is None:
            return None
        selection = await self._select_active_model(view)
        if selection is None:
            raise _build_unserved_error(view)
        return _build_resolution(selection, [view])

    async def _resolve_recorded_model(self, name: str) -> Resolution | None:
        return await self._follow_model(_NamedModel(name, served=None))

    async def _follow_model(self, model: _NamedModel) -> Resolution | None:
        """Return the model while a collection uses it, and its successor once all have replaced it."""
        names = sorted(await self._gateway.upstream.list_collections(self._caller))
        using_views = []
        replacing_views = []
        async with aclosing(self._iter_views(names)) as views:
            async for view in views:
                state = view.require_state()
                if model.served is not None and can_derive_vector(model.served.embedder, state.active):
                    return _build_resolution(ModelSelection(model.served), [view])
                if model.matches(state.active):
                    using_views.append(view)
                elif model.is_replaced_in(state):
                    replacing_views.append(view)

        if using_views:
            return await self._select_variant(model, using_views)
        if replacing_views:
            return await self._select_successor(model, replacing_views)
        if model.served is None:
            return None
        return Resolution(ModelSelection(model.served), unrelated_collections=frozenset(names))

    async def _select_variant(self, model: _NamedModel, views: list[CollectionView]) -> Resolution:
        """Select the model in the runtime and dtype of one of these collections, whatever the order of the reads."""
        views.sort(key=lambda view: view.name)
        for view in views:
            if variant := await self._find_model(view.require_state().active):
                return _build_resolution(ModelSelection(variant), [view])
        if model.served is None:
            raise _build_unserved_error(views[0])
        return _build_resolution(ModelSelection(model.served), views)

    async def _select_successor(self, model: _NamedModel, views: list[CollectionView]) -> Resolution:
        successors = [await self._select_active_model(view) for view in views]
        first_successor = successors[0]
        if first_successor is not None and successors.count(first_successor) == len(successors):
            return _build_resolution(first_successor, views)

        if model.served is not None:  # each collection accepts its vectors until that migration is finished
            return _build_resolution(ModelSelection(model.served), views)
        if None in successors:
            raise _build_unserved_error(views[successors.index(None)])
        raise _build_not_found_error(
            f"the model {format_value(model.name)} has been replaced by different models or dimensions in different "
            "collections. Set model to the name of the collection."
        )

    async def _select_active_model(self, view: CollectionView) -> ModelSelection | None:
        """Return the model and the dimension of the vectors that clients should send to a collection."""
        model = await self._find_model(view.require_state().active)
        if model is None:
            return None
        return ModelSelection(model, dimension=min(view.client_dimension, model.embedder.contract.dimension))

    async def _find_model(self, named_vector: NamedVector) -> ServedModel | None:
        model = self._registry.find_model(named_vector)
        return model or await asyncio.to_thread(self._registry.find_or_load_model, named_vector)

    async def _iter_views(self, names: Sequence[str]) -> AsyncGenerator[CollectionView]:
        """Yield the current view of each of these collections that has a contract."""
        other_names = [name for name in names if name != self._likely_collection]
        batches = list(batched(other_names, _MAX_CONCURRENT_READS, strict=False))
        if self._likely_collection is not None and self._likely_collection in names:
            batches.insert(0, (self._likely_collection,))

        for batch in batches:
            for view in await asyncio.gather(*map(self._read_view, batch)):
                if view is not None:
                    yield view

    async def _read_view(self, name: str) -> CollectionView | None:
        """Return the current view, or None unless the caller may read a collection of this name with a valid state."""
        try:
            view = await self._gateway.read_view(self._caller, name, fresh=True)
        except UpstreamError as error:
            if error.status not in _NO_COLLECTION_STATUSES:
                raise
            return None
        except UnavailableError:
            raise
        except VecpactError:  # one damaged collection must not stop the applications of the others
            return None
        return None if view.state is None else view


def _build_resolution(selection: ModelSelection, views: Sequence[CollectionView]) -> Resolution:
    states = [view.require_state() for view in views]
    return Resolution(
        selection,
        lifetime=min(state.refresh_seconds for state in states),
        deciding_collection=views[0].name,
        migrating_views=[view for view in views if view.require_state().inactive is not None],
    )


def _build_unserved_error(view: CollectionView) -> ApiError:
    active = view.require_state().active
    return _build_not_found_error(
        f"the collection {format_value(view.name)} needs the model {format_value(active.model)} with the contract "
        f"{active.contract.short_fingerprint} ({active.contract.runtime_revision}, {active.contract.dtype}), which the "
        "proxy does not serve. Start the proxy with that model, runtime and dtype, or add the served model's contract "
        "to the collection with `vecpact certify`."
    )


def _build_not_found_error(message: str) -> ApiError:
    return ApiError(message, param="model", status=HTTPStatus.NOT_FOUND, code="model_not_found")
