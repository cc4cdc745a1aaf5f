"""The validation that Guard, Index, the server and the proxy share, on index states that no store holds."""

from dataclasses import replace

import numpy as np
import pytest

from vecpact import ContractMismatch, InputError, InvalidVector, ParityError
from vecpact.contract.errors import UndeclaredContractError
from vecpact.contract.provenance import compute_source_id, compute_text_ids, normalize_and_tag, write_tags
from vecpact.contract.records import ModelRecord, PromptPolicy, Records
from vecpact.index.certificate import Certificate
from vecpact.index.named_vector import NamedVector
from vecpact.index.previous_models import PreviousModel
from vecpact.index.query_validation import validate_query
from vecpact.index.state import IndexState, Phase
from vecpact.index.validation import find_contract
from vecpact.index.write_validation import EMBED_TEXT, plan_write

from helpers.fake_embedder import FakeEmbedder, make_sentence
from helpers.tags import assert_tagged, assert_untagged, remove_tags

OLD = FakeEmbedder("old", 256)
NEW = FakeEmbedder("new", 256)
LONGER = FakeEmbedder("longer", 384)
SHORT = OLD.truncate(128)
TEXTS = [make_sentence(number) for number in range(3)]
IDS = ["a", "b", "c"]


def make_state(active, inactive=None, phase=Phase.IDLE):
    return IndexState(make_named_vector(active), inactive=inactive and make_named_vector(inactive), phase=phase)


def make_named_vector(embedder):
    named_vector = NamedVector.create(embedder)
    return named_vector.inherit_certificates(NamedVector.create(OLD)) if embedder is SHORT else named_vector


def embed_texts(embedder, role="document"):
    return embedder.embed(TEXTS, role).vectors


def complete_plan(plan, *embedders):
    embedder_by_contract = {embedder.contract: embedder for embedder in embedders}
    return plan.complete(lambda named_vector: embedder_by_contract.get(named_vector.contract))


def complete_without_model(plan):
    assert not plan.needs_model
    return plan.complete(lambda named_vector: pytest.fail("a model was requested"))


def get_vectors(result, embedder):
    return np.stack([vectors[NamedVector.create(embedder).name] for vectors in result.point_vectors])


STATE = make_state(OLD)


@pytest.mark.parametrize("texts", [None, TEXTS, [TEXTS[0], "", TEXTS[2]]], ids=["none", "all", "some"])
@pytest.mark.parametrize("convert", [np.asarray, np.float64, list, np.ndarray.tolist])
def test_tagged_rows_are_accepted_bit_for_bit_without_a_model_or_a_contract(texts, convert):
    vectors = embed_texts(OLD)

    result = complete_without_model(plan_write(STATE, "kb", convert(vectors), texts=texts))

    assert get_vectors(result, OLD).tobytes() == vectors.tobytes()


def test_title_is_part_of_the_tagged_text():
    titles = ["one", "", "three"]
    vectors = OLD.embed(TEXTS, titles=titles).vectors

    complete_without_model(plan_write(STATE, "kb", vectors, texts=TEXTS, titles=titles))
    with pytest.raises(InvalidVector, match="row 0 was computed from another text"):
        complete_plan(plan_write(STATE, "kb", vectors, texts=TEXTS), OLD)


def test_media_vector_is_accepted_with_any_description():
    vectors = normalize_and_tag(embed_texts(OLD), OLD.contract, "document", compute_text_ids([None] * 3))

    complete_without_model(plan_write(STATE, "kb", vectors, texts=["a photo"] * 3))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([np.nan] * 256, "contains NaN"),
        ([np.inf] * 256, "contains infinity"),
        ([1e39] + [0] * 255, "infinity in float32"),
        ([0] * 256, "is all zeros"),
        ([1] * 255, "has 255 values, but the contract's dimension is 256"),
        ([], "has 0 values"),
        ([True] * 256, "not a real number"),
        (None, "not a list or array"),
    ],
)
def test_invalid_row_is_named_before_any_model_runs(row, cause):
    rows = [EMBED_TEXT, embed_texts(OLD)[1], row]
    with pytest.raises(InvalidVector, match=rf"row 2 \(id 'c'\) .*{cause}"):
        plan_write(STATE, "kb", rows, texts=TEXTS, contract=OLD.contract, ids=IDS)
    with pytest.raises(InvalidVector, match=f"row 1 .*{cause}"):
        validate_query(STATE, "kb", rows[1:], contract=OLD.contract)


@pytest.mark.parametrize("contract", [None, OLD.contract], ids=["undeclared", "declared"])
def test_tag_of_another_contract_is_refused_whatever_is_declared(contract):
    rows = [embed_texts(OLD)[0], embed_texts(NEW)[1]]
    with pytest.raises(ContractMismatch, match="row 1 is refused: its provenance tag"):
        plan_write(STATE, "kb", rows, texts=TEXTS[:2], contract=contract)
    with pytest.raises(ContractMismatch, match="row 1 is refused: its provenance tag"):
        validate_query(STATE, "kb", rows, contract=contract)


def test_wrong_declaration_is_refused_although_the_tags_are_valid():
    with pytest.raises(ContractMismatch, match="model_revision"):
        plan_write(STATE, "kb", embed_texts(OLD), contract=NEW.contract)


def test_tag_of_a_certified_contract_is_accepted():
    certified = FakeEmbedder("old", 256, dtype="float16")
    certificate = Certificate(
        certified.contract, min_cosine=0.999, probe_cosine=1, stored_cosine=1, sample_size=1, date="2027-01-01"
    )
    state = IndexState(replace(STATE.active, certificates={certified.contract.fingerprint: certificate}))

    plan = plan_write(state, "kb", embed_texts(certified), texts=TEXTS)

    assert plan.contracts == {certified.contract}
    assert_tagged(get_vectors(complete_without_model(plan), OLD), certified.contract, TEXTS)


@pytest.mark.parametrize("query_prompt", [None, "query: ", ""], ids=["unknown", "different", "equal"])
def test_query_vector_is_stored_only_if_the_prompts_are_equal(query_prompt):
    state = STATE
    if query_prompt is not None:
        prompts = PromptPolicy.from_prompts(query_prompt, "")
        records = Records(ModelRecord("bert", {}, "weights", []), OLD.preprocessor.processor, prompts)
        state = IndexState(NamedVector.create(replace(OLD.spec, records=records)))
    vectors = embed_texts(OLD, "query")

    if query_prompt == "":
        complete_without_model(plan_write(state, "kb", vectors, texts=TEXTS))
    else:
        with pytest.raises(InvalidVector, match="embedded as a query"):
            plan_write(state, "kb", vectors, texts=TEXTS)


@pytest.mark.parametrize("embedders", [[OLD], []], ids=["model", "no-model"])
def test_tagged_row_with_the_wrong_text_is_refused(embedders):
    plan = plan_write(STATE, "kb", embed_texts(OLD), texts=[*TEXTS[:2], "other"], contract=OLD.contract, ids=IDS)

    with pytest.raises(InvalidVector, match=r"row 2 \(id 'c'\) was computed from another text"):
        complete_plan(plan, *embedders)


def test_tagged_row_whose_text_differs_only_for_the_tag_is_embedded_again():
    texts = [TEXTS[0].replace(" ", "\n"), *TEXTS[1:]]

    result = complete_plan(plan_write(STATE, "kb", embed_texts(OLD), texts=texts), OLD)

    assert result.embedded_count == 1
    assert_tagged(get_vectors(result, OLD), OLD.contract, texts)


def test_untagged_rows_with_texts_are_replaced_by_tagged_ones():
    plan = plan_write(STATE, "kb", 3 * embed_texts(OLD), texts=TEXTS)

    assert plan.needs_model
    assert_tagged(get_vectors(complete_plan(plan, OLD), OLD), OLD.contract, TEXTS)


@pytest.mark.parametrize("contract", [None, OLD.contract], ids=["undeclared", "declared"])
def test_untagged_row_of_another_model_is_refused(contract):
    vectors = remove_tags([embed_texts(OLD)[0], embed_texts(NEW)[1]])

    with pytest.raises(InvalidVector, match="row 1 is not the embedding of its text"):
        complete_plan(plan_write(STATE, "kb", vectors, texts=TEXTS[:2], contract=contract), OLD)


@pytest.mark.parametrize(("text_field", "is_accepted"), [(None, False), ("text", True)])
def test_comparison_uses_the_threshold_of_the_index(text_field, is_accepted):
    vectors = embed_texts(OLD) + 0.03 * embed_texts(NEW)  # a cosine similarity of about 0.9995
    plan = plan_write(replace(STATE, text_field=text_field), "kb", vectors, texts=TEXTS)

    if is_accepted:
        assert complete_plan(plan, OLD).embedded_count == 3
    else:
        with pytest.raises(InvalidVector, match=r"cosine similarity to a new embedding is 0\.999"):
            complete_plan(plan, OLD)


@pytest.mark.parametrize("texts", [None, TEXTS], ids=["no-text", "no-model"])
def test_unverifiable_rows_need_a_declared_contract_and_get_no_tag(texts):
    vectors = 2 * remove_tags(embed_texts(OLD))
    with pytest.raises(UndeclaredContractError, match="row 0 has no provenance tag"):
        complete_plan(plan_write(STATE, "kb", vectors, texts=texts))

    stored_vectors = get_vectors(
        complete_plan(plan_write(STATE, "kb", vectors, texts=texts, contract=OLD.contract)), OLD
    )

    np.testing.assert_allclose(stored_vectors, embed_texts(OLD), atol=1e-5)
    assert_untagged(stored_vectors)


def test_placeholder_rows_are_embedded_and_truncation_is_counted():
    texts = [TEXTS[0], make_sentence(1, length=300)]

    result = complete_plan(plan_write(STATE, "kb", [embed_texts(OLD)[0], EMBED_TEXT], texts=texts), OLD)

    assert (result.embedded_count, result.truncated_count) == (1, 1)
    assert_tagged(get_vectors(result, OLD), OLD.contract, texts)


def test_placeholder_row_needs_a_meaningful_text_and_a_model(embedder):
    with pytest.raises(InputError, match="text 1 is empty"):
        plan_write(STATE, "kb", [EMBED_TEXT] * 2, texts=["fox", " "])
    with pytest.raises(ContractMismatch, match="no such model is loaded"):
        complete_plan(plan_write(STATE, "kb", [EMBED_TEXT], texts=["fox"]))

    rows = [embedder.embed(["fox"]).vectors[0], EMBED_TEXT]
    with pytest.raises(InputError, match=r"text 1 is refused.*vocabulary"):
        complete_plan(plan_write(make_state(embedder), "kb", rows, texts=["fox", "поиск документов"]), embedder)


@pytest.mark.parametrize(("texts", "message"), [("abc", "one string"), (["a"], "1 items for 3"), ([1] * 3, "a string")])
def test_invalid_texts_are_refused(texts, message):
    with pytest.raises(InputError, match=message):
        plan_write(STATE, "kb", embed_texts(OLD), texts=texts)


def test_model_that_failed_its_precision_check_writes_nothing():
    failed_embedder = FakeEmbedder("old", 256)
    failed_embedder.precision_failure = "bfloat16 is too inaccurate"
    with pytest.raises(ParityError):
        complete_plan(plan_write(STATE, "kb", [EMBED_TEXT], texts=["fox"]), failed_embedder)

    state = make_state(NEW, OLD, Phase.CUT_OVER)
    result = complete_plan(plan_write(state, "kb", embed_texts(NEW), texts=TEXTS), failed_embedder)
    assert list(result.point_vectors[0]) == [state.active.name]


@pytest.mark.parametrize(
    "state",
    [make_state(OLD, SHORT, Phase.BACKFILLING), make_state(SHORT, OLD, Phase.CUT_OVER), make_state(SHORT)],
    ids=["backfilling", "cut-over", "finished"],
)
def test_full_vectors_serve_each_phase_of_a_dimension_change(state):
    tagged_result = complete_without_model(plan_write(state, "kb", embed_texts(OLD), texts=TEXTS))
    untagged_vectors = remove_tags(embed_texts(OLD))
    declared_result = complete_without_model(plan_write(state, "kb", untagged_vectors, contract=OLD.contract))
    verified_result = complete_plan(plan_write(state, "kb", untagged_vectors, texts=TEXTS), OLD, SHORT)

    for result in (tagged_result, declared_result, verified_result):
        assert result.point_vectors[0].keys() == set(state.vector_names)
        np.testing.assert_allclose(get_vectors(result, SHORT), embed_texts(SHORT), atol=1e-4)
    assert_tagged(get_vectors(tagged_result, SHORT), SHORT.contract, TEXTS)
    assert_untagged(get_vectors(declared_result, SHORT))
    assert verified_result.embedded_count == 3
    assert find_contract(state, OLD.contract.fingerprint) == OLD.contract
    assert find_contract(state, NEW.contract.fingerprint) is None


@pytest.mark.parametrize("phase", [Phase.BACKFILLING, Phase.CUT_OVER, Phase.ROLLED_BACK])
@pytest.mark.parametrize("new", [NEW, LONGER], ids=["same-dimension", "longer"])
def test_rows_of_both_models_get_both_vectors_during_a_model_change(phase, new):
    rows = [embed_texts(OLD)[0], embed_texts(new)[1], remove_tags(embed_texts(new))[2]]

    result = complete_plan(plan_write(make_state(OLD, new, phase), "kb", rows, texts=TEXTS), OLD, new)

    assert result.embedded_count == 4
    for embedder in (OLD, new):
        assert_tagged(get_vectors(result, embedder), embedder.contract, TEXTS)


def test_only_the_active_vector_is_required():
    state = make_state(NEW, OLD, Phase.CUT_OVER)

    result = complete_plan(plan_write(state, "kb", embed_texts(NEW), texts=TEXTS))

    assert list(result.point_vectors[0]) == [state.active.name]
    with pytest.raises(ContractMismatch, match="inactive vector"):
        plan_write(state, "kb", embed_texts(OLD))
    with pytest.raises(ContractMismatch, match="no such model is loaded"):
        complete_plan(plan_write(state, "kb", embed_texts(OLD), texts=TEXTS), OLD)


def test_declaration_covers_only_the_rows_that_no_model_recognizes():
    state = make_state(NEW, OLD, Phase.CUT_OVER)
    vectors = remove_tags([embed_texts(OLD)[0], embed_texts(NEW)[1]])

    result = complete_plan(plan_write(state, "kb", vectors, texts=TEXTS[:2], contract=OLD.contract), NEW)

    assert [len(point_vectors) for point_vectors in result.point_vectors] == [2, 1]
    assert_tagged(get_vectors(result, NEW), NEW.contract, TEXTS[:2])


@pytest.mark.parametrize("new", [NEW, LONGER], ids=["same-dimension", "longer"])
def test_vector_of_a_replaced_model_is_only_written_by_its_text(new):
    state = replace(make_state(new), previous_models=(PreviousModel(OLD.contract, "old"),))

    result = complete_plan(plan_write(state, "kb", embed_texts(OLD), texts=TEXTS), new)

    assert_tagged(get_vectors(result, new), new.contract, TEXTS)
    with pytest.raises(ContractMismatch, match=r"row 1 .* has replaced"):
        plan_write(state, "kb", embed_texts(OLD), texts=[TEXTS[0], "", TEXTS[2]])
    with pytest.raises(ContractMismatch, match="has replaced"):
        validate_query(state, "kb", embed_texts(OLD, "query"))
    with pytest.raises(InvalidVector):
        complete_plan(plan_write(state, "kb", remove_tags(embed_texts(OLD)), texts=TEXTS), new)


def test_empty_write_needs_nothing():
    for vectors in ([], np.empty((0, 256))):
        assert complete_without_model(plan_write(STATE, "kb", vectors)).point_vectors == []


@pytest.mark.parametrize("role", ["query", "document"])
@pytest.mark.parametrize(
    ("state", "source", "target"),
    [
        (make_state(NEW, OLD, Phase.CUT_OVER), OLD, OLD),
        (make_state(NEW, OLD, Phase.CUT_OVER), NEW, NEW),
        (make_state(OLD, SHORT, Phase.BACKFILLING), OLD, OLD),
        (make_state(SHORT, OLD, Phase.FINISHING), OLD, SHORT),
    ],
)
@pytest.mark.parametrize("row_count", [1, 3])
def test_tag_selects_the_named_vector_of_a_query(state, source, target, role, row_count):
    query = validate_query(state, "kb", embed_texts(source, role)[:row_count], contract=state.active.contract)

    assert query.named_vector.contract == target.contract
    np.testing.assert_allclose(query.vectors, embed_texts(target, role)[:row_count], atol=1e-6)


def test_untagged_query_needs_a_declared_contract_of_its_dimension():
    state = make_state(LONGER, OLD, Phase.CUT_OVER)
    vectors = remove_tags(embed_texts(OLD))

    assert validate_query(state, "kb", vectors, contract=OLD.contract).named_vector is state.inactive
    with pytest.raises(UndeclaredContractError):
        validate_query(state, "kb", vectors)
    with pytest.raises(InvalidVector, match="has 256 values, but the contract's dimension is 384"):
        validate_query(state, "kb", vectors, contract=LONGER.contract)


def test_incomplete_vector_is_not_searched():
    with pytest.raises(ContractMismatch, match="inactive vector"):
        validate_query(make_state(OLD, NEW, Phase.BACKFILLING), "kb", embed_texts(NEW, "query")[:1])


def test_single_query_row_gets_every_check():
    vectors = embed_texts(OLD, "query")[:1]
    with pytest.raises(ContractMismatch, match="model_revision"):
        validate_query(STATE, "kb", vectors, contract=NEW.contract)
    with pytest.raises(ContractMismatch, match="provenance tag"):
        validate_query(make_state(NEW), "kb", vectors)
    with pytest.raises(UndeclaredContractError):
        validate_query(STATE, "kb", remove_tags(vectors))

    source_id = compute_source_id(OLD.contract, "query")
    with pytest.raises(InvalidVector, match="NaN"):
        validate_query(STATE, "kb", write_tags(np.full_like(vectors, np.nan), source_id, compute_text_ids(["a"])))


def test_rows_of_one_query_share_a_named_vector():
    rows = [embed_texts(OLD)[0], embed_texts(SHORT)[1]]

    query = validate_query(make_state(SHORT, OLD, Phase.CUT_OVER), "kb", rows)

    np.testing.assert_allclose(query.vectors, embed_texts(SHORT)[:2], atol=1e-6)
    with pytest.raises(ContractMismatch, match="both models"):
        validate_query(make_state(NEW, OLD, Phase.CUT_OVER), "kb", [embed_texts(OLD)[0], embed_texts(NEW)[1]])
