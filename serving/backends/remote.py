"""What all remote backends share: retries, request splitting, a canary probe and the fingerprint check."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np
from numpy.typing import ArrayLike

from vecpact.contract.dtypes import get_min_cosine
from vecpact.contract.errors import ContractMismatch, InputError, InvalidVector, ParityError, VecpactError
from vecpact.contract.fingerprint import SHORT_FINGERPRINT_LENGTH, Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import Probe, Role, check_vectors
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import Vectors, validate_and_normalize
from vecpact.serving.backends.base import EmbeddingBackend, ListContracts
from vecpact.serving.batching import BatchLimits
from vecpact.serving.preprocessing import TextPreprocessor, TokenizedText
from vecpact.utils.http import call_model_with_retries

DEFAULT_MAX_BATCH_SIZE = 127  # 128 with the canary probe
_MAX_BATCH_TOKENS = 8192
_PROBE_ATTEMPTS = 3  # a server's rounding varies with its batches, so one response can miss the threshold by chance
_NORM_TOLERANCE = 0.01
_SUCCESSES_BEFORE_INCREASE = 32


@dataclass(frozen=True)
class RemoteResponse:
    """The response to one request.

    Attributes:
        rows: The vectors as the server sent them, before any validation.
        contract: The contract under which the server computed them.
    """

    rows: Sequence[ArrayLike] | Vectors
    contract: Contract


class AdaptiveBatchSize:
    """The number of texts in a request: reduced when a server rejects a size, and increased after many successes."""

    def __init__(self, maximum: int) -> None:
        self.value = maximum
        self._maximum = maximum
        self._success_count = 0

    def record_rejection(self, text_count: int) -> None:
        """Limit requests to half of a size that the server rejected."""
        self.value = min(self.value, (text_count + 1) // 2)
        self._success_count = 0

    def record_success(self) -> None:
        """Count a successful request, and double the limit after enough of them."""
        self._success_count += 1
        if self._success_count >= _SUCCESSES_BEFORE_INCREASE:
            self.value = min(self._maximum, 2 * self.value)
            self._success_count = 0


class RemoteBackend(EmbeddingBackend):
    """A model on a server. A subclass implements `send_request` for its protocol.

    Args:
        url: The endpoint, for messages.
        model_name: The name under which the server offers the model.
        spec: What the server is expected to serve, before any truncation by this client.
        preprocessor: The model's preprocessor.
        max_batch_size: The maximum number of texts in a request, without the canary probe.
        canary_roles: The roles whose requests include a canary probe: a text whose vector is known. The default
            suits vecpact's own servers, which also send a fingerprint; the vector of a query is never stored.
    """

    max_concurrent_batches = 4

    def __init__(
        self,
        url: str,
        model_name: str,
        spec: EmbeddingSpec,
        preprocessor: TextPreprocessor,
        *,
        max_batch_size: int = DEFAULT_MAX_BATCH_SIZE,
        canary_roles: Sequence[Role] = ("document",),
    ) -> None:
        self.url = url
        self.model_name = model_name
        self.spec = spec
        self.preprocessor = preprocessor
        self.batch_limits = BatchLimits(_MAX_BATCH_TOKENS, max_batch_size)
        self._canary_roles = canary_roles
        self._batch_size = AdaptiveBatchSize(max_batch_size)
        self._worst_norm = 1.0  # of the norms seen so far, the furthest from 1
        self._list_accepted_contracts: ListContracts = lambda refresh: ()

    @abstractmethod
    def send_request(self, texts: Sequence[TokenizedText], role: Role) -> RemoteResponse:
        """Send one request, without retries.

        Raises:
            UnavailableError: If a retry may succeed.
            InputError: If the server rejected the content or the size of the request.
        """

    @override
    def embed_batch(self, texts: Sequence[TokenizedText], role: Role, *, low_latency: bool = False) -> Vectors:
        return self._embed_with_splitting(texts, role)

    @override
    def check_available(self) -> None:
        self.send_request(self.preprocessor.tokenize(["a"], "query"), "query")

    @override
    def get_notes(self) -> list[str]:
        if abs(self._worst_norm - 1) <= _NORM_TOLERANCE:
            return []
        return [f"the endpoint does not normalize its vectors (one had norm {self._worst_norm:.3g}), so vecpact does"]

    @override
    def with_accepted_contracts(self, list_contracts: ListContracts) -> EmbeddingBackend:
        backend = copy.copy(self)  # the copy shares this backend's connections
        backend._list_accepted_contracts = list_contracts
        return backend

    def _check_fingerprint(self, fingerprint: object) -> Contract:
        """Return the contract that a response names: the original, or another runtime's that the index accepts."""
        original = self.spec.contract
        if fingerprint == original.fingerprint:
            return original

        for refresh in (False, True):
            for accepted in self._list_accepted_contracts(refresh):
                contract = replace(accepted, dimension=original.dimension)
                if contract.fingerprint == fingerprint and contract.is_same_model(original):
                    return contract
        raise ContractMismatch(
            f"{self.url} now answers with contract {str(fingerprint)[:SHORT_FINGERPRINT_LENGTH]}, but it had "
            f"{original.short_fingerprint} when this client connected. The response was discarded. Restore the model. "
            f"If only its runtime or dtype changed, certify it with `vecpact certify INDEX --model {self.url}`."
        )

    def _embed_with_splitting(self, texts: Sequence[TokenizedText], role: Role) -> Vectors:
        """Halve a rejected request until it has one text, because servers report their size limits in many ways."""
        was_rejected = False
        if len(texts) <= self._batch_size.value:
            try:
                vectors = self._embed_with_canary_retries(texts, role)
            except InputError:
                if len(texts) == 1:
                    raise
                was_rejected = True
            else:
                self._batch_size.record_success()
                return vectors

        middle = (len(texts) + 1) // 2
        first_half = self._embed_with_splitting(texts[:middle], role)
        second_half = self._embed_with_splitting(texts[middle:], role)
        if was_rejected:  # both halves were accepted, so the cause was the size and not one of the texts
            self._batch_size.record_rejection(len(texts))
        return np.concatenate([first_half, second_half])

    def _embed_with_canary_retries(self, texts: Sequence[TokenizedText], role: Role) -> Vectors:
        """Discard a response whose canary probe is below the threshold, and repeat the request."""
        for _ in range(_PROBE_ATTEMPTS - 1):
            with suppress(ParityError):
                return self._embed_with_canary(texts, role)
        return self._embed_with_canary(texts, role)

    def _embed_with_canary(self, texts: Sequence[TokenizedText], role: Role) -> Vectors:
        canary_probes = self._select_canary_probes(role)
        request_texts = [*texts, *self.preprocessor.tokenize([probe.text for probe in canary_probes], role)]
        response = call_model_with_retries(partial(self.send_request, request_texts, role))

        vectors = self._validate_response(response, len(request_texts))
        if canary_probes:
            dtype = min(response.contract.dtype, self.spec.contract.dtype, key=get_min_cosine)
            check_vectors(canary_probes, vectors[len(texts) :], dtype)

        norm = float(np.linalg.norm(np.asarray(response.rows[0])))
        if abs(norm - 1) > abs(self._worst_norm - 1):
            self._worst_norm = norm
        return vectors[: len(texts)]

    def _select_canary_probes(self, role: Role) -> list[Probe]:
        """Return the role's second short probe, or no probe. The first one is only a single letter."""
        if role not in self._canary_roles:
            return []
        return [probe for probe in self.spec.short_probes if probe.role == role][1:2]

    def _validate_response(self, response: RemoteResponse, text_count: int) -> Vectors:
        if len(response.rows) != text_count:
            cause = f"has {len(response.rows)} vectors for {text_count} texts"
        else:
            try:
                return validate_and_normalize(response.rows, self.spec.contract.dimension)
            except InvalidVector as error:  # its row index refers to a batch that the caller never saw
                cause = error.cause
        raise InvalidVector(f"got a response from {self.url} that {cause}")


def parse_server_description(
    url: str, spec_json: JsonObject, preprocessor_json: object
) -> tuple[EmbeddingSpec, TextPreprocessor]:
    """Parse the spec and the preprocessor that a vecpact server or a Triton front model sends.

    Raises:
        VecpactError: If either is invalid.
    """
    try:
        if not isinstance(preprocessor_json, dict):
            raise TypeError("the tokenizer is missing")
        return EmbeddingSpec.from_json(spec_json), TextPreprocessor.from_json(preprocessor_json)
    except Exception as error:  # the tokenizer's parser raises the base class
        raise VecpactError(f"{url} sent a damaged contract ({error}). Restart or upgrade that server.") from error
