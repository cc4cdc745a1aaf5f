"""The settings whose hashes are a contract's `model_revision`, `processor_revision` and `prompt_policy`.

Every key and value that `to_json` writes is part of stored fingerprints and must never change. An optional key is
omitted while it has its default. Each record keeps the keys that this version does not know in `unknown_fields`, so
that a record from a later version keeps its hash.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from vecpact.contract.fingerprint import compute_revision
from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import Role

TITLE_PLACEHOLDER = "{title}"
_NO_TITLE = "title: none"  # in EmbeddingGemma's document prompt


class PoolingMode(StrEnum):
    """How token embeddings are combined into one vector. The values are those of sentence-transformers."""

    MEAN = "mean"
    CLS = "cls"
    MAX = "max"
    LAST_TOKEN = "lasttoken"
    WEIGHTED_MEAN = "weightedmean"
    MEAN_SQRT_LENGTH = "mean_sqrt_len_tokens"


@dataclass(frozen=True)
class ModelRecord:
    """The architecture and the weights of a checkpoint.

    Attributes:
        architecture: The `model_type` of the transformers config.
        settings: The config's values that differ from the architecture's defaults.
        weights_hash: The hash of the transformer's weights.
        heads: The type, settings and weights hash of each module that follows the transformer, except pooling.
        code_hash: The hash of custom code that replaces a built-in architecture.
        media: The settings of the vision and audio encoders, and a hash of all weights including theirs.
    """

    architecture: str
    settings: JsonObject
    weights_hash: str
    heads: list[JsonObject]
    code_hash: str | None = None
    media: JsonObject | None = None
    unknown_fields: JsonObject = field(default_factory=dict)

    @property
    def revision(self) -> str:
        """The `model_revision` of a contract."""
        return compute_revision(self.to_json())

    def to_json(self) -> JsonObject:
        """Return the record as it is hashed and stored."""
        data = {
            "architecture": self.architecture,
            "settings": self.settings,
            "weights": self.weights_hash,
            "heads": self.heads,
            "code": self.code_hash,
            "media": self.media,
        }
        return _drop_none(data) | self.unknown_fields

    @classmethod
    def from_json(cls, data: JsonObject) -> ModelRecord:
        """Parse the result of `to_json`."""
        record = cls(
            architecture=data["architecture"],
            settings=data["settings"],
            weights_hash=data["weights"],
            heads=data["heads"],
            code_hash=data.get("code"),
            media=data.get("media"),
        )
        return replace(record, unknown_fields=_find_unknown_fields(data, record.to_json()))


@dataclass(frozen=True)
class MediaSettings:
    """How images, audio and video are preprocessed.

    Attributes:
        image_tokens: The maximum number of tokens of an image.
        image_pixels: The number of pixels that an image is resized to.
        frame_tokens: The maximum number of tokens of a video frame.
        frame_rate: The number of video frames that are sampled per second.
        sample_rate: The audio sample rate in Hz.
        span_seconds: The maximum duration that one vector covers.
        decoding: The version of the rules that convert a file to pixels or samples.
        features_hash: The hash of the settings of the model's feature extractors.
    """

    image_tokens: int
    image_pixels: int
    frame_tokens: int
    frame_rate: float
    sample_rate: int
    span_seconds: float
    decoding: str
    features_hash: str
    unknown_fields: JsonObject = field(default_factory=dict)

    def to_json(self) -> JsonObject:
        """Return the settings as they are hashed and stored."""
        return {
            "image_tokens": self.image_tokens,
            "image_pixels": self.image_pixels,
            "frame_tokens": self.frame_tokens,
            "frame_rate": self.frame_rate,
            "sample_rate": self.sample_rate,
            "span_seconds": self.span_seconds,
            "decoding": self.decoding,
            "features": self.features_hash,
            **self.unknown_fields,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> MediaSettings:
        """Parse the result of `to_json`."""
        settings = cls(
            image_tokens=data["image_tokens"],
            image_pixels=data["image_pixels"],
            frame_tokens=data["frame_tokens"],
            frame_rate=data["frame_rate"],
            sample_rate=data["sample_rate"],
            span_seconds=data["span_seconds"],
            decoding=data["decoding"],
            features_hash=data["features"],
        )
        return replace(settings, unknown_fields=_find_unknown_fields(data, settings.to_json()))


@dataclass(frozen=True)
class ProcessorRecord:
    """How a text becomes token ids, and how token embeddings become one vector.

    For an endpoint whose tokenizer is not part of its contract, the three hashes are None and `pooling` is empty.

    Attributes:
        max_tokens: The token limit, including the prompt and the special tokens.
        prefix_token_ids: The special tokens before the text, such as [CLS].
        suffix_token_ids: The special tokens after the text, such as [SEP].
        truncation_side: The side from which tokens over the limit are removed.
        truncation_keeps_prompt: Whether truncation on the left removes the start of the text and not the prompt.
        pooling: The pooling modes, whose results are concatenated.
        include_prompt: Whether pooling includes the tokens of the prompt.
        vocabulary_hash: The hash of the tokenizer's model and added tokens.
        normalizer_hash: The hash of the tokenizer's normalizer, which includes lower-casing.
        pre_tokenizer_hash: The hash of the tokenizer's pre-tokenizer.
        media: The preprocessing of media, or None for a model that embeds only text.
    """

    max_tokens: int
    prefix_token_ids: tuple[int, ...] = ()
    suffix_token_ids: tuple[int, ...] = ()
    truncation_side: Literal["left", "right"] = "right"
    truncation_keeps_prompt: bool = False
    pooling: tuple[PoolingMode, ...] = ()
    include_prompt: bool = True
    vocabulary_hash: str | None = None
    normalizer_hash: str | None = None
    pre_tokenizer_hash: str | None = None
    media: MediaSettings | None = None
    unknown_fields: JsonObject = field(default_factory=dict)

    @property
    def revision(self) -> str:
        """The `processor_revision` of a contract."""
        return compute_revision(self.to_json())

    def to_json(self) -> JsonObject:
        """Return the record as it is hashed and stored."""
        data = {
            "vocabulary": self.vocabulary_hash,
            "normalizer": self.normalizer_hash,
            "pre_tokenizer": self.pre_tokenizer_hash,
            "opening_tokens": list(self.prefix_token_ids),
            "closing_tokens": list(self.suffix_token_ids),
            "max_tokens": self.max_tokens,
            "truncation_side": self.truncation_side,
            "pooling": [mode.value for mode in self.pooling] or None,
            "include_prompt": self.include_prompt,
            "truncation_keeps_prompt": self.truncation_keeps_prompt or None,
            "media": self.media.to_json() if self.media else None,
        }
        return _drop_none(data) | self.unknown_fields

    @classmethod
    def from_json(cls, data: JsonObject) -> ProcessorRecord:
        """Parse the result of `to_json`."""
        record = cls(
            max_tokens=data["max_tokens"],
            prefix_token_ids=tuple(data["opening_tokens"]),
            suffix_token_ids=tuple(data["closing_tokens"]),
            truncation_side=data["truncation_side"],
            truncation_keeps_prompt=data.get("truncation_keeps_prompt", False),
            pooling=tuple(map(PoolingMode, data.get("pooling", ()))),
            include_prompt=data["include_prompt"],
            vocabulary_hash=data.get("vocabulary"),
            normalizer_hash=data.get("normalizer"),
            pre_tokenizer_hash=data.get("pre_tokenizer"),
            media=MediaSettings.from_json(data["media"]) if "media" in data else None,
        )
        return replace(record, unknown_fields=_find_unknown_fields(data, record.to_json()))


@dataclass(frozen=True)
class PromptPolicy:
    """The text that precedes each query and each document.

    Attributes:
        query_prompt: The prefix of a query.
        document_prompt: The prefix of a document without a title.
        title_template: The prefix of a document with a title, which replaces `TITLE_PLACEHOLDER`.
        media: The prompt of media, and the order of a caption and its media.
    """

    query_prompt: str
    document_prompt: str
    title_template: str
    media: JsonObject | None = None
    unknown_fields: JsonObject = field(default_factory=dict)

    @classmethod
    def from_prompts(cls, query_prompt: str, document_prompt: str) -> PromptPolicy:
        """Create a policy in which a title follows the document prompt, or fills its "title: none"."""
        if _NO_TITLE in document_prompt:
            title_template = document_prompt.replace(_NO_TITLE, f"title: {TITLE_PLACEHOLDER}")
        else:
            title_template = f"{document_prompt}{TITLE_PLACEHOLDER} "
        return cls(query_prompt, document_prompt, title_template)

    @property
    def revision(self) -> str:
        """The `prompt_policy` of a contract."""
        return compute_revision(self.to_json())

    def get_prompt(self, role: Role, title: str = "") -> str:
        """Return the text that precedes an input of this role and title."""
        if title:
            template = self.title_template
        elif role == "query":
            template = self.query_prompt
        else:
            template = self.document_prompt
        return template.replace(TITLE_PLACEHOLDER, title)

    def to_json(self) -> JsonObject:
        """Return the policy as it is hashed and stored."""
        data = {
            "query_prompt": self.query_prompt,
            "document_prompt": self.document_prompt,
            "titled_prompt": self.title_template,
            "media": self.media,
        }
        return _drop_none(data) | self.unknown_fields

    @classmethod
    def from_json(cls, data: JsonObject) -> PromptPolicy:
        """Parse the result of `to_json`."""
        policy = cls(data["query_prompt"], data["document_prompt"], data["titled_prompt"], data.get("media"))
        return replace(policy, unknown_fields=_find_unknown_fields(data, policy.to_json()))


@dataclass(frozen=True)
class Records:
    """The three records of a model."""

    model: ModelRecord
    processor: ProcessorRecord
    prompts: PromptPolicy

    def to_json(self) -> JsonObject:
        """Return each record under the name of the contract field that contains its hash."""
        return {
            "model_revision": self.model.to_json(),
            "processor_revision": self.processor.to_json(),
            "prompt_policy": self.prompts.to_json(),
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Records:
        """Parse the result of `to_json`."""
        return cls(
            model=ModelRecord.from_json(data["model_revision"]),
            processor=ProcessorRecord.from_json(data["processor_revision"]),
            prompts=PromptPolicy.from_json(data["prompt_policy"]),
        )


def _drop_none(data: JsonObject) -> JsonObject:
    return {key: value for key, value in data.items() if value is not None}


def _find_unknown_fields(data: JsonObject, parsed: JsonObject) -> JsonObject:
    return {key: value for key, value in data.items() if key not in parsed}
