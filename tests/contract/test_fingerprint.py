import hashlib
from dataclasses import FrozenInstanceError, fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vecpact import Contract, ContractMismatch, InputError
from vecpact.contract.fingerprint import CONTRACT_FIELDS
from vecpact.contract.records import ModelRecord, ProcessorRecord, PromptPolicy, Records
from vecpact.contract.spec import EmbeddingSpec

names = st.text(min_size=1).filter(str.strip)
contracts = st.builds(Contract, names, names, names, names, st.integers(1, 8192), names, names)


def test_fingerprint_has_known_value(contract):
    assert contract.fingerprint == "84008cad2b48f1fc346d845cc269c98b473a7e1af198cf23d5ec034bcea3e924"


def test_non_ascii_text_is_hashed_as_json_escapes():
    canonical = (
        b'{"dimension":1,"dtype":"d","model_revision":"\\u00e9","normalization":"n","processor_revision":"p",'
        b'"prompt_policy":"q","runtime_revision":"r"}'
    )
    assert Contract("é", "p", "r", "d", 1, "n", "q").fingerprint == hashlib.sha256(canonical).hexdigest()


def test_every_field_is_serialized(contract):
    assert tuple(contract.to_json()) == CONTRACT_FIELDS == tuple(field.name for field in fields(Contract))


@given(contracts, contracts, st.sets(st.sampled_from(CONTRACT_FIELDS)))
def test_diff_names_exactly_the_fields_that_change_the_fingerprint(original, other, replaced_fields):
    modified = replace(original, **{name: getattr(other, name) for name in replaced_fields})
    changed_fields = {name for name in replaced_fields if getattr(original, name) != getattr(modified, name)}
    differences = EmbeddingSpec(original).diff(EmbeddingSpec(modified))
    assert {difference.field for difference in differences} == changed_fields
    assert (original.fingerprint != modified.fingerprint) == bool(changed_fields)


@given(contracts)
def test_contract_survives_json_round_trip(contract):
    assert EmbeddingSpec.from_json(EmbeddingSpec(contract).to_json()).contract == contract


def test_moving_text_between_fields_changes_the_fingerprint(contract):
    first = replace(contract, model_revision="ab", processor_revision="c")
    second = replace(contract, model_revision="a", processor_revision="bc")
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize("value", ["", " \t", None, 0, -1, True, 3.0, b"x"])
def test_every_field_refuses_blank_and_mistyped_values(contract, value):
    for name in CONTRACT_FIELDS:
        with pytest.raises(InputError, match=name):
            replace(contract, **{name: value})


def test_contract_is_frozen(contract):
    with pytest.raises(FrozenInstanceError):
        contract.dimension = 4


def make_records(max_tokens):
    model = ModelRecord("bert", settings={}, weights_hash="sha256:0", heads=[])
    return Records(model, ProcessorRecord(max_tokens), PromptPolicy.from_prompts("", ""))


def test_mismatch_error_names_the_changed_setting(contract):
    def make_spec(max_tokens):
        return EmbeddingSpec(replace(contract, processor_revision=f"r{max_tokens}"), make_records(max_tokens))

    with pytest.raises(ContractMismatch, match="max tokens: expected 512, got 256"):
        make_spec(512).check_compatible(make_spec(256), "the index")


@pytest.mark.parametrize("record_name", ["model_revision", "processor_revision", "prompt_policy"])
def test_record_keeps_unknown_keys(record_name):
    data = make_records(512).to_json()
    data[record_name]["later_setting"] = {"enabled": True}
    assert Records.from_json(data).to_json() == data
