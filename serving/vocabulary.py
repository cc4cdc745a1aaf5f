"""Detection of text that a tokenizer cannot represent. All such texts get nearly the same vector."""

import json
import re
import string
from collections.abc import Sequence

from tokenizers import Encoding, Tokenizer, models

from vecpact.contract.errors import format_value

_MAX_WORD_CHARACTERS = 100  # WordPiece reads a longer word as one unknown token
_WORD_CHARACTER = re.compile(r"[^\W_]")


def has_letters(text: str) -> bool:
    """Return whether `text` has a letter or a digit of any script."""
    return _WORD_CHARACTER.search(text) is not None


class VocabularyChecker:
    """Finds texts that a tokenizer cannot represent.

    A text is unknown if more than half of its letters and digits are unknown, or if it has no known token at all.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._unknown_id = _find_unknown_id(tokenizer)
        samples = [character * 2 for character in string.ascii_letters + string.digits + string.punctuation]
        sample_ids = (tokenizer.encode(sample, add_special_tokens=False).ids for sample in samples)
        self._knows_ascii = not isinstance(tokenizer.model, models.WordLevel) and all(
            ids and self._unknown_id not in ids for ids in sample_ids
        )

    def find_unknown_texts(self, texts: Sequence[str]) -> dict[int, str]:
        """Return the cause for each unknown text, by its index in `texts`."""
        candidates = {index: text for index, text in enumerate(texts) if not self._is_plain_ascii(text)}
        if len(candidates) > 1:
            encodings = self._tokenizer.encode_batch(list(candidates.values()), add_special_tokens=False)
        else:  # a query: the tokenizer's threads would compete with the model's
            encodings = [self._tokenizer.encode(text, add_special_tokens=False) for text in candidates.values()]
        causes = map(self._describe_unknown_text, candidates.values(), encodings)
        return {index: cause for index, cause in zip(candidates, causes, strict=True) if cause}

    def _is_plain_ascii(self, text: str) -> bool:
        """Return whether `text` is known without tokenizing it: a non-ASCII character affects only one word."""
        non_ascii_count = 0 if text.isascii() else len(text) - len(text.encode("ascii", "ignore"))
        if not self._knows_ascii or non_ascii_count * 4 * _MAX_WORD_CHARACTERS > len(text):
            return False
        return has_letters(text) and max(map(len, text.split())) < _MAX_WORD_CHARACTERS

    def _describe_unknown_text(self, text: str, encoding: Encoding) -> str | None:
        are_all_tokens_known = self._unknown_id is not None and self._unknown_id not in encoding.ids
        if are_all_tokens_known and encoding.ids and has_letters(text):
            return None

        uncovered = []  # characters that became the unknown token or were dropped
        position = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id != self._unknown_id and text[start:end].strip():
                uncovered.append(text[position:start])
                position = max(position, end)
        unknown_text = "".join([*uncovered, text[position:]])
        unknown_count = len(_WORD_CHARACTER.findall(unknown_text))
        if position and 2 * unknown_count <= len(_WORD_CHARACTER.findall(text)):
            return None
        return (
            f"most of the text is not in the model's vocabulary, such as {format_value(unknown_text.strip(), 30)}, so "
            "its vector would not represent it. Use a model that covers this script, or remove that text"
        )


def _find_unknown_id(tokenizer: Tokenizer) -> int | None:
    if isinstance(tokenizer.model, models.Unigram):  # it has no attribute for the unknown token
        model_json = tokenizer.to_str().partition('"model":{"type":"Unigram","unk_id":')[2]
        unknown_id: int | None = json.loads(model_json[: model_json.index(",")])
        return unknown_id
    token = tokenizer.model.unk_token
    return None if token is None else tokenizer.token_to_id(token)
