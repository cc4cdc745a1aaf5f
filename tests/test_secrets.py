"""API keys and URL credentials never appear in a message."""

import json
import traceback

import pytest

import vecpact

from helpers import servers

API_KEY = "sk-live/0123456789+abcdef"


@pytest.mark.parametrize(
    "echoed_key",
    [
        pytest.param(API_KEY, id="plain"),
        pytest.param("x" * 380 + API_KEY, id="truncated"),
        pytest.param(json.dumps(API_KEY).replace("/", r"\/"), id="json"),
    ],
)
def test_key_echoed_by_an_endpoint_is_redacted(cli, bundle, monkeypatch, echoed_key):
    monkeypatch.setenv("VECPACT_API_KEY", API_KEY)
    with servers.run_mock_server(lambda body: servers.Failure(400, f"bad token {echoed_key}")) as url:
        output = cli("info", url, "--like", bundle, status=1).output

    assert "bad token" in output
    assert "sk-live" not in output


def test_key_echoed_by_a_qdrant_server_is_redacted(monkeypatch):
    monkeypatch.setenv("QDRANT_API_KEY", API_KEY)
    pages = {"/aliases": servers.Failure(403, f"invalid api-key {API_KEY}")}
    with (
        servers.run_mock_server(lambda body: 500, pages) as url,
        pytest.raises(vecpact.VecpactError, match="invalid api-key") as error_info,
    ):
        vecpact.Index.open(url.replace("/v1", "/kb"))

    assert "sk-live" not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    "url",
    ["https://me:hunter2@127.0.0.1/model", "https://hunter2@127.0.0.1/model", "https://127.0.0.1/m?token=hunter2"],
)
def test_credentials_of_a_url_passed_as_a_path_are_redacted(cli, bundle, url):
    for command in (["export", url, "-o", "out"], ["engine", url], ["ingest", "kb", url, "--model", bundle]):
        output = cli(*command, status=1).output
        assert "127.0.0.1" in output
        assert "hunter2" not in output
