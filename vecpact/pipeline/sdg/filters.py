"""The checks that remove unusable and duplicate questions before they are judged."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vecpact.pipeline.dataset import normalize_text
from vecpact.pipeline.sdg.llm import DropReason
from vecpact.serving.embedder import Embedder

DUPLICATE_COSINE_THRESHOLD = 0.9

_MIN_QUESTION_LENGTH = 4
_MAX_QUESTION_LENGTH = 500
_REFUSAL = re.compile(r"^\W*(sorry|as an ai|i('m| am) (sorry|unable|not able)|i (cannot|can't|won't))", re.IGNORECASE)
_TEXT_REFERENCE = re.compile(
    r"\b(the|this) (given |provided |above )?(text|passage|segments?|excerpt)\b(?! [a-z]+ [a-z]+)", re.IGNORECASE
)


def get_rejection_reason(question: str, text: str) -> DropReason | None:
    """Return why a user could not have asked `question` to find `text`, or None if the question is usable."""
    if not _MIN_QUESTION_LENGTH <= len(question) <= _MAX_QUESTION_LENGTH:
        return DropReason.INVALID_LENGTH
    if _REFUSAL.search(question):
        return DropReason.REFUSED
    if _TEXT_REFERENCE.search(question):
        return DropReason.REFERS_TO_TEXT
    if normalize_text(question) in normalize_text(text):
        return DropReason.COPIED

    text_scripts = _count_letters_by_script(text)
    if text_scripts:
        main_script, _ = text_scripts.most_common(1)[0]
        if main_script not in _count_letters_by_script(question):
            return DropReason.WRONG_SCRIPT
    return None


def _count_letters_by_script(text: str) -> Counter[str]:
    """Use the first word of a letter's Unicode name, such as LATIN or CJK, as its script."""
    return Counter(unicodedata.name(letter, "?").split()[0] for letter in text if letter.isalpha())


class QuestionDeduplicator:
    """Detects questions that are semantically almost equal to an earlier one.

    Args:
        embedder: The model whose cosine similarity compares the questions.
    """

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._seen_vectors = np.empty((0, embedder.contract.dimension), np.float32)

    def add_questions(self, questions: Sequence[str]) -> list[bool]:
        """Record each question that is not a duplicate of a recorded one, and return whether each was recorded."""
        vectors = self._embedder.embed(questions, "query").vectors
        max_seen_cosines = (vectors @ self._seen_vectors.T).max(axis=1, initial=-1)
        pairwise_cosines = vectors @ vectors.T

        is_unique: list[bool] = []
        for index in range(len(vectors)):
            max_batch_cosine = pairwise_cosines[index, :index][is_unique].max(initial=-1)
            is_unique.append(bool(max(max_seen_cosines[index], max_batch_cosine) < DUPLICATE_COSINE_THRESHOLD))

        self._seen_vectors = np.concatenate([self._seen_vectors, vectors[is_unique]])
        return is_unique
