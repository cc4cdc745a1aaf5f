"""A model name or an option that cannot apply is refused, not ignored."""

import pytest

import vecpact
from vecpact.api.indexes import load_requested_embedder
from vecpact.serving.load_options import LoadOptions


@pytest.mark.parametrize("option", ["like", "contract"])
def test_verify_of_a_local_model_refuses_endpoint_options(bundle, option):
    with pytest.raises(vecpact.InputError, match="apply only to an endpoint URL"):
        vecpact.verify(bundle, **{option: bundle})


def test_auto_is_an_ordinary_model_name(index, other_bundle, other, tmp_path, monkeypatch):
    (tmp_path / "auto").symlink_to(other_bundle)
    monkeypatch.chdir(tmp_path)

    embedder = load_requested_embedder(index.states.state, "auto", LoadOptions())

    assert embedder.contract.model_revision == other.contract.model_revision
