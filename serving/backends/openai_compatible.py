"""A backend for a third-party OpenAI-compatible endpoint. Only probes can show which model it runs."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import override

import numpy as np

from vecpact.contract.errors import InputError, ParityError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import ROLES, Probe, Role, check_vectors
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.openai_client import INPUT_TYPE_BY_ROLE, OpenAIClient
from vecpact.serving.backends.remote import RemoteBackend, RemoteResponse
from vecpact.serving.preprocessing import TextPreprocessor, TokenizedText

_MAX_BATCH_SIZE = 31  # with the canary probe, the default limit of Text Embeddings Inference
_MIN_TOKEN_LIMIT = 64  # no server truncates a shorter text
_TEST_ENDINGS = (" red fox", " old sea")
_EQUALITY_TOLERANCE = 1e-6


class InputFormat(Enum):
    """What a request contains. The formats are tried in this order."""

    PROMPTED_TEXT = auto()
    TEXT_AND_INPUT_TYPE = auto()  # the server adds the prompt
    TOKEN_IDS = auto()  # for a server whose tokenizer differs from the model's, as llama.cpp's WordPiece does


class OpenAICompatibleBackend(RemoteBackend):
    """A model on a server that sends no fingerprint, so every request includes a canary probe.

    Args:
        client: The connection to the server.
        spec: What the server is expected to serve.
        preprocessor: The model's preprocessor.
        input_format: What requests contain.
        dimension: The dimension that the embedder truncates to, at which the truncation checks compare vectors.
    """

    def __init__(
        self,
        client: OpenAIClient,
        spec: EmbeddingSpec,
        preprocessor: TextPreprocessor,
        input_format: InputFormat,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            client.url, client.model_name, spec, preprocessor, max_batch_size=_MAX_BATCH_SIZE, canary_roles=ROLES
        )
        self._client = client
        self._input_format = input_format
        self._dimension = dimension or spec.contract.dimension
        self._has_matching_token_counts = True  # in every response so far
        self._requires_matching_token_counts = False
        self._long_probes = [probe for probe in spec.probes if probe.is_long and probe.role == "document"]
        self._verified_token_count = max((len(probe.token_ids) for probe in spec.short_probes), default=0)

    def enforce_token_counts(self) -> None:
        """Require the server to count tokens as the model does, if it has done so in every response so far."""
        self._requires_matching_token_counts = self._has_matching_token_counts

    @override
    def embed_batch(self, texts: Sequence[TokenizedText], role: Role, *, low_latency: bool = False) -> Vectors:
        self._verify_no_truncation(max(texts, key=lambda text: len(text.token_ids)), role)
        return super().embed_batch(texts, role)

    @override
    def send_request(self, texts: Sequence[TokenizedText], role: Role) -> RemoteResponse:
        options = {"encoding_format": "float"}
        if self._input_format is InputFormat.TOKEN_IDS:
            response = self._client.create_embeddings([text.token_ids for text in texts], options)
            return RemoteResponse(response.rows, self.spec.contract)

        server_prompt = ""
        if self._input_format is InputFormat.TEXT_AND_INPUT_TYPE:
            server_prompt = self.preprocessor.get_prompt(role)
            options["input_type"] = INPUT_TYPE_BY_ROLE[role]

        prompted_texts = [self._build_prompted_text(text, role, server_prompt) for text in texts]
        inputs = [text.removeprefix(server_prompt) for text in prompted_texts]
        response = self._client.create_embeddings(inputs, options)
        if self.preprocessor.is_exact and self._has_matching_token_counts:
            self._check_token_count(prompted_texts, response.body)
        return RemoteResponse(response.rows, self.spec.contract)

    @override
    def close(self) -> None:
        self._client.close()

    def _build_prompted_text(self, text: TokenizedText, role: Role, server_prompt: str) -> str:
        """Return the text as the model must read it: with its prompt and title, and within the token limit."""
        prompt = self.preprocessor.get_prompt(role, text.title)
        if not prompt.startswith(server_prompt):
            raise InputError(f"{self.url} adds its own prompt, which cannot contain a title. Omit the titles.")
        if not text.is_truncated:
            return prompt + text.text
        keep_end = self.preprocessor.truncates_left
        return prompt + self.preprocessor.truncate_text(text.text, role, text.title, keep_end=keep_end)

    def _check_token_count(self, prompted_texts: list[str], body: JsonObject) -> None:
        """Detect a text that the server tokenized or truncated differently, which the probes may not reveal."""
        usage = body.get("usage")
        actual_count = usage.get("prompt_tokens") if isinstance(usage, dict) else None
        expected_count = sum(self.preprocessor.count_tokens(prompted_texts))
        if actual_count == expected_count:
            return
        if self._requires_matching_token_counts:
            # An InputError makes the caller split the request, until the message names the one text at fault.
            raise InputError(
                f"{self.url} read {actual_count} tokens where the model reads {expected_count}, in a request with "
                f"{format_value(prompted_texts[0])}, so that vector would be wrong. Check the server's tokenizer and "
                "token limit."
            )
        self._has_matching_token_counts = False

    def _verify_no_truncation(self, longest_text: TokenizedText, role: Role) -> None:
        """Verify each length on first use, because a server with a lower token limit may truncate silently."""
        token_count = len(longest_text.token_ids)
        for probe in self._long_probes:
            if self._verified_token_count < min(token_count, len(probe.token_ids)):
                self._verify_long_probe(probe)
                self._verified_token_count = max(self._verified_token_count, len(probe.token_ids))

        if not self.preprocessor.is_exact and token_count > max(self._verified_token_count, _MIN_TOKEN_LIMIT):
            self._verify_end_is_read(longest_text, role)
            self._verified_token_count = token_count

    def _verify_long_probe(self, probe: Probe) -> None:
        try:
            vectors = super().embed_batch(self.preprocessor.tokenize([probe.text], probe.role), probe.role)
        except InputError:
            return  # the server rejects a text over its limit, so it does not truncate the texts that it accepts

        try:
            check_vectors([probe.truncate(self._dimension)], vectors[:, : self._dimension], self.spec.contract.dtype)
        except ParityError as error:
            raise ParityError(
                f"{self.url} does not reproduce a text of {len(probe.token_ids)} tokens: {error.cause}",
                f"The server may truncate. Raise its token limit to {self.preprocessor.max_tokens}, or set "
                f"{format_parameter('like')} to a bundle from `vecpact export --max-tokens` with the server's limit.",
            ) from None

    def _verify_end_is_read(self, text: TokenizedText, role: Role) -> None:
        """Detect truncation without reference vectors: two texts that differ only at the end get equal vectors."""
        content = self.preprocessor.truncate_text(text.text, role, text.title, keep_end=False)
        variants = [content[: -len(ending)] + ending for ending in _TEST_ENDINGS]
        tokenized_variants = self.preprocessor.tokenize(variants, role, [text.title, text.title])

        first, second = super().embed_batch(tokenized_variants, role)[:, : self._dimension]
        if np.abs(first - second).max() < _EQUALITY_TOLERANCE:
            raise ParityError(
                f"{self.url} ignores the end of a text of {len(text.token_ids)} tokens, so it truncates its input",
                "Raise its token limit, or lower max_tokens in the contract file.",
            )
