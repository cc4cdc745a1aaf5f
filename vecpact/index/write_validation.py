"""Validation of the vectors that a client writes, in two steps: first without a model, then with one if necessary.

A row is accepted on the first evidence that it has: its provenance tag, else a new embedding of its text, else the
contract that the caller declares. The steps need only an index state, so every front end to a collection shares them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.errors import ContractMismatch, InputError, InvalidVector
from vecpact.contract.fingerprint import Contract
from vecpact.contract.provenance import MEDIA_TEXT_ID, compute_text_ids, derive_vectors
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import Vectors, compute_row_cosines
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.index.validation import (
    VectorsByName,
    build_index_mismatch_error,
    can_derive_from_contract,
    list_writable_roles,
)
from vecpact.index.vector_rows import RequestRows, RowGroup, RowPlaceholder
from vecpact.serving.embedder import Embedder
from vecpact.serving.preprocessing import encode_text

EMBED_TEXT = RowPlaceholder.EMBED_TEXT

# Returns a verified embedder whose contract the named vector accepts, or None if no such model is available.
FindEmbedder = Callable[[NamedVector], Embedder | None]


@dataclass(frozen=True)
class ValidatedWrite:
    """The vectors to store for a write.

    Attributes:
        point_vectors: For each row, its unit vectors by name. The active vector is always present, and the inactive
            one if it could be derived or embedded.
        embedded_count: The number of texts that were embedded, summed over the models.
        truncated_count: The number of texts that exceeded the token limit, for the model that truncated the most.
    """

    point_vectors: list[VectorsByName]
    embedded_count: int = 0
    truncated_count: int = 0


def plan_write(
    state: IndexState,
    location: str,
    vectors: object,
    *,
    texts: Sequence[str] | None = None,
    titles: Sequence[str] | None = None,
    contract: Contract | None = None,
    ids: Sequence[str] | None = None,
    must_fit_float32: bool = True,
) -> WritePlan:
    """Run the checks of a write that need no model.

    Args:
        state: The index state.
        location: The location of the index, for error messages.
        vectors: A matrix, or a list of rows that may differ in length. A row that is `EMBED_TEXT` has no vector yet.
        texts: The text that is stored with each row, or "" for a row without one.
        titles: The title that is embedded with each text, or "".
        contract: The contract that the caller declares for the rows without a provenance tag.
        ids: The id of each row, for error messages.
        must_fit_float32: Refuse a value that is infinite in float32, such as 1e39, instead of normalizing its row.

    Returns:
        The plan, which is valid only for the named vectors and the accepted contracts of `state`.

    Raises:
        InvalidVector: If a row has the wrong length, is not finite, is all zeros or is a query's vector.
        ContractMismatch: If the index does not accept `contract` or the contract in a tag.
        UndeclaredContractError: If a row has no tag and no text, and `contract` is None.
        InputError: If `texts` or `titles` is invalid.
    """
    rows = RequestRows(state, location, vectors, contract, ids, must_fit_float32=must_fit_float32)
    return WritePlan(
        state, location, rows, _validate_texts(texts, "text", rows.count), _validate_texts(titles, "title", rows.count)
    )


class WritePlan:
    """A write that has passed the checks that need no model. Use `plan_write` to get one.

    Attributes:
        contracts: The contracts under which the client computed its rows, as far as tags and declaration show them.
    """

    def __init__(
        self, state: IndexState, location: str, rows: RequestRows, texts: Sequence[str], titles: Sequence[str]
    ) -> None:
        self._state = state
        self._location = location
        self._rows = rows
        self._texts = texts
        self._titles = titles
        self._has_text = np.array([bool(text or title) for text, title in zip(texts, titles, strict=True)], np.bool_)
        self._point_vectors: list[VectorsByName] = [{} for _ in range(rows.count)]
        self._has_vector = {name: np.zeros(rows.count, np.bool_) for name in state.vector_names}
        self._unverified_groups: list[RowGroup] = []  # to compare with new embeddings of their texts
        self.contracts = set() if rows.declared_contract is None else {rows.declared_contract}

        for index in rows.placeholder_indices:
            _check_not_empty(texts[index] + titles[index], index)
        for group in rows.groups:
            if group.contract is None:
                self._plan_untagged_rows(group)
            elif group.contract in rows.source_contracts:
                self._plan_tagged_rows(group, group.contract)
            elif not self._has_text[group.indices].all():
                rows_without_text = group.select_rows(~self._has_text[group.indices])
                raise rows.build_previous_contract_error(rows_without_text, "Use the current model, or send the text.")

    @property
    def needs_model(self) -> bool:
        """Whether `complete` embeds texts, given the models. If not, it returns at once."""
        return any(len(self._find_rows_to_embed(named_vector)) for named_vector in self._state.named_vectors)

    def complete(self, find_embedder: FindEmbedder) -> ValidatedWrite:
        """Embed the texts of the rows that are unverified or lack a named vector, and return the vectors to store.

        Args:
            find_embedder: It is called only for a named vector that needs a model.

        Raises:
            InvalidVector: If a row is not the embedding of its text.
            UndeclaredContractError: If no model can verify an untagged row, and no contract was declared.
            ContractMismatch: If the active vector of a row needs a model that is not available.
            ParityError: If the model of the active vector failed its precision check.
            InputError: If the text of an `EMBED_TEXT` row is outside the model's vocabulary.
        """
        embedded_count = 0
        truncated_count = 0
        # The longer vector is first, because the other one may be derived from it.
        for named_vector in sorted(self._state.named_vectors, key=lambda vector: -vector.contract.dimension):
            indices = self._find_rows_to_embed(named_vector)
            embedder = self._select_embedder(find_embedder, named_vector) if len(indices) else None
            if embedder is not None:
                embedded_count += len(indices)
                truncated_count = max(truncated_count, self._embed_rows(embedder, indices))

        for group in self._unverified_groups:
            self._verify_rows(group)
        self._check_active_vectors()
        return ValidatedWrite(self._point_vectors, embedded_count, truncated_count)

    def _plan_untagged_rows(self, group: RowGroup) -> None:
        if not any(contract.dimension == group.dimension for contract in self._rows.source_contracts):
            raise self._rows.build_length_error(group)

        has_text = self._has_text[group.indices]
        if not has_text.all():
            rows_without_text = group.select_rows(~has_text)
            self._accept_rows(rows_without_text, self._rows.get_declared_contract(rows_without_text))
        if has_text.any():
            self._unverified_groups.append(group.select_rows(has_text))

    def _plan_tagged_rows(self, group: RowGroup, contract: Contract) -> None:
        self.contracts.add(contract)
        named_vector = self._list_derivable_vectors(contract)[0]
        if group.role not in list_writable_roles(named_vector):
            cause = "was embedded as a query, as its provenance tag shows, but a stored vector must be a document's"
            raise self._rows.build_row_error(cause, group.indices[0])

        self._has_text[group.indices[group.text_ids == MEDIA_TEXT_ID]] = False  # the text only describes the media
        is_accepted = ~self._has_text[group.indices]
        if not is_accepted.all():
            is_accepted |= group.text_ids == compute_text_ids(*self._get_texts_and_titles(group.indices))

        if is_accepted.any():
            self._accept_rows(group.select_rows(is_accepted), contract)
        if not is_accepted.all():
            self._unverified_groups.append(group.select_rows(~is_accepted))

    def _accept_rows(self, group: RowGroup, contract: Contract) -> None:
        """Take the client's vectors, and refuse those whose active vector can be neither derived nor embedded."""
        self._store_vectors(group.indices, group.vectors, contract)
        if not (self._has_vector[self._state.active.name] | self._has_text)[group.indices].all():
            raise build_index_mismatch_error(self._state, EmbeddingSpec(contract), self._location)

    def _store_vectors(self, indices: NDArray[np.intp], vectors: Vectors, contract: Contract) -> None:
        """Give the rows at `indices` each named vector that can be derived from `vectors`."""
        for named_vector in self._list_derivable_vectors(contract):
            try:
                derived_vectors = derive_vectors(vectors, [contract], named_vector.contract.dimension)
            except InvalidVector as error:
                raise self._rows.build_row_error(error.cause, indices[error.row or 0]) from None
            for index, vector in zip(indices.tolist(), derived_vectors, strict=True):
                self._point_vectors[index].setdefault(named_vector.name, vector)
            self._has_vector[named_vector.name][indices] = True

    def _list_derivable_vectors(self, contract: Contract) -> list[NamedVector]:
        return [vector for vector in self._state.named_vectors if can_derive_from_contract(vector, contract)]

    def _get_texts_and_titles(self, indices: NDArray[np.intp]) -> tuple[list[str], list[str]]:
        index_list = indices.tolist()
        return [self._texts[index] for index in index_list], [self._titles[index] for index in index_list]

    def _find_rows_to_embed(self, named_vector: NamedVector) -> NDArray[np.intp]:
        return np.flatnonzero(self._has_text & ~self._has_vector[named_vector.name])

    def _select_embedder(self, find_embedder: FindEmbedder, named_vector: NamedVector) -> Embedder | None:
        embedder = find_embedder(named_vector)
        if embedder is not None and named_vector is self._state.active:
            embedder.check_precision()
        return None if embedder is None or embedder.precision_failure else embedder

    def _embed_rows(self, embedder: Embedder, indices: NDArray[np.intp]) -> int:
        """Embed and store the texts at `indices`, and return the number that were truncated."""
        check_vocabulary(embedder, {index: self._texts[index] for index in self._rows.placeholder_indices})
        texts, titles = self._get_texts_and_titles(indices)
        embeddings = embedder.embed(texts, "document", titles)
        self._store_vectors(indices, embeddings.vectors, embeddings.contract)
        return embeddings.truncated

    def _verify_rows(self, group: RowGroup) -> None:
        """Compare the client's vectors with the new embeddings, which stay in their place if they are similar."""
        cosines_by_name = self._compute_cosines(group)
        is_similar = np.zeros(len(group.indices), np.bool_)
        for named_vector in self._state.named_vectors:
            if named_vector.name in cosines_by_name:
                is_similar |= cosines_by_name[named_vector.name] >= self._state.get_min_cosine(named_vector)
        if is_similar.all():
            return

        failed_rows = group.select_rows(~is_similar)
        if group.contract is None and not self._was_declared_model_compared(cosines_by_name):
            self._accept_rows(failed_rows, self._rows.get_declared_contract(failed_rows))
            return

        position = int(is_similar.argmin())
        cosine = max((float(cosines[position]) for cosines in cosines_by_name.values()), default=None)
        raise self._rows.build_row_error(_describe_dissimilar_row(group, cosine), group.indices[position])

    def _compute_cosines(self, group: RowGroup) -> dict[str, NDArray[np.float64]]:
        """Return the similarity of each row to its new embedding, for each embedded vector that its length fits."""
        cosines_by_name = {}
        for named_vector in self._state.named_vectors:
            dimension = named_vector.contract.dimension
            has_matching_length = group.dimension in (dimension, *named_vector.source_dimensions)
            if has_matching_length and self._has_vector[named_vector.name][group.indices[0]]:
                new_vectors = np.stack([self._point_vectors[index][named_vector.name] for index in group.indices])
                cosines_by_name[named_vector.name] = compute_row_cosines(new_vectors, group.vectors[:, :dimension])
        return cosines_by_name

    def _was_declared_model_compared(self, cosines_by_name: Mapping[str, NDArray[np.float64]]) -> bool:
        """Return whether the comparison used the model of the declared contract, or any model if none is declared."""
        contract = self._rows.declared_contract
        if contract is None:
            return bool(cosines_by_name)
        return any(vector.name in cosines_by_name for vector in self._list_derivable_vectors(contract))

    def _check_active_vectors(self) -> None:
        active = self._state.active
        has_active_vector = self._has_vector[active.name]
        if not has_active_vector.all():
            raise ContractMismatch(
                f"the text of {self._rows.format_row(has_active_vector.argmin())} must be embedded under contract "
                f"{active.contract.short_fingerprint}, which is active in {self._location}, but no such model is "
                f"loaded. Give this client {active.model or 'that model'}, or send vectors that it computed."
            )


def check_texts(embedder: Embedder, texts: Sequence[str]) -> None:
    """Raise InputError for a text whose vector would be meaningless, and whose point would later block a migration."""
    for index, text in enumerate(_validate_texts(texts, "text", len(texts))):
        _check_not_empty(text, index)
    check_vocabulary(embedder, dict(enumerate(texts)))


def check_vocabulary(embedder: Embedder, text_by_index: Mapping[int, str]) -> None:
    """Raise InputError if a text is mostly outside the vocabulary of `embedder`."""
    if reason_by_position := embedder.preprocessor.find_unknown_texts(list(text_by_index.values())):
        position = min(reason_by_position)
        raise InputError(f"text {list(text_by_index)[position]} is refused: {reason_by_position[position]}.")


def _check_not_empty(text: str, index: int) -> None:
    if not text.strip():
        raise InputError(f"text {index} is empty. Omit its point, or store the point without this vector.")


def _validate_texts(texts: Sequence[str] | None, name: str, row_count: int) -> Sequence[str]:
    if texts is None:
        return [""] * row_count
    if isinstance(texts, str):
        raise InputError(f"{name}s is one string, but it must be a list, such as [{name}]")
    if len(texts) != row_count:
        raise InputError(f"{name}s has {len(texts)} items for {row_count} vectors. Pass one {name} for each vector.")
    for index, text in enumerate(texts):
        encode_text(text, f"{name} {index}")
    return texts


def _describe_dissimilar_row(group: RowGroup, cosine: float | None) -> str:
    if group.contract is not None:
        return "was computed from another text than the one that is stored with it, as its provenance tag shows"
    return (
        f"is not the embedding of its text: its cosine similarity to a new embedding is {cosine:.4f}, so it comes from "
        "another model, another prompt or another text"
    )
