"""The seven fields that determine how a vector is computed, and their SHA-256 fingerprint."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject

NORMALIZATION = "truncate-then-l2-v1"
CONTRACT_FIELDS = (
    "model_revision",
    "processor_revision",
    "runtime_revision",
    "dtype",
    "dimension",
    "normalization",
    "prompt_policy",
)
SHORT_FINGERPRINT_LENGTH = 12


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` as canonical JSON. Stored fingerprints depend on every detail of this encoding."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def compute_revision(value: object) -> str:
    """Return the hash of a JSON value in the form that a contract field has."""
    return f"sha256:{hash_json(value)}"


@dataclass(frozen=True)
class Contract:
    """Everything that determines the vector of a text. Only vectors of one contract are comparable.

    Attributes:
        model_revision: Identifies the architecture, its settings and the weights.
        processor_revision: Identifies the tokenizer, the token limit and the pooling.
        runtime_revision: The inference library, its device and its version, such as "onnxruntime-cpu-1.32". For a
            model that embeds media, "+" and the media runtime follow.
        dtype: The precision of the computation. A quantized dtype ends with a hash of its calibration.
        dimension: The number of values in a vector.
        normalization: The method that truncates and normalizes a vector.
        prompt_policy: Identifies the prompts for queries and documents.

    Raises:
        InputError: If `dimension` is not a positive int, or another field is not a string or is blank.
    """

    model_revision: str
    processor_revision: str
    runtime_revision: str
    dtype: str
    dimension: int
    normalization: str
    prompt_policy: str

    def __post_init__(self) -> None:
        for name, value in self.to_json().items():
            if name == "dimension":
                if type(value) is not int or value < 1:
                    raise InputError(f"a contract's dimension must be a positive int; got {format_value(value)}")
            elif not isinstance(value, str) or not value.strip():
                raise InputError(f"a contract's {name} must be a string that is not blank; got {format_value(value)}")

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the seven fields, in hexadecimal."""
        return hash_json(self.to_json())

    @property
    def short_fingerprint(self) -> str:
        """The prefix of the fingerprint that messages show."""
        return self.fingerprint[:SHORT_FINGERPRINT_LENGTH]

    @property
    def text_runtime_revision(self) -> str:
        """The revision of the runtime that embeds text."""
        return self.runtime_revision.partition("+")[0]

    @property
    def media_runtime_revision(self) -> str:
        """The revision of the runtime that embeds media, or "" for a model that embeds only text."""
        return self.runtime_revision.partition("+")[2]

    def is_same_model(self, other: Contract) -> bool:
        """Return whether `other` differs at most in its runtime and its dtype."""
        return replace(other, runtime_revision=self.runtime_revision, dtype=self.dtype) == self

    def can_truncate_to(self, other: Contract) -> bool:
        """Return whether truncating and normalizing a vector of this contract gives a vector of `other`."""
        return other.dimension <= self.dimension and replace(other, dimension=self.dimension) == self

    def to_json(self) -> JsonObject:
        """Return the seven fields as they are hashed and stored."""
        return {
            "model_revision": self.model_revision,
            "processor_revision": self.processor_revision,
            "runtime_revision": self.runtime_revision,
            "dtype": self.dtype,
            "dimension": self.dimension,
            "normalization": self.normalization,
            "prompt_policy": self.prompt_policy,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Contract:
        """Parse the result of `to_json`. Other keys are ignored, and a missing one raises KeyError."""
        return cls(
            model_revision=data["model_revision"],
            processor_revision=data["processor_revision"],
            runtime_revision=data["runtime_revision"],
            dtype=data["dtype"],
            dimension=data["dimension"],
            normalization=data["normalization"],
            prompt_policy=data["prompt_policy"],
        )
