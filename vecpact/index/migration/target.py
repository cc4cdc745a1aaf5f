"""Selection of the named vector that a migration moves to."""

from dataclasses import dataclass, replace

from vecpact.contract.errors import Refused
from vecpact.index.named_vector import NamedVector
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState, Phase
from vecpact.serving.embedder import Embedder


@dataclass(frozen=True)
class MigrationTarget:
    """The vector that a migration moves to.

    Attributes:
        named_vector: The new vector.
        embedder: Its embedder. None if the caller provided none, and the vector already exists or can be derived.
    """

    named_vector: NamedVector
    embedder: Embedder | None


def choose_target(
    resolver: EmbedderResolver, state: IndexState, embedder: Embedder | None, dimension: int | None, storage: str | None
) -> MigrationTarget:
    """Choose the vector to migrate to. Each argument that is None keeps the value of the index's newest vector.

    Args:
        resolver: Provides the embedder if none is passed and the new vector cannot be derived.
        state: The index's current state.
        embedder: The new model.
        dimension: The new dimension.
        storage: The new storage dtype.

    Returns:
        A new vector, or the index's newest vector if the request describes that one.

    Raises:
        Refused: If a migration is finishing, or if one to a different vector is in progress.
    """
    if state.phase is Phase.FINISHING:
        raise Refused("the previous migration is still finishing. Complete it with `vecpact migrate finish` first.")

    newest_vector = state.active if state.phase is Phase.CUT_OVER else state.named_vectors[-1]
    storage = storage or newest_vector.storage
    if embedder is None:
        target = MigrationTarget(_build_vector_for_same_model(state, newest_vector, dimension, storage), None)
    else:
        target = _build_target_for_embedder(embedder, dimension, storage)

    if _matches_newest_vector(state, newest_vector, target.named_vector):
        return replace(target, named_vector=newest_vector)
    if state.inactive is not None:
        raise Refused(
            f"a migration to contract {newest_vector.contract.short_fingerprint} with {newest_vector.storage} storage "
            "is in progress, so a different one cannot start. See `vecpact migrate status`, and complete or abandon it "
            "with `vecpact migrate finish`."
        )

    named_vector = target.named_vector
    if state.active.contract.can_truncate_to(named_vector.contract):
        named_vector = named_vector.inherit_certificates(state.active)
    if target.embedder is None and not named_vector.is_derivable_from(state.active):
        return MigrationTarget(named_vector, resolver.get_embedder(state, named_vector))
    return MigrationTarget(named_vector, target.embedder)


def _build_vector_for_same_model(
    state: IndexState, newest_vector: NamedVector, dimension: int | None, storage: str
) -> NamedVector:
    if dimension is None:
        spec = newest_vector.spec
    else:
        largest_vector = max(state.named_vectors, key=lambda named_vector: named_vector.contract.dimension)
        spec = largest_vector.spec.truncate(dimension)
    return replace(NamedVector.create(spec, storage), model=newest_vector.model, bundle=newest_vector.bundle)


def _build_target_for_embedder(embedder: Embedder, dimension: int | None, storage: str) -> MigrationTarget:
    full_dimension = embedder.contract.dimension
    if dimension is not None:
        embedder = embedder.truncate(dimension)

    named_vector = NamedVector.create(embedder, storage)
    if named_vector.contract.dimension != full_dimension:
        named_vector = replace(named_vector, source_dimensions=(full_dimension,))
    return MigrationTarget(named_vector, embedder)


def _matches_newest_vector(state: IndexState, newest_vector: NamedVector, requested_vector: NamedVector) -> bool:
    if requested_vector.storage != newest_vector.storage:
        return False
    if state.inactive is None:
        return requested_vector.contract == newest_vector.contract
    # A migration that is in progress may be resumed with a certified runtime or dtype.
    return requested_vector.contract in newest_vector.accepted_contracts
