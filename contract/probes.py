"""Probes: texts with known token ids and vectors, which detect a change that no name or hash shows."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vecpact.contract.dtypes import get_min_cosine
from vecpact.contract.errors import ParityError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors, compute_row_cosines, validate_and_normalize

Role = Literal["query", "document"]
ROLES: tuple[Role, ...] = ("query", "document")

SHORT_TEXTS = (
    "a",
    "How does the Red Fox find food?",
    "Pay $1,234.50 by 2031-04-09",
    "Café naïve STRAẞE e\u0301",
    " tab\there\u00a0nbsp\nline  ",
    "向量检索 ベクトル 검색",
    "поиск بحث ค้นหา 🦊",
)


@dataclass(frozen=True, eq=False)
class Probe:
    """An input with its reference output.

    Attributes:
        text: The text. For a media probe, it is a data URL, which may follow a caption.
        role: The role in which the text is embedded.
        token_ids: The reference token ids. It is empty if the tokenizer is unknown.
        vector: The normalized reference vector, of shape (dimension,).
        is_long: Whether the text is too long to embed each time that an index is opened.
    """

    text: str
    role: Role
    token_ids: list[int]
    vector: Vectors
    is_long: bool

    def truncate(self, dimension: int) -> Probe:
        """Return the probe with its vector truncated to `dimension` and normalized."""
        return replace(self, vector=validate_and_normalize(self.vector[None, :dimension], dimension)[0])

    def to_json(self) -> JsonObject:
        """Return the probe as it is stored, with its vector as base64 of little-endian float32."""
        return {
            "text": self.text,
            "role": self.role,
            "ids": self.token_ids,
            "vector": base64.b64encode(self.vector.astype("<f4").tobytes()).decode(),
            "long": self.is_long,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Probe:
        """Parse the result of `to_json`."""
        vector = np.frombuffer(base64.b64decode(data["vector"]), "<f4")
        return cls(data["text"], data["role"], data["ids"], vector, data["long"])


def check_token_ids(probes: Sequence[Probe], token_ids: Sequence[list[int]]) -> None:
    """Raise ParityError unless each row of `token_ids` equals the token ids of its probe, where those are known."""
    for probe, actual in zip(probes, token_ids, strict=True):
        if probe.token_ids and actual != probe.token_ids:
            raise ParityError(
                f"the {probe.role} probe {format_value(probe.text)} gives token ids {format_value(actual)}, but the "
                f"reference has {format_value(probe.token_ids)}",
                "The tokenizer differs from the reference tokenizer. Restore its files and its library version.",
            )


def check_vectors(probes: Sequence[Probe], vectors: Vectors, dtype: str) -> None:
    """Raise ParityError unless each row of `vectors` is as similar to the vector of its probe as `dtype` requires."""
    cosines = compute_row_cosines(np.stack([probe.vector for probe in probes]), vectors)
    threshold = get_min_cosine(dtype)
    if cosines.min() < threshold:
        probe = probes[int(cosines.argmin())]
        raise ParityError(
            f"the {probe.role} probe {format_value(probe.text)} has cosine similarity {cosines.min():.6f} to its "
            f"stored vector, and the threshold for {dtype} is {threshold}",
            "The model changed although its contract did not. Restore the original model, or export it again.",
        )
