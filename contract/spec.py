"""A contract together with the records behind its hashes and the probes that verify it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vecpact.contract.diff import Difference, describe_record_changes
from vecpact.contract.errors import ContractMismatch, InputError
from vecpact.contract.fingerprint import Contract, compute_revision
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import Probe
from vecpact.contract.records import MediaSettings, Records

_DEFAULT_ADVICE = "Use the model and the settings that it was created with."


@dataclass(frozen=True)
class EmbeddingSpec:
    """The full description of an embedding space.

    Attributes:
        contract: The seven fields.
        records: The settings behind the contract's hashes, or None if only the contract is known.
        probes: The text probes.
        media_probes: One probe for each modality of a model that embeds media.
    """

    contract: Contract
    records: Records | None = None
    probes: tuple[Probe, ...] = ()
    media_probes: tuple[Probe, ...] = ()

    @property
    def media_settings(self) -> MediaSettings | None:
        """The preprocessing of media, or None for a model that embeds only text."""
        return self.records.processor.media if self.records else None

    @property
    def short_probes(self) -> list[Probe]:
        """The probes that are fast enough to verify each time that an index is opened."""
        return [probe for probe in self.probes if not probe.is_long]

    def truncate(self, dimension: int) -> EmbeddingSpec:
        """Return the spec of this model's vectors after truncation to `dimension`.

        Raises:
            InputError: If `dimension` is less than 1 or greater than the contract's.
        """
        if not 1 <= dimension <= self.contract.dimension:
            raise InputError(
                f"{format_parameter('dim')} is {dimension}, but this model's vectors can only be truncated to a "
                f"dimension from 1 to {self.contract.dimension}"
            )
        return EmbeddingSpec(
            contract=replace(self.contract, dimension=dimension),
            records=self.records,
            probes=tuple(probe.truncate(dimension) for probe in self.probes),
            media_probes=tuple(probe.truncate(dimension) for probe in self.media_probes),
        )

    def diff(self, other: EmbeddingSpec) -> list[Difference]:
        """Return the contract fields in which `other` differs from this spec, which is the expected one."""
        actual_fields = other.contract.to_json()
        expected_records = self.serialize_records()
        actual_records = other.serialize_records()

        differences = []
        for name, expected in self.contract.to_json().items():
            if expected == actual_fields[name]:
                continue
            details = []
            if name in expected_records and name in actual_records:
                details = describe_record_changes(expected_records[name], actual_records[name])
            differences.append(Difference(name, expected, actual_fields[name], details))
        return differences

    def check_compatible(self, other: EmbeddingSpec, owner: str, advice: str = _DEFAULT_ADVICE) -> None:
        """Raise the error of `build_mismatch_error` unless all seven fields of the two contracts are equal."""
        if other.contract != self.contract:
            raise self.build_mismatch_error(other, owner, advice)

    def build_mismatch_error(self, other: EmbeddingSpec, owner: str, advice: str = _DEFAULT_ADVICE) -> ContractMismatch:
        """Build the error that refuses `other` and lists its differences from this spec.

        Args:
            other: The spec that is refused.
            owner: What has this spec, such as "the index".
            advice: The next step for the user.
        """
        differences = self.diff(other)
        lines = [
            f"contract {other.contract.short_fingerprint} is refused: {owner} has {self.contract.short_fingerprint}",
            *map(str, differences),
            advice,
        ]
        return ContractMismatch("\n".join(lines), differences)

    def serialize_records(self) -> JsonObject:
        """Return the records as they are stored, which is an empty object if there are none."""
        return self.records.to_json() if self.records else {}

    def to_json(self) -> JsonObject:
        """Return the spec as an index stores it and as a server sends it."""
        return {
            "fingerprint": self.contract.fingerprint,
            "contract": self.contract.to_json(),
            "records": self.serialize_records(),
            "probes": [probe.to_json() for probe in self.probes],
            "media_probes": [probe.to_json() for probe in self.media_probes],
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> EmbeddingSpec:
        """Parse the result of `to_json`.

        Raises:
            ValueError: If the contract or a record does not match its hash.
        """
        contract = Contract.from_json(data["contract"])
        if contract.fingerprint != data["fingerprint"]:
            raise ValueError("the contract does not match its fingerprint")
        for name, record in data["records"].items():
            if compute_revision(record) != data["contract"][name]:
                raise ValueError(f"the record of {name} does not match its hash")

        return cls(
            contract=contract,
            records=Records.from_json(data["records"]) if data["records"] else None,
            probes=tuple(map(Probe.from_json, data["probes"])),
            media_probes=tuple(map(Probe.from_json, data["media_probes"])),
        )
