from collections import defaultdict

import pytest

import vecpact
from vecpact.pipeline.sdg import filters
from vecpact.pipeline.trainable_encoder import TrainableEncoder
from vecpact.serving.backends.local import LocalBackend

from helpers import tiny_models
from helpers.chat_server import run_chat_server

TRAINING = "training"


@pytest.fixture
def recorded_token_ids(monkeypatch):
    """Map (role, text) to the token ids that each consumer received: training, or a model by its revision."""
    token_ids = defaultdict(dict)
    embed_batch = LocalBackend.embed_batch
    tokenize = TrainableEncoder.tokenize

    def record_served_inputs(backend, texts, role, **options):
        model_revision = backend._bundle.records.model.revision
        for text in texts:
            token_ids[role, text.text][model_revision] = text.token_ids
        return embed_batch(backend, texts, role, **options)

    def record_training_inputs(encoder, passages, role):
        inputs = tokenize(encoder, passages, role)
        for passage, encoder_input in zip(passages, inputs, strict=True):
            token_ids[role, passage.text][TRAINING] = encoder_input.token_ids
        return inputs

    monkeypatch.setattr(LocalBackend, "embed_batch", record_served_inputs)
    monkeypatch.setattr(TrainableEncoder, "tokenize", record_training_inputs)
    return token_ids


def test_tune_produces_a_better_bundle_and_every_stage_sees_the_same_token_ids(
    cli, pairs_path, bundle, embedder, tmp_path, recorded_token_ids
):
    command = ["tune", pairs_path, "--model", bundle, "-o", "out"]
    command += ["--epochs", 25, "--learning-rate", 3e-3, "--negatives", 1]

    result = cli(*command, "--json").json
    assert result["better"] is True
    assert result["model_labelled"] is False
    tuned = vecpact.load(tmp_path / "out" / "bundle", dtype="float32")
    assert [difference.field for difference in embedder.spec.diff(tuned.spec)] == ["model_revision"]

    evaluation = cli("eval", "out/bundle", "out/data", "--baseline", bundle, "--report", "eval.html", "--json").json
    assert "Queries that got worse" in (tmp_path / "eval.html").read_text()
    ndcg_change = evaluation["comparison"]["changes"]["ndcg@10"]
    assert ndcg_change == pytest.approx(result["comparison"]["changes"]["ndcg@10"], abs=0.02)

    training_queries = [
        text for (role, text), by_consumer in recorded_token_ids.items() if role == "query" and TRAINING in by_consumer
    ]
    assert training_queries
    tuned.embed(training_queries, "query")

    # The three consumers are the base model, training and the tuned model.
    shared_inputs = {key: by_consumer for key, by_consumer in recorded_token_ids.items() if len(by_consumer) == 3}
    assert {role for role, _ in shared_inputs} == {"query", "document"}
    for by_consumer in shared_inputs.values():
        assert all(token_ids == by_consumer[TRAINING] for token_ids in by_consumer.values())

    recorded_token_ids.clear()
    assert "vecpact migrate run INDEX --model out/bundle" in cli(*command).stdout
    assert not any(TRAINING in by_consumer for by_consumer in recorded_token_ids.values())  # the rerun does not train


def test_tune_from_documents_marks_its_scores_as_model_labeled_and_exits_with_3_if_not_better(
    cli, documents_directory, bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(filters, "DUPLICATE_COSINE_THRESHOLD", 0.9999)  # a random model embeds all texts alike
    with run_chat_server() as url:
        result = cli("tune", documents_directory, "--model", bundle, "-o", "out", "--llm", url, status=3)

    # For so few generated questions, the default learning rate barely changes the model.
    base_vectors = vecpact.load(bundle, dtype="float32").embed(tiny_models.TEXTS).vectors
    tuned_vectors = vecpact.load("out/bundle", dtype="float32").embed(tiny_models.TEXTS).vectors
    assert tiny_models.compute_min_cosine(base_vectors, tuned_vectors) > 0.99999

    assert "not better" in result.stdout
    assert "model-labelled" in result.stdout
    assert "model-labelled" in (tmp_path / "out" / "report.html").read_text()
    cli("verify", "out/bundle")
