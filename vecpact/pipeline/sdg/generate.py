"""The sdg stage: a language model writes questions about documents."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from typing import Self, TypedDict

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.data.readers.fields import Fields
from vecpact.data.sources import Sources
from vecpact.pipeline.dataset import (
    Passage,
    RetrievalDataset,
    read_documents,
    serialize_passages,
    write_beir,
    write_jsonl,
)
from vecpact.pipeline.sdg.llm import LanguageModel
from vecpact.pipeline.sdg.passages import PassageGroup, group_passages, sample_passages
from vecpact.pipeline.sdg.question_generator import QuestionGenerator
from vecpact.pipeline.sdg.questions import GeneratedQuestion, QuestionBatch
from vecpact.pipeline.stage import (
    InputPaths,
    check_output_outside_inputs,
    get_model_key,
    open_stage,
    parse_input_paths,
)
from vecpact.serving.embedder import Embedder
from vecpact.serving.endpoints import is_endpoint
from vecpact.utils.dependencies import require_extra
from vecpact.utils.json_files import write_json
from vecpact.utils.progress import create_progress_bar

logger = logging.getLogger("vecpact")

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
_BATCH_DIRECTORY = "waves"


class GenerationOptions(TypedDict, total=False):
    """The keywords of `sdg` that `tune` passes on."""

    llm: str | None
    llm_options: Mapping[str, object] | None
    concurrency: int
    max_passages: int
    tokens_per_question: int
    max_hops: int
    threshold: float
    format: str | None
    fields: Fields | None


@dataclass(frozen=True)
class GenerationResult:
    """The counts of an `sdg` run.

    Attributes:
        passages: The number of passages in the corpus.
        questions: The number of questions that were kept.
        dropped: The number of dropped questions, by reason.
        left_out: The numbers of omitted documents and passages, by reason.
        tokens: The numbers of "prompt" and "completion" tokens that the language model processed.
        generated: Always true. It tells later stages that a language model wrote the labels.
    """

    passages: int
    questions: int
    dropped: dict[str, int]
    left_out: dict[str, int]
    tokens: dict[str, int]
    generated: bool = True

    def to_json(self) -> JsonObject:
        """Return the result as the stage file stores it and `vecpact sdg --json` prints it."""
        return {
            "passages": self.passages,
            "questions": self.questions,
            "dropped": self.dropped,
            "left_out": self.left_out,
            "tokens": self.tokens,
            "generated": self.generated,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            passages=data["passages"],
            questions=data["questions"],
            dropped=data["dropped"],
            left_out=data["left_out"],
            tokens=data["tokens"],
            generated=data["generated"],
        )


def sdg(
    documents: InputPaths,
    embedder: Embedder,
    output: str | Path,
    *,
    llm: str | None = None,
    llm_options: Mapping[str, object] | None = None,
    concurrency: int = 8,
    max_passages: int = 1000,
    tokens_per_question: int = 100,
    max_hops: int = 3,
    threshold: float = 7,
    format: str | None = None,
    fields: Fields | None = None,
    progress: bool = False,
) -> GenerationResult:
    """Generate synthetic training data: questions about documents, each with the passages that answer it.

    Args:
        documents: Files or directories, in any text format that an index ingests.
        embedder: The embedding model, which determines the passage size and detects duplicate questions.
        output: The directory for the data set in BEIR's layout, and for questions.jsonl. A rerun with the same
            inputs resumes in it.
        llm: An OpenAI-compatible endpoint as http(s)://HOST/v1[#MODEL], with its key in VECPACT_LLM_KEY, or a model
            to run in this process. The default is a small local model.
        llm_options: Fields to add to the body of each request to an endpoint.
        concurrency: The maximum number of concurrent requests to an endpoint.
        max_passages: The maximum number of passages.
        tokens_per_question: One question is written for each this many tokens of text.
        max_hops: The maximum number of passages that a question needs, from 1 to 3.
        threshold: The lowest overall score, from 1 to 10, with which a question is kept.
        format: The format of the named files, instead of the one that their extension indicates.
        fields: The fields that hold each record's id, text and title.
        progress: Whether to show a progress bar.

    Returns:
        The counts of passages, questions and tokens.

    Raises:
        InputError: If a document is invalid, if no question is kept, or if `output` is inside the documents or
            belongs to a run with other inputs.
        VecpactError: If the extra `train` is not installed, or if the endpoint fails.
    """
    if max_hops < 1:
        raise InputError(f"{format_parameter('max_hops')} is {max_hops}, but it must be at least 1")
    paths = parse_input_paths(documents)
    llm = llm or DEFAULT_LLM
    llm_options = llm_options or {}
    check_output_outside_inputs(output, paths)

    sources = Sources(*paths, format=format, fields=fields)
    base_directory = paths[0].resolve().parent
    sample = sample_passages(read_documents(sources, base_directory), embedder.preprocessor, max_passages)
    groups = group_passages(sample.passages, embedder.preprocessor, tokens_per_question, max_hops)
    if not groups:
        raise InputError("the documents contain no text that is long enough to write questions about. Check the paths.")
    if sample.omitted_counts:
        counts = ", ".join(f"{count} {reason}" for reason, count in sample.omitted_counts.items())
        logger.info("Omitted: %s. The limit is set by %s.", counts, format_parameter("max_passages"))

    inputs = {
        "documents": hash_json(serialize_passages(sample.passages)),
        "model": get_model_key(embedder),
        "llm": hash_json([llm, llm_options]),
        "tokens_per_question": tokens_per_question,
        "max_hops": max_hops,
        "threshold": threshold,
    }
    stage = open_stage(output, "sdg", inputs)
    if stage.result:
        return GenerationResult.from_json(stage.result)

    language_model = _load_language_model(llm, concurrency, llm_options)
    generator = QuestionGenerator(language_model, embedder, sample.passages, threshold)
    batches = _batch_groups(groups, language_model.batch_size)
    total = _generate_batches(generator, batches, stage.directory / _BATCH_DIRECTORY, progress)
    if not total.questions:
        raise InputError(
            f"no question was kept; the reasons were {dict(total.dropped_counts)}. Try a larger model as "
            f"{format_parameter('llm')} or a lower {format_parameter('threshold')}, with a new output directory."
        )

    _write_dataset(stage.directory, sample.passages, total.questions)
    result = GenerationResult(
        passages=len(sample.passages),
        questions=len(total.questions),
        dropped=dict(total.dropped_counts),
        left_out=sample.omitted_counts,
        tokens=dict(total.token_counts),
    )
    stage.save_result(result.to_json())
    return result


def _load_language_model(llm: str, concurrency: int, request_options: Mapping[str, object]) -> LanguageModel:
    if is_endpoint(llm):
        require_extra("train", "a language model endpoint", "openai")
        from vecpact.pipeline.sdg.endpoint_llm import EndpointLanguageModel

        return EndpointLanguageModel(llm, concurrency, request_options)

    require_extra("train", "a local language model", "torch", "transformers")
    from vecpact.pipeline.sdg.local_llm import LocalLanguageModel

    return LocalLanguageModel(llm)


def _batch_groups(groups: Sequence[PassageGroup], batch_size: int) -> list[Sequence[PassageGroup]]:
    """Split sorted groups into batches in which all groups have the same number of passages."""
    batches: list[Sequence[PassageGroup]] = []
    for _, similar_groups in groupby(groups, key=lambda group: len(group.passage_ids)):
        batches.extend(batched(similar_groups, batch_size, strict=False))
    return batches


def _generate_batches(
    generator: QuestionGenerator, batches: Sequence[Sequence[PassageGroup]], directory: Path, progress: bool
) -> QuestionBatch:
    """Generate and store each batch that `directory` does not contain, and return all batches merged."""
    directory.mkdir(exist_ok=True)
    token_counts = [sum(group.token_count for group in groups) for groups in batches]

    total = QuestionBatch()
    with create_progress_bar(progress, "Writing questions", sum(token_counts), " tokens") as progress_bar:
        for index, groups in enumerate(batches):
            path = directory / f"{index}.json"
            if path.exists():
                batch = QuestionBatch.from_json(json.loads(path.read_bytes()))
                generator.restore_batch(batch)
            else:
                batch = generator.generate_batch(groups)
                write_json(path, batch.to_json())
            total.extend(batch)
            progress_bar.update(token_counts[index])
    return total


def _write_dataset(directory: Path, passages: dict[str, Passage], questions: Sequence[GeneratedQuestion]) -> None:
    queries = {}
    qrels = {}
    records = []
    for index, question in enumerate(questions):
        query_id = f"q{index}"
        queries[query_id] = question.question
        qrels[query_id] = {hop.passage_id: 1 for hop in question.hops}
        records.append({"id": query_id, **question.to_json()})

    write_beir(RetrievalDataset(passages, queries, {"train": qrels}), directory)
    write_jsonl(directory / "questions.jsonl", records)
