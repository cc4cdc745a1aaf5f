"""An HTTP client for the OpenAI embeddings protocol."""

import base64
import re
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from urllib.parse import SplitResult, unquote

import httpx2
import numpy as np
from numpy.typing import ArrayLike

from vecpact.contract.errors import InputError, UnavailableError, VecpactError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import Role
from vecpact.utils.forking import ProcessLocal
from vecpact.utils.http import (
    CONNECT_TIMEOUT_SECONDS,
    build_authorization_header,
    call_with_retries,
    is_authorization_status,
    is_invalid_input_status,
    is_retryable_status,
    parse_retry_after,
)
from vecpact.utils.settings import ENDPOINT_KEY_VARIABLE, get_request_timeout

INPUT_TYPE_BY_ROLE: dict[Role, str] = {"query": "query", "document": "passage"}
_INPUT_TOO_LARGE = re.compile(r"input.{0,40} too (large|long)", re.IGNORECASE)  # llama.cpp sends it with status 500


@dataclass(frozen=True)
class EmbeddingsResponse:
    """A response of the embeddings route.

    Attributes:
        rows: The vectors in the order of the inputs. They have not been validated.
        body: The entire response.
    """

    rows: list[ArrayLike]
    body: JsonObject


class OpenAIClient:
    """A thread-safe client for one model on one server.

    Args:
        url_parts: A URL of the form http(s)://HOST/v1[#MODEL].

    Attributes:
        url: The base URL of the API.
        model_name: The model that requests name, or "" until one is selected.
    """

    def __init__(self, url_parts: SplitResult) -> None:
        self.url = build_base_url(url_parts)
        self.model_name = unquote(url_parts.fragment)
        timeout = httpx2.Timeout(get_request_timeout(), connect=CONNECT_TIMEOUT_SECONDS)
        headers = build_authorization_header(ENDPOINT_KEY_VARIABLE)
        self._http_client = ProcessLocal(partial(httpx2.Client, base_url=self.url, headers=headers, timeout=timeout))

    def get_json(self, path: str) -> object:
        """Send a GET request with retries. Returns the parsed body, or None if the server has no such route."""
        params = {"model": self.model_name} if self.model_name else {}
        return call_with_retries(partial(self._send, "GET", path, params=params))

    def select_model(self, expected_name: str = "") -> None:
        """Set `model_name` as `select_model_name` does, unless the URL named a model."""
        if not self.model_name:
            self.model_name = select_model_name(self.get_json("models"), self.url, expected_name)

    def create_embeddings(self, inputs: list[str] | list[list[int]], options: JsonObject) -> EmbeddingsResponse:
        """Send one request to the embeddings route, without retries.

        Args:
            inputs: Texts, or rows of token ids.
            options: Further fields of the request body.

        Raises:
            UnavailableError: If a retry may succeed.
            InputError: If the server rejected the content or the size of the request.
            VecpactError: For any other failure.
        """
        body = self._send("POST", "embeddings", body={"model": self.model_name, "input": inputs, **options})
        try:
            return _parse_embeddings(body)
        except (LookupError, TypeError, ValueError) as error:
            raise VecpactError(
                f"the response of {self.url} does not follow the OpenAI API ({error!r}). Check the URL."
            ) from error

    def close(self) -> None:
        """Close the connections of this process."""
        if http_client := self._http_client.find():
            http_client.close()

    def _send(
        self, method: str, path: str, *, params: dict[str, str] | None = None, body: JsonObject | None = None
    ) -> object:
        try:
            response = self._http_client.get().request(method, path, params=params, json=body)
        except httpx2.RequestError as error:
            raise UnavailableError(
                f"{self.url} cannot be reached ({error!r}). Check the server and the URL."
            ) from error
        return read_response_body(response, self.url, ENDPOINT_KEY_VARIABLE)


def build_base_url(url_parts: SplitResult) -> str:
    """Return the URL that the API's routes are relative to. Its path defaults to /v1."""
    path = url_parts.path.rstrip("/").removesuffix("/embeddings") or "/v1"
    return f"{url_parts.scheme}://{url_parts.netloc}{path}"


def select_model_name(models_body: object, base_url: str, expected_name: str = "") -> str:
    """Return the name of the server's only model, or else `expected_name`.

    Args:
        models_body: The parsed response of the models route.
        base_url: The server, for messages.
        expected_name: The name to use if the server lists no model or several.

    Raises:
        InputError: If the server lists several models, and `expected_name` is not one of them.
    """
    entries = models_body.get("data") if isinstance(models_body, dict) else None
    names = [str(entry.get("id")) for entry in entries or () if isinstance(entry, dict)]
    if len(names) > 1 and expected_name not in names:
        raise InputError(f"{base_url} serves {format_value(names, 300)}. Name one model, as in {base_url}#MODEL")
    return names[0] if len(names) == 1 else expected_name


def read_response_body(response: httpx2.Response, base_url: str, key_variable: str) -> object:
    """Return the parsed body of a successful response, or raise the error that its status means.

    Args:
        response: The response.
        base_url: The server, for messages.
        key_variable: The environment variable of the key, for messages.

    Returns:
        The body, or None if it is not JSON or if the server lacks the route of a GET request.

    Raises:
        UnavailableError: If a retry may succeed.
        InputError: If the server rejected the content or the size of the request.
        VecpactError: For any other failure.
    """
    status = response.status_code
    if status == HTTPStatus.OK:
        return _parse_body(response)
    if is_authorization_status(status):  # the body may repeat the key, so it is not shown
        raise VecpactError(f"{base_url} answered {status}. Set {key_variable} to a key that it accepts.")

    details = _parse_error_details(response)
    message = f"{base_url} answered {status}: {format_value(details.get('message') or response.text, 400)}"
    if status == HTTPStatus.INTERNAL_SERVER_ERROR and _INPUT_TOO_LARGE.search(message):
        raise InputError(message)
    if is_retryable_status(status):
        raise UnavailableError(message, parse_retry_after(response.headers))
    if response.request.method == "GET" and details.get("code") != "model_not_found":
        return None
    if is_invalid_input_status(status):
        raise InputError(message)
    raise VecpactError(message)


def _parse_body(response: httpx2.Response) -> object:
    try:
        return response.json()
    except ValueError:
        return None


def _parse_error_details(response: httpx2.Response) -> JsonObject:
    body = _parse_body(response)
    details = body.get("error") if isinstance(body, dict) else None
    return details if isinstance(details, dict) else {}


def _parse_embeddings(body: object) -> EmbeddingsResponse:
    if not isinstance(body, dict):
        raise TypeError("the body is not a JSON object")
    entries = sorted(body["data"], key=lambda entry: entry["index"])
    if [entry["index"] for entry in entries] != list(range(len(entries))):
        raise ValueError("the indices do not count from 0")

    rows = []
    for entry in entries:
        row = entry["embedding"]
        rows.append(np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row)
    return EmbeddingsResponse(rows, body)
