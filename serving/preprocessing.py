"""Text to token ids: prompts, titles, special tokens and the token limit."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tokenizers import Tokenizer

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import Contract, compute_revision
from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import ROLES, Role
from vecpact.contract.records import ProcessorRecord, PromptPolicy
from vecpact.serving.batching import Batch, pad_batch
from vecpact.serving.vocabulary import VocabularyChecker

# Only a part of a huge text is read. These are its lengths, in characters for each token of the limit.
_TOKENIZED_CHARACTERS = 32  # at first; the part grows until it is well over the limit
_VOCABULARY_CHECK_CHARACTERS = 8  # about what the model reads
_TRUNCATED_TEXT_CHARACTERS = 256
_MAX_QUERY_CHARACTERS = 1000  # a single shorter text is tokenized without the tokenizer's threads
_ESCAPED_BYTES = range(0xDC80, 0xDD00)  # the surrogates with which Python represents bytes that it could not decode


class TokenizedText(NamedTuple):
    """A text that is ready for the model.

    Attributes:
        token_ids: The tokens of the prompt, the title and the text, with the special tokens.
        text: The original text, before any truncation.
        title: The original title.
        is_truncated: Whether tokens were removed to fit the limit.
    """

    token_ids: list[int]
    text: str = ""
    title: str = ""
    is_truncated: bool = False


class TextPreprocessor:
    """Tokenizes texts as a contract specifies. It is thread-safe.

    Args:
        tokenizer: The tokenizer. Its own padding and truncation are turned off.
        processor: The token limit, the special tokens and the truncation side.
        prompts: The prompts of the roles.
        is_exact: Whether this is the model's tokenizer. If not, it only keeps texts within the model's limit.
        token_id_limit: The size of the model's embedding table, if the tokenizer has token ids beyond it.

    Attributes:
        max_tokens: The token limit, including the prompt and the special tokens.
        special_token_count: The number of special tokens that each text gets.
        truncates_left: Whether truncation removes the start of a text.
        has_role_prompts: Whether queries and documents have different prompts.
        prompt_lengths: For each role, the number of leading tokens that pooling excludes. It is None if pooling
            includes the prompt, and the graph then has no `prompt_length` input.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        processor: ProcessorRecord,
        prompts: PromptPolicy,
        *,
        is_exact: bool = True,
        token_id_limit: int | None = None,
    ) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self._token_id_limit = token_id_limit
        self.processor = processor
        self.prompts = prompts
        self.is_exact = is_exact

        self.max_tokens = processor.max_tokens
        self.special_token_count = len(processor.prefix_token_ids) + len(processor.suffix_token_ids)
        self.truncates_left = processor.truncation_side == "left"
        self.has_role_prompts = self.get_prompt("query") != self.get_prompt("document")
        self.prompt_lengths: dict[Role, int] | None = None
        if not processor.include_prompt:
            self.prompt_lengths = {role: self._count_prompt_tokens(role) for role in ROLES}

    def to_json(self) -> JsonObject:
        """Return what a server sends to a client that tokenizes for it."""
        records = {"prompt_policy": self.prompts.to_json(), "processor_revision": self.processor.to_json()}
        return {"tokenizer": self._tokenizer.to_str(), "records": records, "exact": self.is_exact}

    @classmethod
    def from_json(cls, data: JsonObject) -> TextPreprocessor:
        """Parse the result of `to_json`."""
        return cls(
            Tokenizer.from_str(data["tokenizer"]),
            ProcessorRecord.from_json(data["records"]["processor_revision"]),
            PromptPolicy.from_json(data["records"]["prompt_policy"]),
            is_exact=data["exact"],
        )

    def flip_truncation_side(self, contract: Contract) -> tuple[TextPreprocessor, Contract]:
        """Return this preprocessor and its `contract` as they would be if the model truncated on the other side."""
        has_prompt = bool(self.prompts.query_prompt or self.prompts.document_prompt)
        flipped = copy.copy(self)  # the constructor would modify the tokenizer, which other threads are using
        flipped.truncates_left = not self.truncates_left
        flipped.processor = replace(
            self.processor,
            truncation_side="left" if flipped.truncates_left else "right",
            truncation_keeps_prompt=flipped.truncates_left and has_prompt,
        )

        revision = flipped.processor.revision
        if contract.processor_revision != self.processor.revision:  # it was declared for a third-party endpoint
            revision = compute_revision([contract.processor_revision, flipped.processor.truncation_side])
        return flipped, replace(contract, processor_revision=revision)

    def get_prompt(self, role: Role, title: str = "") -> str:
        """Return the text that precedes an input of this role and title."""
        return self.prompts.get_prompt(role, title)

    def tokenize(self, texts: Sequence[str], role: Role, titles: Sequence[str] | None = None) -> list[TokenizedText]:
        """Add the prompt, tokenize, truncate to the limit, and add the special tokens.

        Args:
            texts: The texts.
            role: Selects the prompt.
            titles: The title of each text, or "" for a text without one.

        Raises:
            InputError: If a text has a token for which the model has no embedding.
        """
        if titles is None:
            titles = [""] * len(texts)
        prompted_texts = [self.get_prompt(role, title) + text for title, text in zip(titles, texts, strict=True)]
        encoded_texts = self._encode_up_to_limit(prompted_texts, _TOKENIZED_CHARACTERS * self.max_tokens)

        prefix_ids = list(self.processor.prefix_token_ids)
        suffix_ids = list(self.processor.suffix_token_ids)
        max_length = self.max_tokens - self.special_token_count
        tokenized_texts = []
        for token_ids, text, title in zip(encoded_texts, texts, titles, strict=True):
            is_truncated = len(token_ids) > max_length
            if is_truncated:
                token_ids = self._truncate_token_ids(token_ids, text, role, title)
            tokenized_texts.append(TokenizedText(prefix_ids + token_ids + suffix_ids, text, title, is_truncated))

        if self._token_id_limit is not None:
            self._check_token_ids(tokenized_texts, self._token_id_limit)
        return tokenized_texts

    def build_batch(self, token_ids: Sequence[list[int]], role: Role | Sequence[Role]) -> Batch:
        """Pad rows of token ids, and add the prompt lengths if the graph takes them.

        Args:
            token_ids: The token ids of each text, from `tokenize`.
            role: The role of all rows, or of each.
        """
        if self.prompt_lengths is None:
            return pad_batch(token_ids)
        if isinstance(role, str):
            return pad_batch(token_ids, self.prompt_lengths[role])
        return pad_batch(token_ids, [self.prompt_lengths[row_role] for row_role in role])

    def truncate_text(self, text: str, role: Role, title: str = "", *, keep_end: bool) -> str:
        """Return the longest start of `text`, or end with `keep_end`, that fits the limit with its prompt and title."""
        prompt = self.get_prompt(role, title)
        text = _slice_text(text, _TRUNCATED_TEXT_CHARACTERS * self.max_tokens, keep_end)
        while text:  # the tokens at the boundary can change, so the result is tokenized again
            token_starts = self.get_token_starts(prompt + text)
            excess_count = len(token_starts) + self.special_token_count - self.max_tokens
            if excess_count <= 0:
                break
            text_starts = [start - len(prompt) for start in token_starts if start >= len(prompt)]
            if excess_count >= len(text_starts):
                return ""
            text = text[max(1, text_starts[excess_count]) :] if keep_end else text[: text_starts[-excess_count]]
        return text

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the number of tokens of each text with the special tokens, without adding a prompt or truncating."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [len(encoding) + self.special_token_count for encoding in encodings]

    def get_token_starts(self, text: str) -> list[int]:
        """Return the character offset of each token of `text`."""
        encoding = self._tokenizer.encode_batch([text], add_special_tokens=False)[0]
        return [start for start, _ in encoding.offsets]

    def find_unknown_texts(self, texts: Sequence[str]) -> dict[int, str]:
        """Return the cause for each text that the vocabulary cannot represent, by its index in `texts`."""
        if self.processor.vocabulary_hash is None:  # the contract does not pin this tokenizer
            return {}
        max_characters = _VOCABULARY_CHECK_CHARACTERS * self.max_tokens
        parts = [_slice_text(text.strip(), max_characters, self.truncates_left) for text in texts]
        return self._vocabulary_checker.find_unknown_texts(parts)

    @cached_property
    def _vocabulary_checker(self) -> VocabularyChecker:
        return VocabularyChecker(self._tokenizer)

    def _count_prompt_tokens(self, role: Role) -> int:
        prompt = self.get_prompt(role)
        if not prompt:
            return 0
        return self.count_tokens([prompt])[0] - len(self.processor.suffix_token_ids)

    def _encode_up_to_limit(self, texts: list[str], max_characters: int) -> list[list[int]]:
        """Tokenize only as much of a huge text as is needed to get well past the token limit."""
        parts = [_slice_text(text, max_characters, self.truncates_left) for text in texts]
        if len(parts) == 1 and len(parts[0]) < _MAX_QUERY_CHARACTERS:
            # The tokenizer's threads would compete with the model's.
            encodings = [self._tokenizer.encode(parts[0], add_special_tokens=False)]
        else:
            encodings = self._tokenizer.encode_batch_fast(parts, add_special_tokens=False)

        token_ids = [encoding.ids for encoding in encodings]
        for index, text in enumerate(texts):
            if len(text) > max_characters and len(token_ids[index]) < 2 * self.max_tokens:
                token_ids[index] = self._encode_up_to_limit([text], 8 * max_characters)[0]
        return token_ids

    def _truncate_token_ids(self, token_ids: list[int], text: str, role: Role, title: str) -> list[int]:
        max_length = self.max_tokens - self.special_token_count
        if self.processor.truncation_keeps_prompt:
            prompted_text = self.get_prompt(role, title) + self.truncate_text(text, role, title, keep_end=True)
            token_ids = self._tokenizer.encode(prompted_text, add_special_tokens=False).ids
        elif self.truncates_left:
            return token_ids[-max_length:]
        return token_ids[:max_length]

    def _check_token_ids(self, tokenized_texts: Sequence[TokenizedText], limit: int) -> None:
        for tokenized in tokenized_texts:
            max_token_id = max(tokenized.token_ids, default=0)
            if max_token_id >= limit:
                token = self._tokenizer.id_to_token(max_token_id)
                raise InputError(
                    f"the text {format_value(tokenized.text)} contains the token {format_value(token)}, which the "
                    "model has no embedding for. Remove that token from the text."
                )


def find_special_token_ids(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the ids of the special tokens that `tokenizer` adds before a text, and of those that it adds after it."""
    tokenizer.no_padding()
    encoding = tokenizer.encode("a")
    text_positions = [position for position, sequence_id in enumerate(encoding.sequence_ids) if sequence_id is not None]
    return tuple(encoding.ids[: text_positions[0]]), tuple(encoding.ids[text_positions[-1] + 1 :])


def join_title_and_text(title: str, text: str) -> str:
    """Return a title and its text as one string, for uses that have no separate title."""
    return f"{title} {text}".strip()


def encode_text(text: object, name: str) -> bytes:
    """Validate a user's text, and return it as UTF-8.

    Args:
        text: The value that must be a string.
        name: What the value is, for messages, such as "the query".

    Raises:
        InputError: If `text` is not a string, or contains a surrogate.
    """
    if not isinstance(text, str):
        raise InputError(f"{name} is {format_value(text)}; it must be a string")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
    if code_point in _ESCAPED_BYTES:
        raise InputError(f"{name} is not valid UTF-8 (byte 0x{code_point & 0xFF:x}); save it as UTF-8")
    raise InputError(f"{name} contains the lone surrogate \\u{code_point:x}, which is half of a character; remove it")


def _slice_text(text: str, max_characters: int, keep_end: bool) -> str:
    return text[-max_characters:] if keep_end else text[:max_characters]
