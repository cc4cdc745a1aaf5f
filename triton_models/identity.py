"""The `identity` output, with which an encoder on the Python backend reports what it has loaded."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class EncoderIdentity:
    """The runtime and the contract of an encoder model.

    Attributes:
        runtime_revision: The revision of the runtime that embeds text.
        dtype: The dtype that it computes in.
        fingerprint: The fingerprint of the encoder's contract.
    """

    runtime_revision: str
    dtype: str
    fingerprint: str

    def serialize(self) -> str:
        """Return the value of the `identity` output."""
        return f"{self.runtime_revision} {self.dtype} {self.fingerprint}"

    @classmethod
    def parse(cls, value: str) -> EncoderIdentity:
        """Parse the result of `serialize`."""
        runtime_revision, dtype, fingerprint = value.split()
        return cls(runtime_revision, dtype, fingerprint)
