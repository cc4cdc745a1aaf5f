"""The front model, which clients call: texts in, vectors and their fingerprint out.

Triton merges only requests of equal shape, so it can batch texts but not their token ids. This model receives a batch
of requests as text, and calls the encoder model once for all of them.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

from vecpact.contract.errors import InputError, VecpactError, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import ROLES, Role
from vecpact.contract.provenance import compute_text_ids, normalize_and_tag
from vecpact.contract.vectors import Vectors
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.loading import create_local_embedder
from vecpact.serving.parity import verify_parity
from vecpact.serving.preprocessing import TokenizedText, encode_text
from vecpact.triton_models.encoder_runtime import EncoderRuntime
from vecpact.triton_models.tensors import build_error_response, build_response, convert_to_arrays, make_string_column

_DESCRIBE_ROLE = "describe"  # a request with this role gets the contract and the tokenizer, and no vector


class FrontModel:
    """Tokenizes requests, has the encoder model embed them, and validates and tags the vectors.

    Args:
        directory: The model's version directory, which contains the bundle's manifest, tokenizer and probes.
        parameters: The parameters of the model's config.
        max_batch_size: The `max_batch_size` of the model's config.
    """

    def __init__(self, directory: Path, parameters: Mapping[str, str], max_batch_size: int) -> None:
        self._bundle = Bundle.open(directory, text_only=True)
        self._parameters = parameters
        self._max_batch_size = max_batch_size
        self._embedder: Embedder | None = None

    def execute(self, requests: Sequence[triton.InferenceRequest]) -> list[triton.InferenceResponse]:
        """Return one response for each request. An invalid request does not affect the others."""
        try:
            embedder = self._get_verified_embedder()
        except VecpactError as error:
            return [build_error_response(error) for _ in requests]

        # Both are keyed by the index of the request.
        responses: dict[int, triton.InferenceResponse] = {}
        texts_by_role: dict[Role, dict[int, list[TokenizedText]]] = {role: {} for role in ROLES}
        for index, request in enumerate(requests):
            try:
                inputs = _decode_inputs(request)
                if inputs.get("role") == [_DESCRIBE_ROLE]:
                    responses[index] = _build_description_response(embedder)
                    continue
                role = _parse_role(inputs, is_role_required=embedder.preprocessor.has_role_prompts)
                texts_by_role[role][index] = embedder.preprocessor.tokenize(inputs["text"], role, inputs.get("title"))
            except InputError as error:
                responses[index] = build_error_response(error)

        for role, texts_by_request in texts_by_role.items():
            responses |= _embed_requests(embedder, role, texts_by_request)
        return [responses[index] for index in range(len(requests))]

    def _get_verified_embedder(self) -> Embedder:
        """Verify the encoder at the first request, because a model cannot call another while Triton is loading."""
        if self._embedder is None:
            runtime = EncoderRuntime(self._bundle, self._parameters, self._max_batch_size)
            embedder = create_local_embedder(self._bundle, runtime)
            if runtime.identity and runtime.identity.fingerprint != embedder.contract.fingerprint:
                raise VecpactError(
                    "the encoder model has a different bundle than the front model. Write the repository again."
                )
            verify_parity(embedder)
            self._embedder = embedder
        return self._embedder


def _decode_inputs(request: triton.InferenceRequest) -> dict[str, list[str]]:
    """Return the strings of each input by name, or raise InputError if one is not valid UTF-8."""
    inputs = {}
    for name, array in convert_to_arrays(request.inputs()).items():
        inputs[name] = [value.decode(errors="surrogateescape") for value in array.flat]
        for row_index, value in enumerate(inputs[name]):
            encode_text(value, f"{name} {row_index}")
    return inputs


def _parse_role(inputs: Mapping[str, list[str]], *, is_role_required: bool) -> Role:
    """Return the one role of a request. "passage" is a synonym for "document"."""
    if len({len(values) for values in inputs.values()}) > 1:
        raise InputError("the inputs text, role and title must have the same number of rows")

    roles = {"document" if role == "passage" else role for role in inputs.get("role", ())}
    has_titles = any(inputs.get("title", ()))
    if roles == {"document"} or (not roles and not is_role_required):
        return "document"
    if roles == {"query"} and not has_titles:
        return "query"
    raise InputError(
        f"role is {format_value(sorted(roles))}; send query or document in every row, and titles only with documents"
    )


def _embed_requests(
    embedder: Embedder, role: Role, texts_by_request: Mapping[int, Sequence[TokenizedText]]
) -> dict[int, triton.InferenceResponse]:
    """Embed the texts of all requests together, and validate the vectors of each request separately."""
    all_texts: list[TokenizedText] = []
    for texts in texts_by_request.values():
        all_texts += texts
    try:
        all_vectors = embedder.embed_tokenized(all_texts, role)
    except VecpactError as error:
        return {index: build_error_response(error) for index in texts_by_request}

    responses = {}
    start = 0
    for index, texts in texts_by_request.items():
        stop = start + len(texts)
        responses[index] = _build_embeddings_response(embedder.contract, role, texts, all_vectors[start:stop])
        start = stop
    return responses


def _build_embeddings_response(
    contract: Contract, role: Role, texts: Sequence[TokenizedText], vectors: Vectors
) -> triton.InferenceResponse:
    text_ids = compute_text_ids([text.text for text in texts], [text.title for text in texts])
    try:
        embeddings = normalize_and_tag(vectors, contract, role, text_ids)
    except VecpactError as error:
        return build_error_response(error)

    outputs = {
        "embeddings": embeddings,
        "token_count": np.array([[len(text.token_ids)] for text in texts], np.int32),
        "truncated": np.array([[text.is_truncated] for text in texts]),
        "fingerprint": make_string_column(contract.fingerprint, len(texts)),
    }
    return build_response(outputs)


def _build_description_response(embedder: Embedder) -> triton.InferenceResponse:
    description = {"model": embedder.name, **embedder.spec.to_json(), "text": embedder.preprocessor.to_json()}
    return build_response({"description": make_string_column(json.dumps(description), 1)})
