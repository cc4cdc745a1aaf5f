"""An index stores or compares a vector only if it is valid and was computed under an accepted contract."""

from dataclasses import replace

import numpy as np
import pytest

import vecpact
from vecpact import Document, Index
from vecpact.index.handle import find_state

from helpers import stores, tiny_models

pytestmark = stores.all_stores

CONTRACT_FIELDS = (
    "model_revision",
    "processor_revision",
    "runtime_revision",
    "dtype",
    "dimension",
    "normalization",
    "prompt_policy",
)


@pytest.fixture
def contract_only_index(make_location, contract):
    with Index.create(make_location("kb"), contract) as index:
        yield index


def change_field(contract, field):
    new_value = 4 if field == "dimension" else "another"
    return replace(contract, **{field: new_value})


@pytest.mark.parametrize("is_populated", [False, True], ids=["empty", "populated"])
@pytest.mark.parametrize("field", CONTRACT_FIELDS)
def test_contract_that_differs_in_one_field_is_refused_on_write_and_on_search(
    contract_only_index, contract, field, is_populated
):
    if is_populated:
        contract_only_index.add_vectors(["a"], [[1, 0, 0]], contract=contract)
    other_contract = change_field(contract, field)
    vector = [1] * other_contract.dimension

    with pytest.raises(vecpact.ContractMismatch, match=field) as write_error:
        contract_only_index.add_vectors(["b"], [vector], contract=other_contract)
    with pytest.raises(vecpact.ContractMismatch, match=field) as search_error:
        contract_only_index.search_vector(vector, contract=other_contract)

    assert [difference.field for difference in write_error.value.differences] == [field]
    assert [difference.field for difference in search_error.value.differences] == [field]
    assert contract_only_index.count() == int(is_populated)


@pytest.mark.parametrize("field", [field for field in CONTRACT_FIELDS if field != "normalization"])
def test_embedder_that_differs_in_one_field_is_refused(make_location, embedder, field):
    other_contract = change_field(embedder.contract, field)
    Index.create(make_location("kb"), other_contract).close()

    with pytest.raises(vecpact.ContractMismatch, match=field):
        Index.open(make_location("kb"), embedder)

    with Index.open(make_location("kb")) as index:  # The failed call has released its lock.
        assert index.contract == other_contract


def test_unknown_normalization_creates_no_index(make_location, contract):
    with pytest.raises(vecpact.InputError, match="unknown normalization"):
        Index.create(make_location("kb"), replace(contract, normalization="none"))
    assert find_state(make_location("kb")) is None


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0])
def test_one_invalid_row_refuses_the_entire_call(contract_only_index, contract, value):
    with pytest.raises(vecpact.InvalidVector, match=r"row 1 \(id 'b'\)"):
        contract_only_index.add_vectors(["a", "b"], [[1, 0, 0], [value, 0, 0]], contract=contract)
    with pytest.raises(vecpact.InvalidVector):
        contract_only_index.search_vector([value, 0, 0], contract=contract)
    assert contract_only_index.count() == 0


@pytest.mark.parametrize("scale", [1e30, 1e39, 1e-30])
def test_rows_of_extreme_magnitude_are_normalized_correctly(contract_only_index, contract, scale):
    row = np.array([3, 0, 4]) * scale
    contract_only_index.add_vectors(["a"], [row], contract=contract)

    np.testing.assert_allclose(stores.read_chunks(contract_only_index)[0].vector, [0.6, 0, 0.8], atol=1e-6)
    assert contract_only_index.search_vector(row, contract=contract)[0].score == pytest.approx(1)


def test_invalid_embedding_stops_the_ingest_and_names_the_document(index, embedder, monkeypatch):
    def compute_zero_vectors(batch, **options):
        return np.zeros((len(batch["input_ids"]), tiny_models.DIMENSION))

    monkeypatch.setattr(embedder.backend.runtime, "run", compute_zero_vectors)

    with pytest.raises(vecpact.InvalidVector, match="id 'a'"):
        index.add([Document("a", "red fox")])
    assert index.count() == 0


def test_contract_only_index_records_the_probes_of_its_first_embedder(make_location, embedder):
    with Index.create(make_location("kb"), embedder.contract) as index:
        assert not index.states.state.active.spec.probes

    Index.open(make_location("kb"), embedder).close()

    with Index.open(make_location("kb")) as index:
        recorded_probes = index.states.state.active.spec.probes
    assert [probe.token_ids for probe in recorded_probes] == [probe.token_ids for probe in embedder.spec.probes]
