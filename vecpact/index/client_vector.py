"""The dense vector of a collection as the application's clients know it."""

from dataclasses import dataclass
from typing import Self

from vecpact.contract.json_types import JsonObject

COSINE = "Cosine"
DOT = "Dot"
SUPPORTED_DISTANCES = (COSINE, DOT)  # they give the same scores for unit vectors


@dataclass(frozen=True)
class ClientVector:
    """The vector with which an application created its collection. A migration does not change it.

    Attributes:
        name: The vector's name, which is empty for an unnamed vector.
        size: The vector's dimension.
        distance: Qdrant's name of the vector's distance.
    """

    name: str
    size: int
    distance: str = COSINE

    def to_json(self) -> JsonObject:
        """Return the stored form."""
        return {"name": self.name, "size": self.size, "distance": self.distance}

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the stored form."""
        return cls(name=data["name"], size=data["size"], distance=data["distance"])
