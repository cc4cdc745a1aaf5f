"""A backend for the front model of a repository that `vecpact triton` wrote, over gRPC or HTTP."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from importlib import import_module
from typing import TYPE_CHECKING, override
from urllib.parse import SplitResult

import numpy as np
from tritonclient.utils import InferenceServerException

from vecpact.contract.errors import InputError, ParityError, UnavailableError, VecpactError, format_value
from vecpact.contract.probes import Role
from vecpact.serving.backends.remote import (
    DEFAULT_MAX_BATCH_SIZE,
    RemoteBackend,
    RemoteResponse,
    parse_server_description,
)
from vecpact.serving.preprocessing import TokenizedText
from vecpact.utils.forking import GRPC_FORK_GUARD, ProcessLocal
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS, build_authorization_header, call_with_retries
from vecpact.utils.settings import ENDPOINT_KEY_VARIABLE, get_request_timeout

if TYPE_CHECKING:
    from tritonclient import grpc, http

_RETRYABLE_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "429", "502", "503", "504")
_DEFAULT_PRIORITY = 0
_HIGHEST_PRIORITY = 1


class TritonBackend(RemoteBackend):
    """A front model on a Triton server.

    Args:
        url_parts: A URL of the form triton+grpc(s)://HOST:PORT/MODEL or triton+http(s)://HOST:PORT/MODEL.

    Raises:
        InputError: If the URL names no model, or a model that is not a front model.
    """

    def __init__(self, url_parts: SplitResult) -> None:
        client = _TritonClient(url_parts)
        config = call_with_retries(client.fetch_model_config)
        if "description" not in config.output_names:
            raise InputError(f"{client.url} is not a front model from `vecpact triton`. Check the model's name.")

        max_batch_size = DEFAULT_MAX_BATCH_SIZE
        if config.max_batch_size:
            max_batch_size = max(1, min(max_batch_size, config.max_batch_size - 1))  # the canary probe takes one row
        canary_roles: list[Role] = [] if config.max_batch_size == 1 else ["document"]

        result = call_with_retries(lambda: client.infer({"text": [""], "role": ["describe"]}))
        description = json.loads(result.as_numpy("description").flat[0])
        spec, preprocessor = parse_server_description(client.url, description, description["text"])
        super().__init__(
            client.url,
            description["model"],
            spec,
            preprocessor,
            max_batch_size=max_batch_size,
            canary_roles=canary_roles,
        )
        self._client = client

    @override
    def send_request(self, texts: Sequence[TokenizedText], role: Role) -> RemoteResponse:
        columns: dict[str, list[str]] = {"text": [text.text for text in texts], "role": [role] * len(texts)}
        if any(text.title for text in texts):
            columns["title"] = [text.title for text in texts]

        result = self._client.infer(columns, _HIGHEST_PRIORITY if role == "query" else _DEFAULT_PRIORITY)
        fingerprint = result.as_numpy("fingerprint").flat[0].decode()
        return RemoteResponse(result.as_numpy("embeddings"), self._check_fingerprint(fingerprint))

    @override
    def close(self) -> None:
        self._client.close()


@dataclass(frozen=True)
class _ModelConfig:
    output_names: list[str]
    max_batch_size: int  # 0 if Triton does not batch this model


class _TritonClient:
    """Hides the differences between tritonclient's gRPC and HTTP clients, and converts their exceptions."""

    def __init__(self, url_parts: SplitResult) -> None:
        self.url = url_parts.geturl()
        self._address = url_parts.netloc
        self._model_name = url_parts.path.strip("/")
        if not self._model_name:
            raise InputError(f"{self.url} names no model. Add the model's name, as in {self.url.rstrip('/')}/embed")

        self._uses_grpc = "grpc" in url_parts.scheme
        self._uses_tls = url_parts.scheme.endswith("s")
        self._library = import_module("tritonclient.grpc" if self._uses_grpc else "tritonclient.http")
        self._thread_state = ProcessLocal(threading.local)  # an HTTP client works only in the thread that created it
        self._request_options: dict[str, object] = {"headers": build_authorization_header(ENDPOINT_KEY_VARIABLE)}
        if self._uses_grpc:
            self._request_options["client_timeout"] = get_request_timeout()

    def fetch_model_config(self) -> _ModelConfig:
        client = self._get_client()
        with self._convert_errors():
            response = client.get_model_config(self._model_name, **self._request_options)
        if self._uses_grpc:
            return _ModelConfig([output.name for output in response.config.output], response.config.max_batch_size)
        return _ModelConfig([output["name"] for output in response["output"]], response["max_batch_size"])

    def infer(
        self, columns: dict[str, list[str]], priority: int = _DEFAULT_PRIORITY
    ) -> grpc.InferResult | http.InferResult:
        inputs = []
        for name, values in columns.items():
            # The dtype is object, because numpy's own string dtypes drop a trailing NUL.
            array = np.array([[value.encode()] for value in values], object)
            inputs.append(self._library.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array))

        client = self._get_client()
        with self._convert_errors():
            return client.infer(self._model_name, inputs, priority=priority, **self._request_options)

    def close(self) -> None:
        """Close the calling thread's client. The client of another thread is closed when that thread ends."""
        thread_state = self._thread_state.get()
        if hasattr(thread_state, "client"):
            thread_state.client.close()
            del thread_state.client

    def _get_client(self) -> grpc.InferenceServerClient | http.InferenceServerClient:
        if self._uses_grpc:
            GRPC_FORK_GUARD.check()
        thread_state = self._thread_state.get()
        if not hasattr(thread_state, "client"):
            thread_state.client = self._create_client()
        return thread_state.client

    def _create_client(self) -> grpc.InferenceServerClient | http.InferenceServerClient:
        if self._uses_grpc:
            return self._library.InferenceServerClient(self._address, ssl=self._uses_tls)
        return self._library.InferenceServerClient(
            self._address,
            ssl=self._uses_tls,
            connection_timeout=CONNECT_TIMEOUT_SECONDS,
            network_timeout=get_request_timeout(),
        )

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            raise UnavailableError(
                f"{self.url} cannot be reached ({error!r}). Check the server and the URL."
            ) from error
        except InferenceServerException as error:
            # The original exception is not chained, because its text may repeat the key.
            message = f"{self.url} answered: {format_value(error.message(), 400)}"
            if str(error.status()).endswith(_RETRYABLE_STATUSES):
                raise UnavailableError(message) from None
            if "ParityError" in message:
                raise ParityError(message) from None
            raise VecpactError(message) from None
