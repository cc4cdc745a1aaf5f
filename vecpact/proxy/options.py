"""The settings of a proxy."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from vecpact.index.payload import PayloadSchema
from vecpact.index.text_sources import AUTO_TEXT_FIELD

DEFAULT_MAX_BODY_BYTES = 32 * 2**20  # Qdrant's own default


@dataclass(frozen=True)
class ProxyOptions:
    """What the operator of a proxy decides.

    Attributes:
        text_field: Where the payloads of a collection that is created through the proxy hold the embedded text.
        assumed_fingerprint: The contract of untagged vectors whose request declares none. It has no effect on a
            collection that does not accept it.
        allow_unguarded: Shell-style patterns for the names of collections that may hold vectors without a contract.
            A collection that has a contract is guarded whatever its name.
        max_body_bytes: The maximum size of a request after decompression.

    Raises:
        InputError: If `text_field` is malformed.
    """

    text_field: str = AUTO_TEXT_FIELD
    assumed_fingerprint: str | None = None
    allow_unguarded: tuple[str, ...] = ()
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES

    def __post_init__(self) -> None:
        PayloadSchema(self.text_field)

    def allows_unguarded(self, collection: str) -> bool:
        """Return whether a pattern of `allow_unguarded` matches this name."""
        return any(fnmatchcase(collection, pattern) for pattern in self.allow_unguarded)


DEFAULT_PROXY_OPTIONS = ProxyOptions()
