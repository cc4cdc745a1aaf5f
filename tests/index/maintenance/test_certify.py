"""Certificates, and `vecpact verify --against` as the check before a deployment."""

import shlex
from dataclasses import replace

import pytest

import vecpact
from vecpact import Document, Guard, Index, Migration
from vecpact.contract.spec import EmbeddingSpec
from vecpact.index.handle import create_handle
from vecpact.index.maintenance.certify import revoke_certificate
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.index.stores.options import CollectionOptions
from vecpact.serving.bundle import Bundle
from vecpact.serving.runtimes.registry import list_variants

from helpers import stores, tiny_models
from helpers.fake_embedder import FakeEmbedder

DOCUMENTS = [Document(str(number), tiny_models.make_text(3 + number, number)) for number in range(20)]
FLOAT32_OPTIONS = ["--runtime", "onnxruntime", "--dtype", "float32"]


@pytest.fixture(params=["openvino", "torch"])
def bfloat16_embedder(request, bundle):
    runtime = request.param
    if (runtime, "bfloat16") not in list_variants(Bundle.open(bundle), runtime):
        pytest.skip("OpenVINO computes in bfloat16 only on a CPU with AVX-512 BF16 or AMX")
    return vecpact.load(bundle, runtime, "bfloat16")


def count_accepted_contracts(index):
    return [len(named_vector.accepted_contracts) for named_vector in index.states.state.named_vectors]


@stores.parametrize_stores("directory", "server")
def test_bfloat16_index_accepts_float32_only_after_certify_and_never_other_weights(
    make_location, cli, bfloat16_embedder, bundle, other_bundle
):
    location = make_location("kb")
    with Index.create(location, bfloat16_embedder) as index:
        index.add(DOCUMENTS)
    assert "is accepted" in cli("verify", bundle, "--against", location).stdout
    cli("verify", bundle, "--against", location, *FLOAT32_OPTIONS, status=3)

    error_message = cli("search", location, "fox", *FLOAT32_OPTIONS, status=3).stderr
    _, _, suggested_arguments = error_message.rpartition("vecpact certify")
    cli("certify", *shlex.split(suggested_arguments))

    assert "is certified" in cli("verify", bundle, "--against", location, *FLOAT32_OPTIONS).stdout
    cli("ingest", location, "-", *FLOAT32_OPTIONS, input='{"id": "new", "text": "moon"}')
    assert len(cli("search", location, "moon", "-k", 30, *FLOAT32_OPTIONS, "--json").json) == 21
    cli("audit", location)

    assert "model_revision" in cli("certify", location, "--model", other_bundle, *FLOAT32_OPTIONS, status=3).stderr
    cli("certify", location, "--dim", 16, *FLOAT32_OPTIONS, status=3)

    (certificate,) = cli("certify", location, "--list", "--json").json
    assert certificate["gate"] == 0.999
    assert certificate["sampled"] == 20
    cli("certify", location, "--revoke", certificate["fingerprint"][:12])
    cli("search", location, "fox", *FLOAT32_OPTIONS, status=3)


@stores.all_stores
def test_other_weights_that_claim_the_model_revision_fail_the_probes(make_location, embedder, other, monkeypatch):
    Index.create(make_location("kb"), embedder).close()
    claimed_contract = replace(embedder.contract, runtime_revision="other-cpu-1.0")
    monkeypatch.setattr(other, "contract", claimed_contract)

    with pytest.raises(vecpact.ParityError, match="index's probes"):
        vecpact.certify(make_location("kb"), other)


@stores.all_stores
def test_certify_checks_stored_vectors_and_only_a_derived_vector_inherits_the_certificate(make_location):
    location = make_location("kb")
    float32_embedder = FakeEmbedder("a")
    float16_embedder = FakeEmbedder("a", dtype="float16")
    inaccurate_embedder = FakeEmbedder("a", dtype="bfloat16", blind=True)

    Index.create(location, float32_embedder).close()
    with pytest.raises(vecpact.Refused, match="no probes and no texts"):
        vecpact.certify(location, float16_embedder)

    with Index.open(location, float32_embedder) as index:
        index.add(DOCUMENTS)
    with pytest.raises(vecpact.ParityError, match="stored vectors"):
        vecpact.certify(location, inaccurate_embedder)
    vecpact.certify(location, float16_embedder)

    with Index.open(location, float16_embedder) as index:
        assert Migration(index).run(storage="float16").derived == 20
        assert count_accepted_contracts(index) == [2, 2]

        Migration(index).finish()
        Migration(index).run(FakeEmbedder("b"))
        assert count_accepted_contracts(index) == [2, 1]


@stores.collection_stores
def test_open_client_is_refused_after_its_certificate_is_revoked(make_location, embedder, bundle):
    Index.create(make_location("kb"), embedder).close()
    torch_embedder = vecpact.load(bundle, "torch", "float32")
    vecpact.certify(make_location("kb"), torch_embedder)
    guard = Guard.attach(make_location.client, make_location.collection("kb"), torch_embedder)

    revoke_certificate(make_location("kb"), torch_embedder.contract.fingerprint)
    guard.states.refresh()

    with pytest.raises(vecpact.ContractMismatch, match="vecpact certify"):
        guard.documents(["hi"])


def test_index_overrides_an_automatic_runtime_but_not_an_explicit_one(bundle, tmp_path):
    torch_embedder = vecpact.load(bundle, "torch", "float32")
    Index.create(tmp_path / "kb", torch_embedder).close()

    with Index.open(tmp_path / "kb", vecpact.load(bundle)) as index:
        assert index.embedder.contract == torch_embedder.contract
    with pytest.raises(vecpact.ContractMismatch, match="vecpact certify"):
        Index.open(tmp_path / "kb", vecpact.load(bundle, "onnxruntime"))


def test_gpu_index_is_verified_and_opened_on_a_host_without_a_gpu(cli, embedder, bundle, other_bundle, monkeypatch):
    monkeypatch.setattr("vecpact.serving.devices.detect_gpu", lambda: None)
    gpu_contract = replace(embedder.contract, runtime_revision="tensorrt-cuda-11.1", dtype="bfloat16")
    gpu_spec = EmbeddingSpec(gpu_contract, embedder.spec.records, embedder.spec.probes)
    named_vector = replace(NamedVector.create(gpu_spec), bundle=str(bundle))
    create_handle("kb", IndexState(named_vector), CollectionOptions()).close()

    assert "cannot run tensorrt-cuda-11.1" in cli("verify", bundle, "--against", "kb", status=3).stderr
    result = cli("verify", bundle, "--against", "kb", "--runtime", "tensorrt", "--json").json
    assert result["variants"] == []
    assert f"not run: the vectors of all {len(gpu_spec.probes)} probes" in result["notes"][0]
    cli("verify", other_bundle, "--against", "kb", "--runtime", "tensorrt", status=3)

    cli("certify", "kb", *FLOAT32_OPTIONS)
    cli("ingest", "kb", "-", input='{"id": "a", "text": "moon"}')  # selects the certified runtime automatically
