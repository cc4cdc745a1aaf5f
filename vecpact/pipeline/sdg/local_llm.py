"""A small instruct model in this process. Its JSON is unreliable, so it generates one line for each output field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import override

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.pipeline.sdg.cached_decoder import CachedDecoder
from vecpact.pipeline.sdg.llm import (
    MAX_SCORE,
    MIN_SCORE,
    GenerationTask,
    LanguageModel,
    OutputField,
    QuestionAnswer,
    Reply,
)
from vecpact.serving.hub import resolve_checkpoint
from vecpact.serving.modeling.checkpoint import supports_bfloat16
from vecpact.serving.modeling.log_suppression import suppress_library_logs

_BATCH_SIZE = 16
_MESSAGE_PLACEHOLDER = "\x01"
_QUESTION_MARKS = "?？"
_SEED_HEX_DIGITS = 8
_TOP_K = 8
_TEMPERATURE = 0.5

# The mean negative log-likelihoods that map to the lowest and to the highest score.
_WORST_ANSWER_NLL = 4
_BEST_ANSWER_NLL = 1
_WORST_QUESTION_NLL = 8
_BEST_QUESTION_NLL = 4


@dataclass(frozen=True)
class PairLoss:
    """The mean negative log-likelihood per token of a question and of its answer.

    Attributes:
        question: The value for the question.
        answer: The value for the answer, which follows the question.
    """

    question: float
    answer: float


class LocalLanguageModel(LanguageModel):
    """Runs a causal language model. The contexts of a batch are encoded once, and reused for each call.

    Args:
        model: A checkpoint directory or a Hugging Face model id.

    Raises:
        InputError: If the model has no chat template.
    """

    def __init__(self, model: str) -> None:
        directory = resolve_checkpoint(model)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if supports_bfloat16(device) else torch.float32
        with suppress_library_logs():
            self._tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(directory)
            if not self._tokenizer.chat_template:
                raise InputError(
                    f"{model} has no chat template. Pass an instruct model or an endpoint as {format_parameter('llm')}."
                )
            causal_model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
                directory, dtype=dtype, use_kernels=False
            )
        self._decoder = CachedDecoder(causal_model, device)
        self._cached_contexts: Sequence[str] = ()
        self.batch_size = _BATCH_SIZE
        self.token_counts = self._decoder.token_counts

        chat = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": _MESSAGE_PLACEHOLDER}], tokenize=False, add_generation_prompt=True
        )
        chat_prefix, chat_suffix = str(chat).split(_MESSAGE_PLACEHOLDER)
        self._chat_prefix_ids = self._encode(chat_prefix, allow_special_tokens=True)
        self._chat_suffix_ids = self._encode(chat_suffix, allow_special_tokens=True)

        self._token_texts = self._tokenizer.batch_decode([[token_id] for token_id in range(len(self._tokenizer))])
        self._stop_token_ids = {token_id for token_id, text in enumerate(self._token_texts) if "\n" in text}
        self._stop_token_ids.update(self._tokenizer.all_special_ids)

    @override
    @torch.inference_mode()
    def generate(
        self, contexts: Sequence[str], tasks: Mapping[int, GenerationTask], output_schema: Sequence[OutputField]
    ) -> dict[int, Reply]:
        if not tasks:
            return {}

        self._load_contexts(contexts)
        inputs_hash = hash_json([contexts, [task.to_json() for task in tasks.values()]])
        rng = torch.Generator(self._decoder.device).manual_seed(int(inputs_hash[:_SEED_HEX_DIGITS], 16))

        pending_ids = {
            index: self._encode(f"\n\n{task.short_instruction}") + self._chat_suffix_ids
            for index, task in tasks.items()
        }
        replies: dict[int, JsonObject] = {index: {} for index in tasks}
        for field in output_schema:
            prefix_ids = self._encode(field.line_prefix)
            logits = self._decoder.append({index: token_ids + prefix_ids for index, token_ids in pending_ids.items()})
            for index, line in self._generate_lines(logits, list(tasks), field, rng).items():
                replies[index][field.name] = line.split(",") if field.kind == "list" else line
            pending_ids = {index: self._encode("\n") for index in tasks}
        return dict(replies)

    @override
    @torch.inference_mode()
    def score_pairs(self, contexts: Sequence[str], pairs: Mapping[int, QuestionAnswer]) -> dict[int, Reply]:
        """Derive the scores from each pair's likelihood with and without its context.

        When a small model is asked for a score, it rates a question about another text as highly as a relevant one.
        The likelihoods do distinguish them.
        """
        if not pairs:
            return {}

        question_ids = {index: self._encode(f" {pair.question}\n") for index, pair in pairs.items()}
        answer_ids = {index: self._encode(f" {pair.answer}\n") for index, pair in pairs.items()}
        with_context = self._compute_pair_losses(contexts, question_ids, answer_ids, hide_context=False)
        without_context = self._compute_pair_losses(contexts, question_ids, answer_ids, hide_context=True)
        return {index: _compute_scores(with_context[index], without_context[index]) for index in pairs}

    def _compute_pair_losses(
        self,
        contexts: Sequence[str],
        question_ids: Mapping[int, list[int]],
        answer_ids: Mapping[int, list[int]],
        *,
        hide_context: bool,
    ) -> dict[int, PairLoss]:
        self._load_contexts(contexts)
        if hide_context:
            self._decoder.mask_prefixes(visible_token_count=len(self._chat_prefix_ids))
        question_nll = self._compute_mean_nll("\n\nQuestion:", question_ids)
        answer_nll = self._compute_mean_nll("Answer:", answer_ids)
        return {index: PairLoss(question_nll[index], answer_nll[index]) for index in question_ids}

    def _compute_mean_nll(self, line_prefix: str, target_ids: Mapping[int, list[int]]) -> dict[int, float]:
        """Append `line_prefix` and the targets, and return the mean negative log-likelihood of each row's targets."""
        prefix_ids = self._encode(line_prefix)
        rows = {index: prefix_ids + token_ids for index, token_ids in target_ids.items()}
        max_target_length = max(len(token_ids) for token_ids in target_ids.values())
        logits = self._decoder.append(rows, logits_to_keep=max_target_length + 1)

        mean_nll = {}
        for index, token_ids in target_ids.items():
            target_logits = logits[index, -1 - len(token_ids) : -1]  # each position predicts the next token
            mean_nll[index] = cross_entropy(target_logits, torch.tensor(token_ids, device=logits.device)).item()
        return mean_nll

    def _load_contexts(self, contexts: Sequence[str]) -> None:
        """Make the decoder continue from the end of each context."""
        if contexts == self._cached_contexts:
            self._decoder.rewind_to_prefixes()
        else:
            self._cached_contexts = contexts
            self._decoder.load_prefixes([self._chat_prefix_ids + self._encode(context) for context in contexts])

    def _generate_lines(
        self, logits: Tensor, indices: list[int], field: OutputField, rng: torch.Generator
    ) -> dict[int, str]:
        """Generate one line for each row. A question ends at its question mark, and is empty if it is truncated."""
        is_question = field.name == "question"
        generated_ids: dict[int, list[int]] = {index: [] for index in indices}
        active_indices = indices

        for step in range(field.max_tokens):
            next_token_logits = logits[:, -1]
            if step == 0:  # a line must not be empty
                next_token_logits[:, list(self._stop_token_ids)] = -torch.inf
            sampled_ids = _sample_top_k(next_token_logits, rng)

            active_indices = [index for index in active_indices if sampled_ids[index] not in self._stop_token_ids]
            for index in active_indices:
                generated_ids[index].append(sampled_ids[index])
            if active_indices:
                logits = self._decoder.append({index: [sampled_ids[index]] for index in active_indices}, "completion")

            if is_question:
                active_indices = [index for index in active_indices if not self._has_question_mark(sampled_ids[index])]
            if not active_indices:
                break

        if is_question:
            for index in active_indices:
                generated_ids[index].clear()
        return {index: str(self._tokenizer.decode(token_ids)).strip() for index, token_ids in generated_ids.items()}

    def _has_question_mark(self, token_id: int) -> bool:
        return any(mark in self._token_texts[token_id] for mark in _QUESTION_MARKS)

    def _encode(self, text: str, *, allow_special_tokens: bool = False) -> list[int]:
        """Tokenize `text`. By default, the name of a special token is ordinary text, as it must be in a document."""
        token_ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=not allow_special_tokens
        )
        return token_ids


def _sample_top_k(logits: Tensor, rng: torch.Generator) -> list[int]:
    top = logits.topk(_TOP_K)
    probabilities = (top.values / _TEMPERATURE).softmax(dim=1)
    choices = probabilities.multinomial(1, generator=rng)
    return top.indices.gather(1, choices).squeeze(1).tolist()


def _compute_scores(with_context: PairLoss, without_context: PairLoss) -> JsonObject:
    """Map the losses to scores. A context that lowers a loss by 1 or more gives the highest score."""
    fractions = {
        "relevance": without_context.question - with_context.question,
        "accuracy": (_WORST_ANSWER_NLL - with_context.answer) / (_WORST_ANSWER_NLL - _BEST_ANSWER_NLL),
        "context_support": without_context.answer - with_context.answer,
        "clarity": (_WORST_QUESTION_NLL - without_context.question) / (_WORST_QUESTION_NLL - _BEST_QUESTION_NLL),
    }
    score_range = MAX_SCORE - MIN_SCORE
    scores = {name: MIN_SCORE + score_range * min(1, max(0, fraction)) for name, fraction in fractions.items()}
    scores["overall"] = min(scores["relevance"], fmean(scores.values()))
    return {name: round(score) for name, score in scores.items()}
