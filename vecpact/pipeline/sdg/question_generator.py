"""The steps for one batch of passage groups: extract concepts, then write, filter and judge questions."""

from collections.abc import Mapping, Sequence

from vecpact.contract.json_types import JsonObject
from vecpact.pipeline.dataset import Passage
from vecpact.pipeline.sdg import prompts
from vecpact.pipeline.sdg.filters import QuestionDeduplicator, get_rejection_reason
from vecpact.pipeline.sdg.llm import SCORE_SCHEMA, DropReason, LanguageModel, QuestionAnswer, Reply
from vecpact.pipeline.sdg.passages import PassageGroup
from vecpact.pipeline.sdg.prompts import QuestionSpec
from vecpact.pipeline.sdg.questions import GeneratedQuestion, QuestionBatch, QuestionHop
from vecpact.serving.embedder import Embedder


class QuestionGenerator:
    """Generates the questions of one run. Each question is compared with those of all earlier batches.

    Args:
        llm: The model that writes and judges the questions.
        embedder: The model that detects duplicate questions.
        passages: The passages that the groups refer to, by id.
        min_overall_score: The lowest overall score with which a question is kept.
    """

    def __init__(
        self, llm: LanguageModel, embedder: Embedder, passages: Mapping[str, Passage], min_overall_score: float
    ) -> None:
        self._llm = llm
        self._deduplicator = QuestionDeduplicator(embedder)
        self._passages = passages
        self._min_overall_score = min_overall_score

    def generate_batch(self, groups: Sequence[PassageGroup]) -> QuestionBatch:
        """Generate the questions for groups that all have the same number of passages."""
        batch = QuestionBatch()
        initial_token_counts = self._llm.token_counts.copy()
        hop_count = len(groups[0].passage_ids)
        segments = [self._format_segments(group) for group in groups]
        contexts = [prompts.format_context(texts) for texts in segments]
        concepts = self._extract_concepts(contexts)

        # Each iteration writes one question for each group that needs another.
        for question_index in range(max(group.question_count for group in groups)):
            specs = {
                index: prompts.plan_question(hop_count, question_index, concepts[index])
                for index, group in enumerate(groups)
                if question_index < group.question_count
            }
            pairs = self._write_pairs(contexts, specs, hop_count, batch)
            pairs = _drop_unusable_pairs(pairs, segments, batch)
            pairs = self._drop_duplicate_pairs(pairs, batch)
            for index, scores in self._select_by_score(contexts, pairs, batch).items():
                batch.questions.append(_build_question(pairs[index], specs[index], groups[index], scores))

        batch.token_counts = self._llm.token_counts - initial_token_counts
        return batch

    def restore_batch(self, batch: QuestionBatch) -> None:
        """Record a batch of an earlier run, so that later questions are deduplicated against it."""
        self._deduplicator.add_questions(batch.unique_questions)

    def _format_segments(self, group: PassageGroup) -> list[str]:
        passages = [self._passages[passage_id] for passage_id in group.passage_ids]
        return [f"{passage.title}\n{passage.text}".strip() for passage in passages]

    def _extract_concepts(self, contexts: Sequence[str]) -> list[list[str]]:
        tasks = dict.fromkeys(range(len(contexts)), prompts.CONCEPTS_TASK)
        replies = self._llm.generate(contexts, tasks, prompts.CONCEPTS_SCHEMA)
        return [prompts.parse_concepts(replies[index], context) for index, context in enumerate(contexts)]

    def _write_pairs(
        self, contexts: Sequence[str], specs: Mapping[int, QuestionSpec], hop_count: int, batch: QuestionBatch
    ) -> dict[int, QuestionAnswer]:
        tasks = {index: prompts.build_question_task(spec) for index, spec in specs.items()}
        replies = self._llm.generate(contexts, tasks, prompts.build_question_schema(hop_count))
        valid_replies = _drop_failed_replies(replies, batch)
        return {index: prompts.parse_question(reply, hop_count) for index, reply in valid_replies.items()}

    def _drop_duplicate_pairs(
        self, pairs: Mapping[int, QuestionAnswer], batch: QuestionBatch
    ) -> dict[int, QuestionAnswer]:
        uniqueness = self._deduplicator.add_questions([pair.question for pair in pairs.values()])
        unique_pairs = {}
        for (index, pair), is_unique in zip(pairs.items(), uniqueness, strict=True):
            if is_unique:
                unique_pairs[index] = pair
                batch.unique_questions.append(pair.question)
            else:
                batch.record_drop(DropReason.DUPLICATE)
        return unique_pairs

    def _select_by_score(
        self, contexts: Sequence[str], pairs: Mapping[int, QuestionAnswer], batch: QuestionBatch
    ) -> dict[int, dict[str, float]]:
        """Return the scores of the pairs whose overall score is high enough."""
        replies = _drop_failed_replies(self._llm.score_pairs(contexts, pairs), batch)
        accepted_scores = {}
        for index, reply in replies.items():
            if reply["overall"] >= self._min_overall_score:
                accepted_scores[index] = {field.name: reply[field.name] for field in SCORE_SCHEMA}
            else:
                batch.record_drop(DropReason.LOW_SCORE)
        return accepted_scores


def _drop_failed_replies(replies: Mapping[int, Reply], batch: QuestionBatch) -> dict[int, JsonObject]:
    valid_replies = {}
    for index, reply in replies.items():
        if isinstance(reply, DropReason):
            batch.record_drop(reply)
        else:
            valid_replies[index] = reply
    return valid_replies


def _drop_unusable_pairs(
    pairs: Mapping[int, QuestionAnswer], segments: Sequence[list[str]], batch: QuestionBatch
) -> dict[int, QuestionAnswer]:
    usable_pairs = {}
    for index, pair in pairs.items():
        reason = get_rejection_reason(pair.question.strip(), " ".join(segments[index]))
        if reason is None:
            usable_pairs[index] = pair
        else:
            batch.record_drop(reason)
    return usable_pairs


def _build_question(
    pair: QuestionAnswer, spec: QuestionSpec, group: PassageGroup, scores: dict[str, float]
) -> GeneratedQuestion:
    hops = [
        QuestionHop(passage_id, summary) for passage_id, summary in zip(group.passage_ids, pair.summaries, strict=True)
    ]
    return GeneratedQuestion(pair.question.strip(), pair.answer, spec, hops, scores)
