"""The prompts that ask for a context's concepts, and for a question with its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vecpact.contract.json_types import JsonObject
from vecpact.pipeline.dataset import normalize_text
from vecpact.pipeline.sdg.llm import DropReason, GenerationTask, OutputField, QuestionAnswer, Reply

type QuestionKind = Literal["contextual", "structural", "multi-hop"]

CONCEPTS_TASK = GenerationTask(
    instruction="Name what the text is about, in its own language.",
    short_instruction="List three keywords from the text.",
)
CONCEPTS_SCHEMA = (
    OutputField(
        "concepts", "list", "The main concepts and names, at most five.", line_prefix="Keywords:", max_tokens=12
    ),
)

_KIND_DESCRIPTIONS: dict[QuestionKind, str] = {
    "contextual": "about a fact, cause or purpose in the text",
    "structural": "about how the parts, steps or ideas of the text relate",
    "multi-hop": "that needs every one of the segments to answer",
}
_COMPLEXITY_DESCRIPTIONS = {
    2: "one fact, in other words",
    3: "two facts",
    4: "a comparison or an inference",
    5: "a synthesis",
}
_MAX_COMPLEXITY = max(_COMPLEXITY_DESCRIPTIONS)

# The successive questions about one context cycle through these values.
_SINGLE_HOP_KINDS: tuple[QuestionKind, ...] = ("contextual", "contextual", "structural")
_SINGLE_HOP_COMPLEXITIES = (2, 3, 4)
_MULTI_HOP_COMPLEXITY_OFFSETS = (1, 2)  # added to the number of hops

_MIN_CONCEPT_LENGTH = 2
_MAX_CONCEPT_LENGTH = 79


@dataclass(frozen=True)
class QuestionSpec:
    """The properties that are requested for one question.

    Attributes:
        kind: The type of question.
        complexity: A level from 2 to 5.
        concept: The concept to ask about, or an empty string for any.
    """

    kind: QuestionKind
    complexity: int
    concept: str


def format_context(segments: Sequence[str]) -> str:
    """Join the texts of a group's passages into the context of a prompt."""
    if len(segments) == 1:
        return f"Text:\n{segments[0]}"
    return "\n\n".join(f"Segment {number}:\n{text}" for number, text in enumerate(segments, 1))


def parse_concepts(reply: Reply, context: str) -> list[str]:
    """Return the distinct concepts of a reply that occur in `context`, because a small model invents others."""
    if isinstance(reply, DropReason):
        return []

    normalized_context = normalize_text(context)
    concepts = []
    for item in reply["concepts"]:
        concept = item.strip(" .\"'")
        has_valid_length = _MIN_CONCEPT_LENGTH <= len(concept) <= _MAX_CONCEPT_LENGTH
        if has_valid_length and normalize_text(concept) in normalized_context and concept not in concepts:
            concepts.append(concept)
    return concepts


def plan_question(hop_count: int, question_index: int, concepts: Sequence[str]) -> QuestionSpec:
    """Choose the kind, complexity and concept of a question, so that the questions about one context vary.

    Args:
        hop_count: The number of passages in the context.
        question_index: The number of earlier questions about the same context.
        concepts: The context's concepts.
    """
    concept = _select_cyclically(concepts, question_index) if concepts else ""
    if hop_count == 1:
        kind = _select_cyclically(_SINGLE_HOP_KINDS, question_index)
        return QuestionSpec(kind, _select_cyclically(_SINGLE_HOP_COMPLEXITIES, question_index), concept)

    complexity = hop_count + _select_cyclically(_MULTI_HOP_COMPLEXITY_OFFSETS, question_index)
    return QuestionSpec("multi-hop", min(complexity, _MAX_COMPLEXITY), concept)


def _select_cyclically[T](values: Sequence[T], index: int) -> T:
    return values[index % len(values)]


def build_question_task(spec: QuestionSpec) -> GenerationTask:
    """Return the instruction to write one question."""
    instruction = (
        f"Write one question {_KIND_DESCRIPTIONS[spec.kind]}, as someone would ask a search engine who has not seen "
        "the text. Never mention the text or its segments. Write in the language of the text. Its complexity is "
        f"{spec.complexity} of 5: {_COMPLEXITY_DESCRIPTIONS[spec.complexity]}."
    )
    topic = ""
    if spec.concept:
        topic = f" about {spec.concept}"
        instruction += f" Make it{topic}."
    short_instruction = f"Write one short, specific question{topic} that is answered above, then its answer."
    return GenerationTask(instruction, short_instruction)


def build_question_schema(hop_count: int) -> list[OutputField]:
    """Return the fields of a question: the question, its answer, and a summary of each hop if there are several."""
    output_schema = [
        OutputField("question", "text", "The question.", line_prefix="Question:", max_tokens=40),
        OutputField("answer", "text", "A short answer.", line_prefix="Answer in a few words:", max_tokens=10),
    ]
    if hop_count > 1:
        for number in range(1, hop_count + 1):
            description = f"What segment {number} adds to the answer, in a few words."
            line_prefix = f"Segment {number} is about"
            output_schema.append(OutputField(f"summary_{number}", "text", description, line_prefix, max_tokens=10))
    return output_schema


def parse_question(reply: JsonObject, hop_count: int) -> QuestionAnswer:
    """Parse a reply to `build_question_schema`. The summary of a single hop is the answer."""
    answer: str = reply["answer"]
    summaries = [reply.get(f"summary_{number}", answer) for number in range(1, hop_count + 1)]
    return QuestionAnswer(reply["question"], answer, summaries)
