import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import vecpact
from vecpact.pipeline import training_loop
from vecpact.pipeline.dataset import Passage
from vecpact.pipeline.trainable_encoder import TrainableEncoder

from helpers import tiny_models

SHORT_RUN = {
    "steps": 6,
    "batch_size": 16,
    "negatives": 2,
    "learning_rate": 1e-3,
    "precision": "float32",
    "save_every": 2,
}


@pytest.fixture(scope="module")
def uninterrupted_result(prepared_directory, embedder):
    return vecpact.train(prepared_directory, embedder, prepared_directory.with_name("uninterrupted"), **SHORT_RUN)


def embed_sample_text(checkpoint):
    return tiny_models.compute_reference_vectors(checkpoint, ["red fox"])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_resumed_run_has_the_losses_and_weights_of_an_uninterrupted_run(
    prepared_directory, embedder, uninterrupted_result, tmp_path, monkeypatch
):
    backward = TrainableEncoder.backward
    call_count = 0

    def raise_on_fourth_call(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 4:
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(TrainableEncoder, "backward", raise_on_fourth_call)
    with pytest.raises(KeyboardInterrupt):
        vecpact.train(prepared_directory, embedder, tmp_path, **SHORT_RUN)
    result = vecpact.train(prepared_directory, embedder, tmp_path, **SHORT_RUN)

    assert call_count == 8  # steps 1 to 4, and steps 3 to 6 from the checkpoint
    assert result.losses == pytest.approx(uninterrupted_result.losses, rel=1e-5)
    np.testing.assert_allclose(
        embed_sample_text(result.checkpoint), embed_sample_text(uninterrupted_result.checkpoint), atol=1e-4
    )
    with pytest.raises(vecpact.InputError, match=r"other inputs \(steps\)"):
        vecpact.train(prepared_directory, embedder, tmp_path, **SHORT_RUN | {"steps": 7})


def test_two_processes_have_the_losses_of_one(prepared_directory, bundle, uninterrupted_result, tmp_path, monkeypatch):
    _, loopback_interface = socket.if_nameindex()[0]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback_interface)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command += ["-m", "vecpact", "train", prepared_directory, "--model", bundle, "-o", tmp_path, "--json"]
    for name, value in SHORT_RUN.items():
        command += [f"--{name.replace('_', '-')}", value]

    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout[process.stdout.index("{") :])
    assert result["losses"] == pytest.approx(uninterrupted_result.losses, rel=1e-3)


def test_best_weights_are_saved_instead_of_the_last(prepared_directory, embedder, tmp_path, monkeypatch):
    scores = [0.1, 0.9, 0.5]
    vectors_by_validation = []

    def get_next_score(encoder, dataset):
        vectors_by_validation.append(encoder.embed(encoder.tokenize([Passage("red fox")], "query")).numpy())
        return scores.pop(0)

    monkeypatch.setattr(training_loop, "compute_validation_ndcg", get_next_score)
    result = vecpact.train(prepared_directory, embedder, tmp_path, **SHORT_RUN)

    assert result.best_step == 4
    saved_vectors = tiny_models.compute_reference_vectors(result.checkpoint, ["red fox"], "query: ")
    np.testing.assert_allclose(saved_vectors, vectors_by_validation[1], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"lora": 4, "steps": 60}, {"precision": "bfloat16"}, {"preset": "nvidia"}, {"preset": "fireworks"}],
    ids=str,
)
def test_each_configuration_lowers_the_loss_and_saves_a_standard_checkpoint(
    prepared_directory, embedder, checkpoint, tmp_path, options
):
    options = {"steps": 24, "learning_rate": 3e-3} | options

    result = vecpact.train(prepared_directory, embedder, tmp_path, **options)

    assert np.mean(result.losses[-4:]) < 0.9 * np.mean(result.losses[:4])
    saved_model = tiny_models.load_reference_model(result.checkpoint)
    assert saved_model.prompts["query"] == "query: "
    assert saved_model.prompts["document"] == "passage: "
    assert saved_model.state_dict().keys() == tiny_models.load_reference_model(checkpoint).state_dict().keys()
    assert tiny_models.compute_min_cosine(embed_sample_text(checkpoint), embed_sample_text(result.checkpoint)) < 0.999


@pytest.mark.parametrize(
    ("total_steps", "completed_steps", "expected_fractions"),
    [
        (1, 0, [1]),
        (4, 0, [1, 0.75, 0.5, 0.25]),
        (11, 0, [0.5, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
        (11, 8, [0.3, 0.2, 0.1]),
    ],
)
def test_learning_rate_warms_up_and_decays_without_reaching_zero(total_steps, completed_steps, expected_fractions):
    peak_learning_rate = 0.01
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    scheduler = training_loop.create_scheduler(optimizer, peak_learning_rate, total_steps, completed_steps)

    fractions = []
    for _ in range(completed_steps, total_steps):
        fractions.append(optimizer.param_groups[0]["lr"] / peak_learning_rate)
        optimizer.step()
        scheduler.step()

    assert fractions == pytest.approx(expected_fractions)


def test_zero_epochs_are_refused(prepared_directory, embedder, tmp_path):
    with pytest.raises(vecpact.InputError, match="`epochs` is 0"):
        vecpact.train(prepared_directory, embedder, tmp_path / "tuned", epochs=0)
