"""The sender of a request: its Qdrant credentials and the contract that it declares."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

FINGERPRINT_HEADER = "x-vecpact-fingerprint"
_CREDENTIAL_HEADERS = ("api-key", "authorization")


@dataclass(frozen=True, slots=True)
class Caller:
    """What a request's headers say about its sender.

    Attributes:
        credential_headers: The headers that Qdrant authenticates, in their original order.
        fingerprint: The fingerprint of the contract that the request declares for its untagged vectors.
    """

    credential_headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    fingerprint: str | None = None

    @classmethod
    def from_headers(cls, headers: Iterable[tuple[str, str]]) -> Self:
        """Read HTTP headers or gRPC metadata, whose names must be in lower case."""
        credential_headers = []
        fingerprint = None
        for name, value in headers:
            if name in _CREDENTIAL_HEADERS:
                credential_headers.append((name, value))
            elif name == FINGERPRINT_HEADER:
                fingerprint = value.strip()
        return cls(tuple(credential_headers), fingerprint)

    @property
    def credentials_hash(self) -> bytes:
        """A cache key for the credentials, so that no cache holds an API key."""
        return hashlib.blake2b(ascii(self.credential_headers).encode(), digest_size=32).digest()
