import json
import traceback

import httpx2
import pytest

import vecpact
from vecpact.contract.errors import UnavailableError
from vecpact.pipeline.sdg.endpoint_llm import EndpointLanguageModel
from vecpact.pipeline.sdg.prompts import CONCEPTS_SCHEMA, CONCEPTS_TASK
from vecpact.utils import http

from helpers.chat_server import run_chat_server
from helpers.servers import Failure, run_mock_server

LLM_KEY = "llm-key-for-tests"
CONCEPTS = {"concepts": ["red fox"]}
COMPLETION = {"choices": [{"message": {"content": json.dumps(CONCEPTS)}}]}
TWO_MODELS = {"/v1/models": {"data": [{"id": "first"}, {"id": "org/second"}]}}


@pytest.fixture
def sent_requests(monkeypatch):
    requests = []
    handle_request = httpx2.HTTPTransport.handle_request

    def record_request(transport, request):
        requests.append(request)
        return handle_request(transport, request)

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", record_request)
    return requests


def generate_concepts(llm):
    return llm.generate(["Text:\nred fox"], {0: CONCEPTS_TASK}, CONCEPTS_SCHEMA)[0]


def connect_and_generate(url, request_options=None):
    return generate_concepts(EndpointLanguageModel(url, concurrency=1, request_options=request_options or {}))


@pytest.mark.parametrize(("key", "expected_header"), [("", None), (LLM_KEY, f"Bearer {LLM_KEY}")])
def test_only_the_llm_key_is_sent_and_openai_variables_are_ignored(monkeypatch, sent_requests, key, expected_header):
    monkeypatch.setenv("VECPACT_LLM_KEY", key)
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: Bearer ambient")

    with run_chat_server() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/ambient")
        connect_and_generate(url)

    assert [request.url.path for request in sent_requests] == ["/v1/models", "/v1/chat/completions"]
    for request in sent_requests:
        assert request.headers.get("authorization") == expected_header
        assert not any("ambient" in value for value in request.headers.values())


@pytest.mark.parametrize("status", [400, 401, 404])
def test_key_that_the_endpoint_repeats_is_not_in_the_traceback(monkeypatch, status):
    monkeypatch.setenv("VECPACT_LLM_KEY", LLM_KEY)

    with (
        run_mock_server(lambda body: Failure(status, f"invalid key {LLM_KEY}")) as url,
        pytest.raises(vecpact.VecpactError, match=f"answered {status}") as error,
    ):
        connect_and_generate(url)

    assert LLM_KEY not in "".join(traceback.format_exception(error.value))


def test_url_fragment_selects_one_of_several_models(sent_requests):
    with run_mock_server(lambda body: COMPLETION, TWO_MODELS) as url:
        with pytest.raises(vecpact.InputError, match="#MODEL"):
            connect_and_generate(url)
        assert connect_and_generate(f"{url}#org%2Fsecond") == CONCEPTS

    assert json.loads(sent_requests[-1].content)["model"] == "org/second"


def test_request_options_are_merged_into_the_body():
    bodies = []
    options = {"max_completion_tokens": 4096, "chat_template_kwargs": {"enable_thinking": False}}

    with run_chat_server(bodies=bodies) as url:
        connect_and_generate(url, options)

    (body,) = bodies
    assert body.keys() == {"model", "messages", "response_format", *options}
    assert {name: body[name] for name in options} == options


def test_json_schema_is_not_sent_again_after_the_endpoint_rejects_it():
    schema_usage = []

    def reject_schema(body):
        schema_usage.append("response_format" in body)
        return 400 if "response_format" in body else COMPLETION

    with run_mock_server(reject_schema) as url:
        llm = EndpointLanguageModel(url, concurrency=1, request_options={})
        assert generate_concepts(llm) == CONCEPTS
        assert generate_concepts(llm) == CONCEPTS

    assert schema_usage == [True, False, False]


def test_each_retry_sends_one_request_with_the_configured_timeout(monkeypatch, sent_requests):
    monkeypatch.setattr(http, "MIN_ATTEMPTS", 2)
    monkeypatch.setattr(http, "MODEL_RETRY_SECONDS", 0)
    monkeypatch.setenv("VECPACT_TIMEOUT", "7")

    with run_mock_server(lambda body: 503) as url, pytest.raises(UnavailableError, match="answered 503"):
        connect_and_generate(f"{url}#model")

    assert len(sent_requests) == 2
    timeouts = sent_requests[0].extensions["timeout"]
    assert timeouts["read"] == 7
    assert timeouts["connect"] == http.CONNECT_TIMEOUT_SECONDS


def test_redirect_is_not_followed(sent_requests):
    with (
        run_mock_server(lambda body: Failure(307, headers={"Location": "/v2/chat/completions"})) as url,
        pytest.raises(vecpact.VecpactError, match="answered 307"),
    ):
        connect_and_generate(f"{url}#model")

    assert len(sent_requests) == 1
