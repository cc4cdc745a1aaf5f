"""The checks around the GPU runtimes, which run on any host, and the runtimes themselves, in tests marked `gpu`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import vecpact
from vecpact.serving import devices
from vecpact.serving.bundle import Bundle
from vecpact.serving.runtimes import tensorrt
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.registry import RUNTIMES

from helpers import tiny_models

GPU_RUNTIMES = [str(name) for name, spec in RUNTIMES.items() if spec.device is Device.CUDA]


@pytest.fixture(scope="module")
def engine_bundle(bundle, tmp_path_factory):
    path = shutil.copytree(bundle, tmp_path_factory.mktemp("engine") / "bundle")
    vecpact.build_engine(path, library="tensorrt-rtx", capabilities=[89])
    return path


@pytest.fixture
def bundle_on_fake_gpu(engine_bundle, tmp_path, monkeypatch):
    """A copy of `engine_bundle`, on a host that reports the GPU which the engine was built for."""
    monkeypatch.setattr(devices, "detect_gpu", lambda: devices.GpuInfo("RTX 4090", 89))
    return shutil.copytree(engine_bundle, tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "0.9.1"}, r"built with tensorrt-rtx 0\.9\.1, but this host has 1\.\d.*Rebuild"),
        ({"capabilities": [120]}, r"capability 120\), but this host has RTX 4090 \(89\)\. Rebuild"),
        ({"gpu": "L4"}, r"built for L4 .* this host has RTX 4090.*Rebuild"),
        ({"sha256": "0"}, r"does not match its SHA-256 hash\. Rebuild"),
    ],
)
def test_incompatible_plan_is_never_loaded(bundle_on_fake_gpu, monkeypatch, changes, message):
    trt, _ = tensorrt.load_library("tensorrt-rtx")
    monkeypatch.delattr(trt, "Runtime")
    assert tensorrt.read_plan(Bundle.open(bundle_on_fake_gpu), "tensorrt-rtx", "bfloat16")

    def edit_engine(manifest):
        manifest["engines"]["tensorrt-rtx/bfloat16"].update(changes)

    tiny_models.edit_json(bundle_on_fake_gpu / "manifest.json", edit_engine)
    with pytest.raises(vecpact.VecpactError, match=message):
        vecpact.load(bundle_on_fake_gpu, "tensorrt-rtx")


def test_new_engine_keeps_the_contract_and_is_unverified(engine_bundle, bundle):
    assert not vecpact.diff(bundle, engine_bundle, "openvino")
    engines = vecpact.info(engine_bundle, runtime="openvino")["engines"]
    assert [engine["verified"] for engine in engines] == [False]


@pytest.mark.parametrize("max_tokens", [16, 128, 384, 8192, 32768])
def test_profiles_cover_every_length(max_tokens):
    profiles = tensorrt.build_profiles(max_tokens)
    for length in {1, 9, min(129, max_tokens), max_tokens}:
        assert tensorrt.select_profile(profiles, 1, length) == 0
        selected = profiles[tensorrt.select_profile(profiles, 1000, length)]
        assert selected.max_length >= length
        batch_sizes = [profile.max_batch_size for profile in profiles if profile.max_length >= length]
        assert selected.max_batch_size == max(batch_sizes)


@pytest.mark.parametrize("runtime", ["tensorrt-rtx", "torch-cuda", "onnxruntime-cuda"])
def test_gpu_runtime_without_gpu_is_an_error(engine_bundle, monkeypatch, runtime):
    monkeypatch.setattr(devices, "detect_gpu", lambda: None)
    with pytest.raises(vecpact.VecpactError, match="needs an NVIDIA GPU"):
        vecpact.load(engine_bundle, runtime)


@pytest.mark.skipif(devices.detect_gpu() is not None, reason="it needs runtimes that fail to start CUDA")
def test_failing_gpu_is_never_reported_as_used(bundle_on_fake_gpu, monkeypatch, caplog):
    assert "-cpu-" in vecpact.load(bundle_on_fake_gpu).contract.runtime_revision
    assert "Skipping torch-cuda in bfloat16" in caplog.text
    assert "tensorrt-rtx: " in caplog.text  # the library's own message

    monkeypatch.setattr(RUNTIMES["onnxruntime-cuda"].load_class(), "check_device", lambda _: None)
    assert "CUDAExecutionProvider" not in onnxruntime.get_available_providers()
    with pytest.raises(vecpact.VecpactError, match="fell back to the CPU"):
        vecpact.load(bundle_on_fake_gpu, "onnxruntime-cuda", "float32")


def test_variant_that_the_export_did_not_run_is_measured_once(bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VECPACT_CACHE", str(tmp_path))
    caplog.set_level("INFO", "vecpact")
    for _ in range(2):
        vecpact.load(bundle, "onnxruntime", "bfloat16")
    assert caplog.text.count("checking parity") == 1


@pytest.fixture(scope="module", params=tiny_models.FAMILIES)
def checkpoint_and_bundle(request, tmp_path_factory):
    devices.require_gpu("make test-gpu")
    family = request.param
    settings = dict(tiny_models.PIPELINES.get(family, {}))
    if family in tiny_models.ROTARY:
        settings["max_tokens"] = 1100
    checkpoint = tiny_models.save_checkpoint(tmp_path_factory.mktemp(family) / "m", family, **settings)
    return checkpoint, tiny_models.export_checkpoint(checkpoint)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("runtime", GPU_RUNTIMES)
def test_gpu_runtime_matches_the_reference(checkpoint_and_bundle, runtime, dtype):
    checkpoint, bundle = checkpoint_and_bundle
    if not RUNTIMES[runtime].is_installed:
        pytest.skip(f"the extra {RUNTIMES[runtime].extra} is not installed")
    if runtime in tensorrt.LIBRARIES:
        vecpact.build_engine(bundle, dtype=dtype, library=runtime)
    texts = [*tiny_models.TEXTS, *map(tiny_models.make_text, (14, 15, 38, 700, 1200))]
    tiny_models.assert_parity(checkpoint, bundle, texts, runtimes=[runtime], dtypes=[dtype])

    embedder = vecpact.load(bundle, runtime, dtype)
    unbatched_vectors = np.concatenate([embedder.embed([text]).vectors for text in texts])
    assert tiny_models.compute_min_cosine(embedder.embed(texts).vectors, unbatched_vectors) > 0.999


@pytest.mark.gpu
def test_concurrent_queries_and_bulk_batches_get_their_own_vectors(checkpoint_and_bundle):
    checkpoint, bundle = checkpoint_and_bundle
    texts = [f"{tiny_models.make_text(number % 61, number)} {number}" for number in range(3000)]
    small_batches = [texts[start : start + 1 + start % 9] for start in range(60)]
    batches = [texts, *small_batches] * 2
    reference_vectors = tiny_models.load_reference_model(checkpoint).encode(texts, normalize_embeddings=True)
    reference_by_text = dict(zip(texts, reference_vectors, strict=True))

    embedder = vecpact.load(bundle, "torch-cuda", "bfloat16")
    with ThreadPoolExecutor(8) as pool:
        for batch, embeddings in zip(batches, pool.map(embedder.embed, batches), strict=True):
            expected = np.stack([reference_by_text[text] for text in batch])
            assert tiny_models.compute_min_cosine(expected, embeddings.vectors) > 0.999
