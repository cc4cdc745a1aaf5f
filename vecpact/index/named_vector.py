"""One of Qdrant's named vectors, together with the contract that it is pinned to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Self

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import NORMALIZATION, Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.spec import EmbeddingSpec
from vecpact.index.certificate import Certificate
from vecpact.serving.embedder import Embedder

VECTOR_NAME_PREFIX = "vecpact"  # of the vectors that vecpact creates; an adopted vector keeps its own name

_CERTIFICATE_KEY_PREFIX = "vecpact-certificate"
_FINGERPRINT_LENGTH = 64


class StorageDtype(StrEnum):
    """The number format in which Qdrant stores a vector. It is not part of the contract."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"

    @property
    def bytes_per_value(self) -> int:
        """The size of one vector component."""
        return 4 if self is StorageDtype.FLOAT32 else 2


def parse_storage_dtype(name: str) -> StorageDtype:
    """Return the storage dtype with this name, or raise InputError."""
    try:
        return StorageDtype(name)
    except ValueError:
        raise InputError(f"unknown storage {format_value(name)}; choose {' or '.join(StorageDtype)}") from None


@dataclass(frozen=True)
class NamedVector:
    """A named vector of an index. An index has one, or two during a migration.

    Attributes:
        name: The vector's name in Qdrant.
        spec: The contract, with its records and probes.
        storage: The number format of the stored vectors.
        model: The name of the checkpoint that the model was exported from, for display only.
        bundle: The last known path of the model's bundle. It is only a hint, and never a URL.
        certificates: The certificates, by the fingerprint of the contract that each one admits.
        source_dimensions: The dimensions of the vectors or the model from which this vector was truncated.
    """

    name: str
    spec: EmbeddingSpec
    storage: StorageDtype = StorageDtype.FLOAT32
    model: str | None = None
    bundle: str | None = None
    certificates: Mapping[str, Certificate] = field(default_factory=dict)
    source_dimensions: tuple[int, ...] = ()

    @classmethod
    def create(cls, source: Embedder | EmbeddingSpec, storage: str = StorageDtype.FLOAT32) -> Self:
        """Create the named vector for a contract.

        The name contains the fingerprint, so that Qdrant itself refuses a client with another contract.

        Args:
            source: The embedder that computes the vectors, or only its spec.
            storage: The name of a storage dtype.

        Raises:
            InputError: If `storage` or the contract's normalization is unknown.
        """
        spec = source if isinstance(source, EmbeddingSpec) else source.spec
        normalization = spec.contract.normalization
        if normalization != NORMALIZATION:
            raise InputError(f"unknown normalization {format_value(normalization)}; use {NORMALIZATION!r}")

        storage_dtype = parse_storage_dtype(storage)
        named_vector = cls(f"{VECTOR_NAME_PREFIX}-{spec.contract.fingerprint}-{storage_dtype}", spec, storage_dtype)
        if isinstance(source, EmbeddingSpec):
            return named_vector

        source.check_precision()
        return named_vector.record_embedder(source)

    @property
    def contract(self) -> Contract:
        """The contract that the vector is pinned to."""
        return self.spec.contract

    @cached_property
    def accepted_contracts(self) -> list[Contract]:
        """The pinned contract, followed by the certified contracts of the same model."""
        certified_contracts = [certificate.contract for certificate in self.certificates.values()]
        return [self.contract, *filter(self.contract.is_same_model, certified_contracts)]

    def record_embedder(self, embedder: Embedder) -> Self:
        """Return a copy with the embedder's name and bundle path.

        An index that was created from only a contract also takes the probes of its first embedder.
        """
        spec = self.spec
        if not spec.probes and embedder.contract == self.contract:
            spec = embedder.spec
        bundle = str(embedder.bundle.path) if embedder.bundle else self.bundle
        return replace(self, spec=spec, model=embedder.name, bundle=bundle)

    def accepts_source_contract(self, contract: Contract) -> bool:
        """Return whether `contract` is accepted, or was migrated to this vector by truncation."""
        if contract.dimension in self.source_dimensions:
            contract = replace(contract, dimension=self.contract.dimension)
        return contract in self.accepted_contracts

    def is_derivable_from(self, source: NamedVector) -> bool:
        """Return whether this vector can be computed from the stored values of `source`, without a model."""
        has_enough_precision = self.storage.bytes_per_value <= source.storage.bytes_per_value
        return source.contract.can_truncate_to(self.contract) and has_enough_precision

    def inherit_certificates(self, source: NamedVector) -> Self:
        """Return a copy with the certificates and the source dimensions of the vector that it is derived from."""
        certificates = {}
        for certificate in source.certificates.values():
            contract = replace(certificate.contract, dimension=self.contract.dimension)
            certificates[contract.fingerprint] = replace(certificate, contract=contract)

        dimensions = {*self.source_dimensions, *source.source_dimensions, source.contract.dimension}
        dimensions.discard(self.contract.dimension)
        return replace(self, certificates=certificates, source_dimensions=tuple(sorted(dimensions)))

    def get_probe_dtype(self, contract: Contract) -> str:
        """Return the dtype of the probes for the purpose of verifying an embedder with `contract`.

        A certified contract is held to the looser threshold of its own dtype and the pinned contract's dtype.
        """
        return Dtype.FLOAT32 if contract == self.contract else self.contract.dtype

    def get_certificate_key(self, fingerprint: str) -> str:
        """Return the metadata key of this vector's certificate for `fingerprint`."""
        return f"{_CERTIFICATE_KEY_PREFIX} {self.name} {fingerprint}"

    def get_certificate_metadata(self) -> dict[str, JsonObject]:
        """Return the stored form of the certificates, by metadata key."""
        return {
            self.get_certificate_key(fingerprint): certificate.to_json()
            for fingerprint, certificate in self.certificates.items()
        }

    def to_json(self) -> JsonObject:
        """Return the stored form, without the certificates, which have metadata keys of their own."""
        data: JsonObject = {
            "name": self.name,
            "storage": self.storage.value,
            "model": self.model,
            "bundle": self.bundle,
        }
        if self.source_dimensions:
            data["source_dimensions"] = list(self.source_dimensions)
        return data | self.spec.to_json()

    @classmethod
    def from_json(cls, data: JsonObject, metadata: JsonObject) -> Self:
        """Parse the stored form, and take the vector's certificates from the index's `metadata`.

        Raises:
            ValueError: If the contract, a record or a certificate does not match its hash.
        """
        named_vector = replace(
            cls.create(EmbeddingSpec.from_json(data), data["storage"]),
            name=data["name"],
            model=data["model"],
            bundle=data["bundle"],
            source_dimensions=tuple(data.get("source_dimensions", ())),
        )
        return replace(named_vector, certificates=named_vector._parse_certificates(metadata))

    def _parse_certificates(self, metadata: JsonObject) -> dict[str, Certificate]:
        certificates = {}
        for key, value in metadata.items():
            fingerprint = key[-_FINGERPRINT_LENGTH:]
            if key != self.get_certificate_key(fingerprint):
                continue
            certificate = Certificate.from_json(value)
            if certificate.contract.fingerprint != fingerprint:
                raise ValueError("a certificate does not match its fingerprint")
            certificates[fingerprint] = certificate
        return certificates
