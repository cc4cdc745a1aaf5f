"""The guard of queries: it checks each stage's vectors, and selects the named vector that they can be compared with."""

from collections.abc import Sequence
from functools import partial

from vecpact.contract.errors import ContractMismatch, InputError, InvalidVector, Refused, format_value
from vecpact.contract.vectors import Vectors
from vecpact.index.embedding import check_query_text
from vecpact.index.named_vector import NamedVector
from vecpact.index.query_validation import validate_query
from vecpact.index.state import IndexState
from vecpact.proxy.caller import Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.context import GuardContext
from vecpact.proxy.operations import DenseVector, Document, LookupSource, MultiVector, Opaque, QueryStage, StageRoute
from vecpact.proxy.vector_checks import build_kind_error, check_unguarded_values, stack_rows


async def guard_query(
    context: GuardContext, caller: Caller, collection: str, stages: Sequence[QueryStage]
) -> tuple[CollectionView, list[StageRoute]]:
    """Check the stages of one request, and return the view and their routes. See `Gateway.guard_query`."""
    cached_view = context.views.find_cached(caller, collection)
    if cached_view is None:
        view = await context.views.refresh(caller, collection)
        return view, await _QueryRouter(context, caller, view).route_stages(stages)

    try:
        return cached_view, await _QueryRouter(context, caller, cached_view).route_stages(stages)
    except ContractMismatch, InputError, InvalidVector, Refused:
        # Another replica may have seen a cutover already, and have issued a vector of the new model.
        view = await context.views.refresh(caller, collection)
        if view.has_same_vectors(cached_view):
            raise
    return view, await _QueryRouter(context, caller, view).route_stages(stages)


class _QueryRouter:
    """Routes the stages of one request. It runs no model until all stages have passed their checks."""

    def __init__(self, context: GuardContext, caller: Caller, view: CollectionView) -> None:
        self._context = context
        self._caller = caller
        self._view = view
        self._lookup_views: dict[str, CollectionView] = {}

    async def route_stages(self, stages: Sequence[QueryStage]) -> list[StageRoute]:
        """Return the route of each stage."""
        routes = [await self._route_stage(stage) for stage in stages]
        if self._view.state is not None:
            for named_vector in self._view.state.named_vectors:
                await self._embed_documents(named_vector, stages, routes)
        return routes

    async def _route_stage(self, stage: QueryStage) -> StageRoute:
        view = self._view
        vectors: list[Vectors | None] = [None] * len(stage.inputs)
        if not stage.inputs:  # Qdrant refuses a fusion that names a vector, so an absent name must stay absent
            return StageRoute(stage.using and view.names.to_upstream(stage.using), vectors)

        if not view.names.is_guarded(stage.using):
            if not view.is_exempt:
                check_unguarded_values(view, stage.using, stage.inputs)
            return StageRoute(stage.using, vectors, await self._route_unguarded_lookup(stage))

        named_vector = self._validate_inputs(stage, vectors)
        lookup_vector = None
        if stage.lookup is not None:
            lookup_vector = await self._route_guarded_lookup(stage, stage.lookup, named_vector)
        return StageRoute(named_vector.name, vectors, lookup_vector)

    def _validate_inputs(self, stage: QueryStage, vectors: list[Vectors | None]) -> NamedVector:
        """Put the validated dense inputs into `vectors`, and return the named vector to search."""
        rows_by_index: dict[int, DenseVector] = {}
        has_documents = False
        for index, value in enumerate(stage.inputs):
            if isinstance(value, Document):
                has_documents = True
            elif not isinstance(value, MultiVector | Opaque):
                rows_by_index[index] = value
            elif value is not Opaque.POINT_ID:
                raise build_kind_error(stage.using, value, "a dense vector, a Document or a point id")

        state = self._view.require_state()
        if not rows_by_index:
            return self._select_embeddable_vector(state) if has_documents else state.active

        contract = self._context.find_declared_contract(self._caller, self._view)
        rows = stack_rows(list(rows_by_index.values()))
        try:
            embedding = validate_query(state, self._view.name, rows, contract=contract)
        except ContractMismatch as error:
            if not state.previous_models:
                raise
            # The name of a replaced model still selects that model for as long as another collection uses it.
            advice = "With /v1/embeddings, set model to the collection's name."
            raise ContractMismatch(f"{error} {advice}", error.differences) from None
        for index, vector in zip(rows_by_index, embedding.vectors, strict=True):
            vectors[index] = vector
        return embedding.named_vector

    def _select_embeddable_vector(self, state: IndexState) -> NamedVector:
        """Return the active vector, or the inactive one if it is complete and only its model is served."""
        for named_vector in state.complete_vectors:
            if self._context.models.find_served_embedder(named_vector) is not None:
                return named_vector
        return state.active

    async def _read_lookup_view(self, lookup: LookupSource) -> CollectionView:
        """Read a lookup collection afresh, once for each request. A retry renews only the searched one's view."""
        if lookup.collection not in self._lookup_views:
            self._lookup_views[lookup.collection] = await self._context.views.refresh(self._caller, lookup.collection)
        return self._lookup_views[lookup.collection]

    async def _route_unguarded_lookup(self, stage: QueryStage) -> str | None:
        if stage.lookup is None:
            return None
        lookup_view = await self._read_lookup_view(stage.lookup)
        name = _get_lookup_name(stage, stage.lookup)
        return lookup_view.names.to_upstream(name) if lookup_view.names.is_guarded(name) else None

    async def _route_guarded_lookup(self, stage: QueryStage, lookup: LookupSource, searched_vector: NamedVector) -> str:
        """Return the name of the lookup collection's vector that has the contract of `searched_vector`."""
        lookup_view = await self._read_lookup_view(lookup)
        name = _get_lookup_name(stage, lookup)
        if lookup_view.names.is_guarded(name):
            for named_vector in lookup_view.require_state().complete_vectors:
                if named_vector.contract in searched_vector.accepted_contracts:
                    return named_vector.name
        raise ContractMismatch(
            f"lookup_from names the vector {format_value(name)} of the collection {format_value(lookup.collection)}, "
            f"which does not have the contract {searched_vector.contract.short_fingerprint} of the searched vector. "
            "Look up a collection with the same contract."
        )

    async def _embed_documents(
        self, named_vector: NamedVector, stages: Sequence[QueryStage], routes: Sequence[StageRoute]
    ) -> None:
        """Embed the Documents of all stages that search `named_vector` as one batch, and put them into the routes."""
        texts = []
        destinations = []
        for stage, route in zip(stages, routes, strict=True):
            for index, value in enumerate(stage.inputs):
                if isinstance(value, Document) and route.using == named_vector.name:
                    texts.append(value.text)
                    destinations.append((route, index))
        if not texts:
            return

        vectors = await self._context.models.run_query(partial(self._embed_texts, named_vector, texts))
        self._context.counters.embedded_texts += len(texts)
        for (route, index), vector in zip(destinations, vectors, strict=True):
            route.vectors[index] = vector

    def _embed_texts(self, named_vector: NamedVector, texts: Sequence[str]) -> Vectors:
        embedder = self._context.models.find_embedder(named_vector)
        if embedder is None:
            raise ContractMismatch(
                f"the proxy serves no model with the contract {named_vector.contract.short_fingerprint} of the "
                f"collection {format_value(self._view.name)}, so it cannot embed a Document. "
                + self._context.models.describe_missing_model(named_vector)
            )
        for text in texts:
            check_query_text(embedder, text)
        return embedder.embed(texts, role="query").vectors


def _get_lookup_name(stage: QueryStage, lookup: LookupSource) -> str:
    return stage.using if lookup.vector is None else lookup.vector
