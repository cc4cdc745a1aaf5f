"""The findings of an audit."""

from dataclasses import dataclass, field
from enum import StrEnum

from vecpact.contract.json_types import JsonObject
from vecpact.index.points import PointId

_MAX_LISTED_FAULTS = 1000


class FaultKind(StrEnum):
    """What is wrong with a point's vector.

    Attributes:
        NAN: It contains NaN or infinity.
        ZERO: It is all zeros.
        MISSING: The point does not have the active vector.
        STALE: It does not match the point's text, and its tag or the payload shows that it was computed from another.
        FOREIGN: It has the tag of another contract, is not normalized, or does not match the point's text for another
            reason, usually because another model produced it.
    """

    NAN = "nan"
    ZERO = "zero"
    MISSING = "missing"
    STALE = "stale"
    FOREIGN = "foreign"


@dataclass(frozen=True)
class Fault:
    """One faulty vector.

    Attributes:
        kind: What is wrong with the vector.
        document: The id of the point's document.
        point: The point's id.
        vector: The vector's name.
    """

    kind: FaultKind
    document: str
    point: PointId
    vector: str

    def to_json(self) -> JsonObject:
        """Return the fault as JSON."""
        return {"kind": self.kind.value, "document": self.document, "point": self.point, "vector": self.vector}


@dataclass
class AuditResult:
    """The findings of an audit. The audit has passed if `left` is 0.

    Attributes:
        points: The number of points that were read.
        embedded: The number of points that were compared with a new embedding of their text.
        counts: The number of faults of each kind, including those that were repaired.
        repaired: The number of faulty vectors that were replaced by a new embedding.
        faults: The first 1,000 faults.
        unchecked: The number of points that could not be compared, because their text, their media file or the model
            is missing.
        incomplete: The ids of the documents whose chunks do not form one complete version.
        tagged: The number of points that were verified by their provenance tags, without a new embedding.
    """

    points: int = 0
    embedded: int = 0
    counts: dict[FaultKind, int] = field(default_factory=lambda: dict.fromkeys(FaultKind, 0))
    repaired: int = 0
    faults: list[Fault] = field(default_factory=list)
    unchecked: int = 0
    incomplete: list[str] = field(default_factory=list)
    tagged: int = 0

    @property
    def fault_count(self) -> int:
        """The number of faults of all kinds, including those that were repaired."""
        return sum(self.counts.values())

    @property
    def left(self) -> int:
        """The number of findings that remain. A point that could not be checked counts as one."""
        return self.fault_count - self.repaired + self.unchecked + len(self.incomplete)

    def add_fault(self, fault: Fault) -> None:
        """Count the fault, and list it if it is among the first 1,000."""
        self.counts[fault.kind] += 1
        if len(self.faults) < _MAX_LISTED_FAULTS:
            self.faults.append(fault)

    def to_json(self) -> JsonObject:
        """Return the findings as JSON."""
        return {
            "points": self.points,
            "embedded": self.embedded,
            "tagged": self.tagged,
            "counts": {kind.value: count for kind, count in self.counts.items()},
            "repaired": self.repaired,
            "faults": [fault.to_json() for fault in self.faults],
            "unchecked": self.unchecked,
            "incomplete": self.incomplete,
            "left": self.left,
        }
