"""Parsing of the vectors that a client sends: numeric checks, then grouping by the origin that their tags state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.errors import ContractMismatch, InvalidVector, UndeclaredContractError, format_row
from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import ROLES, Role
from vecpact.contract.provenance import TagIds, compute_source_id, read_tags
from vecpact.contract.vectors import Vectors, convert_to_sequence, validate_and_normalize
from vecpact.index.state import IndexState
from vecpact.index.validation import check_source_contract, list_source_contracts


class RowPlaceholder(Enum):
    """What a write may have in place of a vector."""

    EMBED_TEXT = "embed the text of this row"


@dataclass(frozen=True)
class RowGroup:
    """Normalized rows of a request that have the same length, and the same contract and role in their tags.

    Attributes:
        indices: The index of each row in the request, in ascending order.
        vectors: The rows.
        contract: The contract that the tags state, or None for rows without a tag.
        role: The role that the tags state. It is meaningless without a tag.
        text_ids: The text id of each tag. They are meaningless without a tag.
    """

    indices: NDArray[np.intp]
    vectors: Vectors
    contract: Contract | None
    role: Role
    text_ids: TagIds

    @property
    def dimension(self) -> int:
        """The length of each row."""
        return int(self.vectors.shape[1])

    def select_rows(self, mask: NDArray[np.bool_]) -> RowGroup:
        """Return the group of the rows for which `mask` is true."""
        if mask.all():
            return self
        return replace(self, indices=self.indices[mask], vectors=self.vectors[mask], text_ids=self.text_ids[mask])


class RequestRows:
    """The validated rows of one write or query.

    Args:
        state: The index state.
        location: The location of the index, for error messages.
        vectors: A matrix, or a list of rows that may differ in length.
        declared_contract: The contract that the caller declares for the rows without a tag, if any.
        ids: The id of each row, for error messages.
        must_fit_float32: Refuse a value that is infinite in float32, such as 1e39, instead of normalizing its row.

    Attributes:
        count: The number of rows.
        groups: The rows that have a vector. The contract of a group is a source contract or a previous contract.
        placeholder_indices: The indices of the rows that are a `RowPlaceholder`.

    Raises:
        InvalidVector: If a row has a length that the index does not know, is not finite or is all zeros.
        ContractMismatch: If the index does not accept `declared_contract`, or does not know the contract in a tag.
    """

    def __init__(
        self,
        state: IndexState,
        location: str,
        vectors: object,
        declared_contract: Contract | None,
        ids: Sequence[str] | None = None,
        *,
        must_fit_float32: bool,
    ) -> None:
        if declared_contract is not None:
            check_source_contract(state, declared_contract, location)
        rows = convert_to_sequence(vectors)
        if ids is not None and len(ids) != len(rows):
            raise InvalidVector(f"has {len(rows)} vectors for {len(ids)} ids")

        self.declared_contract = declared_contract
        self.source_contracts = list_source_contracts(state)
        self.count = len(rows)
        self.placeholder_indices: list[int] = []
        self._state = state
        self._location = location
        self._ids = ids
        self._must_fit_float32 = must_fit_float32

        self.groups: list[RowGroup] = []
        for length, indices in self._group_by_length(rows).items():
            self.groups += self._group_by_tag(np.array(indices, np.intp), self._normalize_group(rows, indices, length))

    def get_declared_contract(self, group: RowGroup) -> Contract:
        """Return the declared contract for untagged rows that nothing else can verify.

        Raises:
            UndeclaredContractError: If the caller declared no contract.
            InvalidVector: If the rows do not have its dimension.
        """
        if self.declared_contract is None:
            raise UndeclaredContractError(
                f"{self.format_row(group.indices[0])} has no provenance tag, no text that a model could embed to "
                "verify it, and no declared contract"
            )
        if group.dimension != self.declared_contract.dimension:
            raise self.build_length_error(group)
        return self.declared_contract

    def format_row(self, index: int | np.intp) -> str:
        """Return how a message refers to the row at `index`."""
        return format_row(int(index), self._get_id(index))

    def build_row_error(self, cause: str, index: int | np.intp) -> InvalidVector:
        """Build the error for the row at `index`."""
        return InvalidVector(cause, int(index), self._get_id(index))

    def build_length_error(self, group: RowGroup) -> InvalidVector:
        """Build the error for rows that do not have the dimension of the declared or the active contract."""
        cause = f"has {group.dimension} values, but the contract's dimension is {self._get_expected_dimension()}"
        return self.build_row_error(cause, group.indices[0])

    def build_previous_contract_error(self, group: RowGroup, advice: str) -> ContractMismatch:
        """Build the error for rows whose tags state a contract that a migration has replaced."""
        return ContractMismatch(
            f"{self.format_row(group.indices[0])} is refused: its provenance tag shows that it was computed by a model "
            f"that a migration of {self._location} has replaced. {advice}"
        )

    def _get_id(self, index: int | np.intp) -> str | None:
        return None if self._ids is None else self._ids[int(index)]

    def _get_expected_dimension(self) -> int:
        return (self.declared_contract or self._state.active.contract).dimension

    def _list_known_contracts(self) -> list[Contract]:
        return [*self.source_contracts, *self._state.previous_contracts]

    def _group_by_length(self, rows: Sequence[object] | np.ndarray) -> dict[int, list[int]]:
        if isinstance(rows, np.ndarray) and rows.ndim == 2 and len(rows):
            return {rows.shape[1]: list(range(len(rows)))}

        indices_by_length: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            if isinstance(row, RowPlaceholder):
                self.placeholder_indices.append(index)
                continue
            try:
                length = len(convert_to_sequence(row, index))
            except InvalidVector as error:
                raise self.build_row_error(error.cause, index) from None
            indices_by_length.setdefault(length, []).append(index)
        return indices_by_length

    def _normalize_group(self, rows: Sequence[object] | np.ndarray, indices: list[int], length: int) -> Vectors:
        is_known_length = any(contract.dimension == length for contract in self._list_known_contracts())
        dimension = length if is_known_length else self._get_expected_dimension()
        group_rows = rows if len(indices) == len(rows) else [rows[index] for index in indices]
        try:
            return validate_and_normalize(group_rows, dimension, must_fit_float32=self._must_fit_float32)
        except InvalidVector as error:
            raise self.build_row_error(error.cause, indices[error.row or 0]) from None

    def _group_by_tag(self, indices: NDArray[np.intp], vectors: Vectors) -> Iterator[RowGroup]:
        tags = read_tags(vectors)
        all_rows = RowGroup(indices, vectors, None, "document", tags.text_ids)
        if not tags.is_present.all():
            yield all_rows.select_rows(~tags.is_present)

        origin_by_source_id: dict[int, tuple[Contract, Role]] = {}
        for contract in self._list_known_contracts():
            if contract.dimension == all_rows.dimension:
                origin_by_source_id |= {compute_source_id(contract, role): (contract, role) for role in ROLES}

        for source_id in set(tags.source_ids[tags.is_present].tolist()):
            group = all_rows.select_rows(tags.is_present & (tags.source_ids == source_id))
            if source_id not in origin_by_source_id:
                raise self._build_foreign_tag_error(group)
            contract, role = origin_by_source_id[source_id]
            yield replace(group, contract=contract, role=role)

    def _build_foreign_tag_error(self, group: RowGroup) -> ContractMismatch:
        active = self._state.active
        return ContractMismatch(
            f"{self.format_row(group.indices[0])} is refused: its provenance tag shows that it was computed under a "
            f"contract that {self._location} does not accept. Compute it with {active.model or 'the model'} under "
            f"contract {active.contract.short_fingerprint}. If only the runtime or the dtype differs, `vecpact "
            "certify` can admit the other contract."
        )


def normalize_rows(vectors: object, dimension: int, ids: Sequence[str] | None = None) -> Vectors:
    """Run only the numeric checks on a client's vectors, in which a value that overflows float32 is invalid too."""
    return validate_and_normalize(vectors, dimension, ids, must_fit_float32=True)
