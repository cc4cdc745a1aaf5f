"""A language model behind an OpenAI-compatible endpoint, which replies in JSON."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import override

from vecpact.contract.errors import InputError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.pipeline.sdg.chat_client import ChatClient
from vecpact.pipeline.sdg.llm import (
    MAX_SCORE,
    MIN_SCORE,
    SCORE_SCHEMA,
    DropReason,
    FieldKind,
    GenerationTask,
    LanguageModel,
    OutputField,
    QuestionAnswer,
    Reply,
)

logger = logging.getLogger("vecpact")

_BATCH_SIZE = 64
_TRIVIAL_CONTEXT = "Text:\nWater boils at 100 degrees."
_TRIVIAL_TASK = GenerationTask("Describe the text.")
_JUDGE_INSTRUCTION = "Question: {question}\nAnswer: {answer}\n\nJudge this pair against the text, strictly."

# The lengths are bounded, because a small model that starts to repeat itself does not stop.
_JSON_SCHEMA_BY_KIND: dict[FieldKind, JsonObject] = {
    "text": {"type": "string", "maxLength": 400},
    "list": {"type": "array", "items": {"type": "string", "maxLength": 80}, "maxItems": 5},
    "score": {"type": "integer", "enum": list(range(MIN_SCORE, MAX_SCORE + 1))},
}
_PROMPT_HINT_BY_KIND: dict[FieldKind, str] = {
    "text": "",
    "list": " A list of strings.",
    "score": " An integer from 1 (no) to 10 (clearly yes).",
}


class EndpointLanguageModel(LanguageModel):
    """Sends one chat request for each task.

    Args:
        url: The endpoint, as http(s)://HOST/v1, optionally followed by #MODEL.
        concurrency: The maximum number of concurrent requests.
        request_options: Fields that are added to the body of each request.
    """

    def __init__(self, url: str, concurrency: int, request_options: Mapping[str, object]) -> None:
        self.batch_size = _BATCH_SIZE
        self.token_counts = Counter()
        self._client = ChatClient(url)
        self._concurrency = concurrency
        self._request_options = request_options
        self._supports_json_schema = True

    @override
    def generate(
        self, contexts: Sequence[str], tasks: Mapping[int, GenerationTask], output_schema: Sequence[OutputField]
    ) -> dict[int, Reply]:
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            futures = {
                index: pool.submit(self._request_or_skip, contexts[index], task, output_schema)
                for index, task in tasks.items()
            }
            return {index: self._read_response(future.result(), output_schema) for index, future in futures.items()}
        finally:
            pool.shutdown(cancel_futures=True)

    @override
    def score_pairs(self, contexts: Sequence[str], pairs: Mapping[int, QuestionAnswer]) -> dict[int, Reply]:
        tasks = {
            index: GenerationTask(_JUDGE_INSTRUCTION.format(question=pair.question, answer=pair.answer))
            for index, pair in pairs.items()
        }
        return self.generate(contexts, tasks, SCORE_SCHEMA)

    def _request_or_skip(
        self, context: str, task: GenerationTask, output_schema: Sequence[OutputField]
    ) -> JsonObject | None:
        """Return None if the endpoint rejects this context, as a content filter or a token limit does.

        If it also rejects a trivial context, the cause is in the options or the model, and that error is raised.
        """
        try:
            return self._request_completion(context, task, output_schema)
        except InputError as error:
            self._request_completion(_TRIVIAL_CONTEXT, _TRIVIAL_TASK, output_schema)
            logger.warning("A passage is skipped: %s", error)
            return None

    def _request_completion(
        self, context: str, task: GenerationTask, output_schema: Sequence[OutputField]
    ) -> JsonObject | None:
        prompt = _build_prompt(context, task, output_schema)
        if not self._supports_json_schema:
            return self._client.create_completion(prompt, self._request_options)

        options_with_schema = {**self._request_options, "response_format": _build_response_format(output_schema)}
        try:
            return self._client.create_completion(prompt, options_with_schema)
        except InputError:  # not every server supports a JSON schema, and the prompt describes the same fields
            response = self._client.create_completion(prompt, self._request_options)
            self._supports_json_schema = False
            return response

    def _read_response(self, response: JsonObject | None, output_schema: Sequence[OutputField]) -> Reply:
        if response is None:
            return DropReason.REJECTED_BY_ENDPOINT
        try:
            usage = response.get("usage") or {}
            self.token_counts["prompt"] += int(usage.get("prompt_tokens") or 0)
            self.token_counts["completion"] += int(usage.get("completion_tokens") or 0)
            return _parse_choice(response["choices"][0], output_schema)
        except (LookupError, TypeError, AttributeError) as error:
            raise VecpactError(
                f"the response of {self._client.base_url} does not follow the OpenAI API ({error!r}). Check the URL."
            ) from error


def _build_prompt(context: str, task: GenerationTask, output_schema: Sequence[OutputField]) -> str:
    """Put the context first, so that a server's prefix cache can reuse it for later tasks."""
    keys = "\n".join(
        f'- "{field.name}": {field.description}{_PROMPT_HINT_BY_KIND[field.kind]}' for field in output_schema
    )
    return f"{context}\n\n{task.instruction}\nReply with one JSON object that has these keys:\n{keys}"


def _build_response_format(output_schema: Sequence[OutputField]) -> JsonObject:
    properties = {field.name: _JSON_SCHEMA_BY_KIND[field.kind] for field in output_schema}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def _parse_choice(choice: JsonObject, output_schema: Sequence[OutputField]) -> Reply:
    """Parse the first JSON object that follows any reasoning, preamble or code fence."""
    content = choice["message"].get("content") or ""
    _, _, text = content.rpartition("</think>")
    try:
        reply: JsonObject = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except ValueError, RecursionError:
        is_truncated = choice.get("finish_reason") == "length" or "{" in text
        return DropReason.TRUNCATED if is_truncated else DropReason.REFUSED

    if not all(_is_valid_value(reply.get(field.name), field.kind) for field in output_schema):
        return DropReason.INVALID_SCHEMA
    return reply


def _is_valid_value(value: object, kind: FieldKind) -> bool:
    if kind == "score":
        return isinstance(value, int | float) and not isinstance(value, bool) and MIN_SCORE <= value <= MAX_SCORE
    if kind == "list":
        return isinstance(value, list) and all(_is_valid_text(item) for item in value)
    return _is_valid_text(value)


def _is_valid_text(value: object) -> bool:
    """Return whether `value` is a string without a lone surrogate."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
