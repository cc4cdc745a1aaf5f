"""The record of the models that migrations have replaced in an index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.index.named_vector import NamedVector

MAX_PREVIOUS_MODELS = 32  # they are part of the state, which every client polls


@dataclass(frozen=True)
class PreviousModel:
    """A contract that the index accepted until a migration replaced it.

    Attributes:
        contract: The replaced contract.
        model: The name of the checkpoint that its model was exported from, if the index knew it.
        bundle: The last known path of the model's bundle, whose directory name is the name that it was served under.
    """

    contract: Contract
    model: str | None
    bundle: str | None = None

    def to_json(self) -> JsonObject:
        """Return the stored form."""
        return {"contract": self.contract.to_json(), "model": self.model, "bundle": self.bundle}

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the stored form."""
        return cls(contract=Contract.from_json(data["contract"]), model=data["model"], bundle=data["bundle"])


def extend_previous_models(
    previous_models: Sequence[PreviousModel], dropped_vector: NamedVector, active_vector: NamedVector
) -> tuple[PreviousModel, ...]:
    """Append every contract that `dropped_vector` accepted, and remove those that `active_vector` accepts.

    Returns:
        The most recent MAX_PREVIOUS_MODELS entries, oldest first.
    """
    dropped_contracts = []
    for dimension in (*dropped_vector.source_dimensions, dropped_vector.contract.dimension):
        dropped_contracts += [replace(contract, dimension=dimension) for contract in dropped_vector.accepted_contracts]

    entries = [entry for entry in previous_models if entry.contract not in dropped_contracts]
    entries += [PreviousModel(contract, dropped_vector.model, dropped_vector.bundle) for contract in dropped_contracts]
    entries = [entry for entry in entries if entry.contract not in active_vector.accepted_contracts]
    return tuple(entries[-MAX_PREVIOUS_MODELS:])
