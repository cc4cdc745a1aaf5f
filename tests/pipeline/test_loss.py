import pytest
import torch
from accelerate import Accelerator
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss, MultipleNegativesRankingLoss

from vecpact.pipeline import trainable_encoder
from vecpact.pipeline.dataset import Passage
from vecpact.pipeline.loss import ContrastiveBatch, TrainingRow
from vecpact.pipeline.trainable_encoder import TrainableEncoder
from vecpact.pipeline.training_config import TrainingConfig

from helpers import tiny_models


@pytest.mark.parametrize("caches_gradients", [False, True], ids=["single_pass", "cached_gradients"])
def test_loss_and_gradients_match_sentence_transformers(embedder, checkpoint, monkeypatch, caches_gradients):
    if caches_gradients:
        monkeypatch.setattr(trainable_encoder, "MAX_ACTIVATIONS", 64 * 40)
    queries = [tiny_models.make_text(2 + number, number) for number in range(6)]
    passages = [tiny_models.make_text(3 + 9 * number, number + 7) for number in range(6)]
    rows = [TrainingRow(query, passage, [], {passage}) for query, passage in zip(queries, passages, strict=True)]
    batch = ContrastiveBatch(rows, use_in_batch_negatives=True)
    config = TrainingConfig(precision="float32", matryoshka=(8,))

    encoder = TrainableEncoder(embedder, config, Accelerator(cpu=True))
    inputs = encoder.tokenize([Passage(query) for query in queries], "query")
    inputs += encoder.tokenize([Passage(passage) for passage in passages], "document")
    loss = encoder.backward(inputs, lambda vectors: batch.compute_loss(vectors[:6], vectors[6:], config))

    reference = tiny_models.load_reference_model(checkpoint).eval()
    ranking_loss = MultipleNegativesRankingLoss(
        reference, 50, directions=("query_to_doc", "doc_to_query"), partition_mode="per_direction"
    )
    dimensions = [tiny_models.DIMENSION, 8]
    features = [reference.preprocess(queries, prompt="query: "), reference.preprocess(passages, prompt="passage: ")]
    expected_loss = MatryoshkaLoss(reference, ranking_loss, dimensions)(features, None) / len(dimensions)
    expected_loss.backward()

    assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
    for name, parameter in reference[0].named_parameters():
        if parameter.grad is not None:
            gradient = encoder.parameters[f"transformer.{name}"].grad
            torch.testing.assert_close(gradient, parameter.grad, atol=2e-4, rtol=1e-3)


def test_known_positives_are_masked_and_rows_without_a_negative_are_not_counted():
    rows = [TrainingRow("q0", "a", [], {"a", "b"})]
    for number, positive_id in enumerate("bababab", 1):
        rows.append(TrainingRow(f"q{number}", positive_id, [], {positive_id}))
    passage_vectors = torch.eye(2)

    batch = ContrastiveBatch(rows, use_in_batch_negatives=True)
    loss = batch.compute_loss(passage_vectors[batch.targets], passage_vectors, TrainingConfig())

    assert batch.passage_ids == ["a", "b"]
    assert batch.used_row_count == 7
    assert loss < 1e-6  # without the masks, it would be ln(4) / 2
