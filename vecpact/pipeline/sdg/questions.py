"""Generated questions, and their stored form."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from vecpact.contract.json_types import JsonObject
from vecpact.pipeline.sdg.llm import DropReason
from vecpact.pipeline.sdg.prompts import QuestionSpec


@dataclass(frozen=True)
class QuestionHop:
    """One of the passages that are needed to answer a question.

    Attributes:
        passage_id: The passage.
        summary: What it contributes to the answer.
    """

    passage_id: str
    summary: str


@dataclass(frozen=True)
class GeneratedQuestion:
    """A question that passed all checks.

    Attributes:
        question: The question.
        answer: Its answer.
        spec: The kind, complexity and concept that were requested.
        hops: The passages that answer it.
        scores: The judge's scores, by name.
    """

    question: str
    answer: str
    spec: QuestionSpec
    hops: list[QuestionHop]
    scores: dict[str, float]

    def to_json(self) -> JsonObject:
        """Return the question as questions.jsonl stores it, without its id."""
        return {
            "question": self.question,
            "answer": self.answer,
            "kind": self.spec.kind,
            "complexity": self.spec.complexity,
            "concept": self.spec.concept,
            "hops": [{"segment": hop.passage_id, "summary": hop.summary} for hop in self.hops],
            "scores": self.scores,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            question=data["question"],
            answer=data["answer"],
            spec=QuestionSpec(kind=data["kind"], complexity=data["complexity"], concept=data["concept"]),
            hops=[QuestionHop(passage_id=hop["segment"], summary=hop["summary"]) for hop in data["hops"]],
            scores=data["scores"],
        )


@dataclass
class QuestionBatch:
    """The output for one batch of passage groups. It is stored so that a rerun does not repeat the batch.

    Attributes:
        questions: The questions that were kept.
        unique_questions: All questions that passed deduplication, including those that the judge rejected.
        dropped_counts: The number of dropped questions, by reason.
        token_counts: The numbers of "prompt" and "completion" tokens.
    """

    questions: list[GeneratedQuestion] = field(default_factory=list)
    unique_questions: list[str] = field(default_factory=list)
    dropped_counts: Counter[str] = field(default_factory=Counter)
    token_counts: Counter[str] = field(default_factory=Counter)

    def record_drop(self, reason: DropReason) -> None:
        """Count one dropped question."""
        self.dropped_counts[reason.value] += 1

    def extend(self, other: QuestionBatch) -> None:
        """Add the questions and the counts of another batch."""
        self.questions.extend(other.questions)
        self.unique_questions.extend(other.unique_questions)
        self.dropped_counts.update(other.dropped_counts)
        self.token_counts.update(other.token_counts)

    def to_json(self) -> JsonObject:
        """Return the stored form."""
        return {
            "questions": [question.to_json() for question in self.questions],
            "asked": self.unique_questions,
            "dropped": dict(self.dropped_counts),
            "tokens": dict(self.token_counts),
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the stored form."""
        return cls(
            questions=[GeneratedQuestion.from_json(question) for question in data["questions"]],
            unique_questions=data["asked"],
            dropped_counts=Counter(data["dropped"]),
            token_counts=Counter(data["tokens"]),
        )
