"""A bad vector from any client library is refused, and its request never reaches Qdrant."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from qdrant_client.http.exceptions import UnexpectedResponse

from helpers.applications.endpoint import run_external_endpoint
from helpers.applications.registry import APPLICATION_NAMES, CLIENT_NAMES, open_application
from helpers.applications.workload import assert_searchable, make_note
from helpers.fake_embedder import FakeEmbedder

STORED_NOTES = [make_note(number) for number in range(3)]
NEW_NOTES = [make_note(number) for number in range(3, 6)]
OTHER_TEXT = make_note(99).text

# How each library reports the status 400, or its equivalent in gRPC.
STATUS_PATTERN = r"Unexpected Response: 400|StatusCode\.INVALID_ARGUMENT|^400 "
NOT_FINITE_PATTERN = r"NaN|infinit"


class Fault(NamedTuple):
    """A bad vector, and the patterns of its refusal in a write and in a query. None: a query cannot have this fault."""

    compute_vector: Callable
    write_pattern: str
    query_pattern: str | None


def embed_text(embedder, text):
    return embedder.embed([text]).vectors[0]


def get_full_message(error):
    return error.content.decode() if isinstance(error, UnexpectedResponse) else str(error)  # str() truncates a body


def build_faults(model):
    dimension = model.contract.dimension
    other_model = FakeEmbedder("other", dimension)

    def replace_last_value(value, text):
        return np.append(embed_text(model, text)[:-1], value)

    return {
        "nan": Fault(partial(replace_last_value, np.nan), NOT_FINITE_PATTERN, NOT_FINITE_PATTERN),
        "infinity": Fault(partial(replace_last_value, np.inf), NOT_FINITE_PATTERN, NOT_FINITE_PATTERN),
        "zeros": Fault(lambda text: np.zeros(dimension), "zero", "zero"),
        "too short": Fault(lambda text: embed_text(model, text)[:-1], "127", "127"),
        "too long": Fault(lambda text: np.append(embed_text(model, text), 0), "129", "129"),
        "other model, tagged": Fault(partial(embed_text, other_model), "contract", "contract"),
        "other model, untagged": Fault(other_model.vector, "not the embedding of its text", "x-vecpact-fingerprint"),
        "other text, tagged": Fault(lambda text: embed_text(model, OTHER_TEXT), "another text", None),
        "other text, untagged": Fault(lambda text: model.vector(OTHER_TEXT), "not the embedding of its text", None),
    }


@pytest.fixture
def endpoint(model):
    with run_external_endpoint(partial(embed_text, model)) as endpoint:
        yield endpoint


@pytest.fixture
def application(request, proxy, collection_name, endpoint, make_settings):
    with open_application(request.param, make_settings(proxy, collection_name, endpoint.url)) as application:
        application.write_notes(STORED_NOTES)
        yield application


@pytest.fixture
def assert_refused(upstream, endpoint, model, subtests):
    """A function that sends a request once for each fault in its last vector, and once without a fault."""

    def check_request(send_request, *, is_query=False):
        for fault_name, fault in build_faults(model).items():
            pattern = fault.query_pattern if is_query else fault.write_pattern
            if pattern is None:
                continue
            with subtests.test(fault_name):
                endpoint.compute_last_vector = fault.compute_vector
                upstream.requests.clear()
                with pytest.raises(Exception, match=STATUS_PATTERN) as error:
                    send_request()
                assert re.search(f"vecpact: .*({pattern})", get_full_message(error.value))
                assert upstream.list_vector_requests() == []

        endpoint.compute_last_vector = None
        upstream.requests.clear()
        send_request()
        assert len(upstream.list_vector_requests()) == 1

    return check_request


@pytest.mark.parametrize("application", APPLICATION_NAMES, indirect=True)
def test_write_and_search_with_a_bad_vector_are_refused(application, assert_refused):
    assert_refused(lambda: application.write_notes(NEW_NOTES))
    assert_refused(lambda: assert_searchable(application, NEW_NOTES[-1]), is_query=True)


@pytest.mark.parametrize("application", CLIENT_NAMES, indirect=True)
def test_batch_update_with_a_bad_vector_is_refused(application, assert_refused):
    assert_refused(lambda: application.upsert_in_batch(NEW_NOTES))
    assert_refused(lambda: application.update_vectors_in_batch(STORED_NOTES))


@pytest.mark.parametrize("application", CLIENT_NAMES, indirect=True)
def test_nested_prefetch_and_query_batch_with_a_bad_vector_are_refused(application, assert_refused):
    texts = [note.text for note in STORED_NOTES]
    assert_refused(lambda: application.search_with_prefetches(texts), is_query=True)
    assert_refused(lambda: application.search_in_batch(texts), is_query=True)
