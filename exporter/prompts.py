"""Selection of a checkpoint's prompts. Many models were trained with prompts that their files do not declare."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import Role
from vecpact.contract.records import PromptPolicy
from vecpact.serving.hub import ADAPTER_CONFIG_FILE, HUB_ID
from vecpact.serving.preprocessing import encode_text


@dataclass(frozen=True)
class PromptFamily:
    """Models that were trained with the same prompts.

    Attributes:
        name: The name of the family in messages.
        name_pattern: A regular expression that matches in a member's name, between word boundaries.
        query_prompt: The prefix of a query.
        document_prompt: The prefix of a document.
        weights_hash_prefix: The start of one member's weights hash, which identifies a copy under any name.
    """

    name: str
    name_pattern: str
    query_prompt: str
    document_prompt: str
    weights_hash_prefix: str | None = None


@dataclass(frozen=True)
class FamilyMatch:
    """A family that a checkpoint may belong to.

    Attributes:
        family: The family.
        matched_name: The name or the weights hash that matched.
        is_certain: False for a path, which anyone can choose, and for a name that only mentions the family.
    """

    family: PromptFamily
    matched_name: str
    is_certain: bool


@dataclass(frozen=True)
class PromptSelection:
    """The prompts of a bundle.

    Attributes:
        policy: The prompts.
        origin: Where they came from, as a phrase that is logged and stored in the manifest.
    """

    policy: PromptPolicy
    origin: str


_FAMILIES = (
    PromptFamily("E5 instruct", r"(multilingual-)?e5-([\w-]*instruct|mistral)", "Instruct: {task}\nQuery: ", ""),
    PromptFamily("E5", r"(multilingual-)?e5-(small|base|large)", "query: ", "passage: ", "sha256:bc2a3d0e4a03eb4c"),
    PromptFamily(
        "Nomic", r"modernbert-embed|nomic-embed-text", "search_query: ", "search_document: ", "sha256:8191c679fa11e367"
    ),
    PromptFamily("EmbeddingGemma", r"embeddinggemma", "task: search result | query: ", "title: none | text: "),
    PromptFamily("Nemotron", r"llama-nemotron-embed|(llama-[\d.]+-)?nv-embedqa", "query: ", "passage: "),
    PromptFamily("Qwen3", r"qwen3-embedding", "Instruct: {task}\nQuery:", ""),
    PromptFamily("BGE", r"bge-(small|base|large)-en", "Represent this sentence for searching relevant passages: ", ""),
    PromptFamily(
        "Chinese BGE", r"bge-(small|base|large)-zh(?!-noinstruct)", "为这个句子生成表示以用于检索相关文章：", ""
    ),
)

# For each file of a checkpoint, a regular expression whose group is the name of the model or of its base model.
_MODEL_CARD_FILE = "README.md"
_MODEL_NAME_PATTERNS = {
    "config.json": r'"_name_or_path":\s*"(.*?)/?"',
    ADAPTER_CONFIG_FILE: r'"base_model_name_or_path":\s*"(.*?)/?"',
    _MODEL_CARD_FILE: r"^(?:base_model:\s*(?:- )?|model-index:\s*- name: )['\"]?([^\s'\"]+)",
}

# The names under which checkpoints declare their retrieval prompts, in order of preference.
_QUERY_PROMPT_NAMES = ("query", "search_query", "retrieval.query", "retrieval-query")
_DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus", "search_document", "retrieval.passage", "retrieval-document")

_PLACEHOLDER_PATTERN = re.compile(r"\{\w+\}")
_MAX_NAME_LENGTH = 200  # in messages


def match_family(model_name: str, directory: Path, weights_hash: str) -> FamilyMatch | None:
    """Find a checkpoint's prompt family from its weights, its Hub id, or the base model that its files name.

    Args:
        model_name: The Hub id or path that the user passed.
        directory: The checkpoint's directory.
        weights_hash: The hash of its weights, or "" if they are not loaded.

    Returns:
        The first certain match, or else the first uncertain match, or else None.
    """
    for family in _FAMILIES:
        if family.weights_hash_prefix and weights_hash.startswith(family.weights_hash_prefix):
            return FamilyMatch(family, weights_hash, is_certain=True)

    matches = []
    for name, is_path in _iter_model_names(model_name, directory):
        normalized_name = Path(name).name.lower().replace("_", "-")
        for family in _FAMILIES:
            if name_match := re.search(rf"\b({family.name_pattern})\b", normalized_name):
                matches.append(FamilyMatch(family, name, is_certain=not is_path and name_match.start() == 0))
    return max(matches, key=lambda match: match.is_certain, default=None)


def select_prompts(
    *,
    query_override: str | None,
    document_override: str | None,
    declared_prompts: Mapping[str, str | None],
    default_prompt_name: str | None,
    family_match: FamilyMatch | None,
) -> PromptSelection:
    """Take each prompt from the user's options, or else from the checkpoint, or else from the checkpoint's family.

    Args:
        query_override: The user's query prompt, if any.
        document_override: The user's document prompt, if any.
        declared_prompts: The prompts in the checkpoint's files, by name.
        default_prompt_name: The name of the declared prompt that applies to a role without a prompt of its own.
        family_match: The result of `match_family`.

    Raises:
        InputError: If the prompts are ambiguous, or one of them has an unfilled placeholder.
    """
    query_prompt = _find_declared_prompt(_QUERY_PROMPT_NAMES, declared_prompts, default_prompt_name)
    document_prompt = _find_declared_prompt(_DOCUMENT_PROMPT_NAMES, declared_prompts, default_prompt_name)
    has_any_override = query_override is not None or document_override is not None
    has_both_overrides = query_override is not None and document_override is not None

    if query_prompt or document_prompt:
        origin = "the checkpoint"
    elif family_match and family_match.is_certain:
        query_prompt = family_match.family.query_prompt
        document_prompt = family_match.family.document_prompt
        origin = f"the {family_match.family.name} family"
    elif family_match and not has_both_overrides:
        raise _build_uncertain_family_error(family_match)
    elif any(declared_prompts.values()) and not has_any_override:
        raise _build_unknown_prompt_names_error(declared_prompts)
    else:
        origin = "the checkpoint, which has none"

    if has_any_override:
        has_other_source = bool(query_prompt or document_prompt) and not has_both_overrides
        origin = f"the options and {origin}" if has_other_source else "the options"
    query_prompt = query_prompt if query_override is None else query_override
    document_prompt = document_prompt if document_override is None else document_override

    _check_prompt(query_prompt, "query")
    _check_prompt(document_prompt, "document")
    return PromptSelection(PromptPolicy.from_prompts(query_prompt, document_prompt), origin)


def _iter_model_names(model_name: str, directory: Path) -> Iterator[tuple[str, bool]]:
    """Yield each name of the checkpoint and of its base model, and whether that name is a path."""
    yield model_name, Path(model_name).is_dir()

    is_in_hub_cache = directory.parent.name == "snapshots"  # models--OWNER--NAME/snapshots/REVISION
    yield (directory.parent.parent.name if is_in_hub_cache else directory.name), True

    for file_name, pattern in _MODEL_NAME_PATTERNS.items():
        path = directory / file_name
        if not path.is_file():
            continue
        for name in re.findall(pattern, path.read_text("utf-8", "replace"), re.MULTILINE):
            is_hub_id = bool(HUB_ID.fullmatch(name))
            is_model_card_name = file_name == _MODEL_CARD_FILE and "/" not in name
            yield name, not (is_hub_id or is_model_card_name)


def _find_declared_prompt(
    names: Sequence[str], declared_prompts: Mapping[str, str | None], default_prompt_name: str | None
) -> str:
    # sentence-transformers saves empty prompts for a model that has none, so an empty prompt declares nothing.
    prompts_by_name = {name.lower(): prompt for name, prompt in declared_prompts.items() if prompt}
    for name in names:
        if name in prompts_by_name:
            return prompts_by_name[name]
    if default_prompt_name:
        return declared_prompts[default_prompt_name] or ""
    return ""


def _check_prompt(prompt: str, role: Role) -> None:
    encode_text(prompt, f"the {role} prompt")
    if placeholder := _PLACEHOLDER_PATTERN.search(prompt):
        raise InputError(
            f"the {role} prompt {format_value(prompt)} has an unfilled {placeholder[0]}. Pass the complete prompt with "
            f"{format_parameter(f'{role}_prompt')}."
        )


def _build_uncertain_family_error(match: FamilyMatch) -> InputError:
    family = match.family
    return InputError(
        f"the name {format_value(match.matched_name, _MAX_NAME_LENGTH)} suggests the {family.name} family, but the "
        f"checkpoint's files declare no prompts. Export it with {format_parameter('query_prompt')} and "
        f"{format_parameter('document_prompt')}: {family.query_prompt!r} and {family.document_prompt!r} for that "
        "family, or '' for no prompt."
    )


def _build_unknown_prompt_names_error(declared_prompts: Mapping[str, str | None]) -> InputError:
    return InputError(
        f"the checkpoint has prompts named {', '.join(declared_prompts)}, and it is not clear which of them are for "
        f"retrieval. Pass {format_parameter('query_prompt')} and {format_parameter('document_prompt')} ('' for no "
        "prompt)."
    )
