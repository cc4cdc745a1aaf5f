"""Errors that a user can act on. Any other exception that leaves vecpact is a bug."""

from __future__ import annotations

from collections.abc import Sequence

from vecpact.contract.diff import Difference
from vecpact.contract.redaction import format_value as format_value
from vecpact.contract.redaction import redact_secrets


class VecpactError(Exception):
    """The base class of vecpact's errors. API keys and URL credentials are removed from the message."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_secrets(message))


class InputError(VecpactError, ValueError):
    """A file, record or argument is invalid."""


class NotFoundError(InputError):
    """An index, collection or point does not exist."""


class AlreadyExistsError(InputError):
    """The name of a new index or collection is already in use."""


class UndeclaredContractError(InputError):
    """A vector has no provenance tag, cannot be verified from a text, and came without a contract.

    Attributes:
        cause: The message without the advice, to which a server adds how its own clients declare a contract.
    """

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Pass the Contract of the embedder that computed it as `contract`.")
        self.cause = cause


class ContractMismatch(VecpactError):
    """The contract of an embedder or of vectors is not the expected one.

    Attributes:
        differences: The contract fields that differ. It is empty if the other contract is unknown.
    """

    def __init__(self, message: str, differences: Sequence[Difference] = ()) -> None:
        super().__init__(message)
        self.differences = list(differences)


class InvalidVector(VecpactError, ValueError):
    """A vector has the wrong length, a value that is not a finite number or a norm of zero, or does not match its text.

    Attributes:
        cause: What is wrong, as the predicate of a sentence, such as "contains NaN at position 3".
        row: The index of the vector in the input, or None if the input as a whole is invalid.
        id: The id of the vector's document, if it is known.
    """

    def __init__(self, cause: str, row: int | None = None, id: str | None = None) -> None:
        subject = "the input" if row is None else format_row(row, id)
        super().__init__(f"{subject} {cause}. The call was refused. Fix the source of the vectors, and repeat it.")
        self.cause = cause
        self.row = row
        self.id = id

    def __reduce__(self) -> tuple[type[InvalidVector], tuple[str, int | None, str | None]]:
        return type(self), (self.cause, self.row, self.id)


class ParityError(VecpactError):
    """A model does not reproduce the reference token ids or vectors.

    Attributes:
        cause: The message without the advice.
    """

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}. {advice}" if advice else cause)
        self.cause = cause


class Refused(VecpactError):
    """A quality gate or a safety check stopped an operation before it changed anything."""


class UnavailableError(VecpactError):
    """A server did not respond, or reported a temporary failure. The same call may succeed later.

    Attributes:
        retry_after: The number of seconds that the server asked the client to wait.
    """

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverloadedError(UnavailableError):
    """The request queue of this process is full."""


def format_row(row: int, id: str | None) -> str:
    """Return how a message refers to the vector at index `row` of the input, with its document's id if it is known."""
    return f"row {row}" if id is None else f"row {row} (id {id!r})"
