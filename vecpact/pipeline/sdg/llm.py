"""The interface of a language model that writes and judges questions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Protocol

from vecpact.contract.json_types import JsonObject

MIN_SCORE = 1
MAX_SCORE = 10

type FieldKind = Literal["text", "list", "score"]


class DropReason(StrEnum):
    """Why a question was not kept. The values are keys of the stored and printed counts."""

    REJECTED_BY_ENDPOINT = "rejected by the endpoint"
    REFUSED = "refused"
    TRUNCATED = "cut off"
    INVALID_SCHEMA = "not in the form asked for"
    INVALID_LENGTH = "no question"
    REFERS_TO_TEXT = "points at the text"
    COPIED = "copied from the text"
    WRONG_SCRIPT = "in another script"
    DUPLICATE = "duplicate"
    LOW_SCORE = "judged too low"


# A value for each output field, or the reason why there is no valid reply.
type Reply = JsonObject | DropReason


@dataclass(frozen=True)
class OutputField:
    """One value that the model must produce.

    Attributes:
        name: The key in the reply.
        kind: A string, a list of strings, or a score from 1 to 10.
        description: What an endpoint's model is asked for. For a score, it is a question to which 10 is a clear yes.
        line_prefix: The start of the line that a local model completes.
        max_tokens: The maximum number of tokens that a local model generates for that line.
    """

    name: str
    kind: FieldKind
    description: str
    line_prefix: str = ""
    max_tokens: int = 0


@dataclass(frozen=True)
class GenerationTask:
    """An instruction about a context.

    Attributes:
        instruction: The wording for an endpoint's model.
        short_instruction: The wording for a small local model.
    """

    instruction: str
    short_instruction: str = ""

    def to_json(self) -> list[str]:
        """Return the form in which a task is hashed. The seed of a local model's sampling depends on it."""
        return [self.instruction, self.short_instruction]


@dataclass(frozen=True)
class QuestionAnswer:
    """A generated question with its answer.

    Attributes:
        question: The question, as the model wrote it.
        answer: The answer.
        summaries: What each segment of the context contributes to the answer.
    """

    question: str
    answer: str
    summaries: Sequence[str] = ()


SCORE_SCHEMA = (
    OutputField("relevance", "score", "Is the question about the text?"),
    OutputField("accuracy", "score", "Is the answer correct?"),
    OutputField("context_support", "score", "Does the text support the answer?"),
    OutputField("clarity", "score", "Is the question clear without the text?"),
    OutputField("overall", "score", "Is it a good question to test a search engine with?"),
)


class LanguageModel(Protocol):
    """A model that processes a batch of contexts. Tasks, pairs and replies are keyed by the index of their context.

    Attributes:
        batch_size: The maximum number of contexts in one call.
        token_counts: The numbers of "prompt" and "completion" tokens of all calls.
    """

    batch_size: int
    token_counts: Counter[str]

    def generate(
        self, contexts: Sequence[str], tasks: Mapping[int, GenerationTask], output_schema: Sequence[OutputField]
    ) -> dict[int, Reply]:
        """Return a reply with the fields of `output_schema` for each task."""

    def score_pairs(self, contexts: Sequence[str], pairs: Mapping[int, QuestionAnswer]) -> dict[int, Reply]:
        """Return a reply with the fields of SCORE_SCHEMA for each pair."""
