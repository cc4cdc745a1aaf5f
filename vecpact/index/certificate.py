"""The record of a measurement that admits another runtime or dtype to a named vector."""

from dataclasses import dataclass
from typing import Self

from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject


@dataclass(frozen=True)
class Certificate:
    """States that a contract reproduces the vectors of an index closely enough to be used with it.

    Attributes:
        contract: The admitted contract.
        min_cosine: The threshold that the measurement had to reach.
        probe_cosine: The lowest cosine similarity to the index's probes, or None if it has no probes.
        stored_cosine: The lowest cosine similarity to a sample of stored vectors, or None if the sample was empty.
        sample_size: The number of stored vectors in that sample.
        date: The UTC date of the measurement, in ISO format.
    """

    contract: Contract
    min_cosine: float
    probe_cosine: float | None
    stored_cosine: float | None
    sample_size: int
    date: str

    def to_json(self) -> JsonObject:
        """Return the stored form."""
        return {
            "contract": self.contract.to_json(),
            "gate": self.min_cosine,
            "probes": self.probe_cosine,
            "stored": self.stored_cosine,
            "sampled": self.sample_size,
            "date": self.date,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the stored form."""
        return cls(
            contract=Contract.from_json(data["contract"]),
            min_cosine=data["gate"],
            probe_cosine=data["probes"],
            stored_cosine=data["stored"],
            sample_size=data["sampled"],
            date=data["date"],
        )
