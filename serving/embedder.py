"""The embedder: texts and media in, validated vectors and their contract out, wherever the model runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Self

import numpy as np

from vecpact.contract.dtypes import Dtype, get_min_cosine
from vecpact.contract.errors import InputError, VecpactError, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import ROLES, Probe, Role, check_token_ids, check_vectors
from vecpact.contract.provenance import compute_text_ids, normalize_and_tag
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.base import EmbeddingBackend, ListContracts
from vecpact.serving.backends.truncated import TruncatedBackend
from vecpact.serving.batch_executor import BatchExecutor
from vecpact.serving.bundle import Bundle, build_precision_error
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.media.encoder import MediaEncoder
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TextPreprocessor, TokenizedText, encode_text
from vecpact.utils.progress import create_progress_bar

_BLOCK_SIZE = 1024  # the number of texts that are tokenized and sorted by length together
_MAX_SPANS_WITHOUT_PROGRESS_BAR = 8


@dataclass(frozen=True)
class Embeddings:
    """The result of `Embedder.embed`.

    Attributes:
        vectors: A float32 array of shape (inputs, dimension) whose rows have unit length. From 16 dimensions on,
            each has a provenance tag in its lowest bits, which any change to its values destroys.
        contract: The contract under which the vectors were computed.
        truncated: The number of texts that were truncated at the token limit.
    """

    vectors: Vectors
    contract: Contract
    truncated: int


class Embedder:
    """Preprocesses inputs, runs them on a backend, and validates the vectors. `vecpact.load` creates one.

    It is thread-safe, and it is a context manager that calls `close`.

    Args:
        name: The name of the model.
        spec: The contract of the backend's vectors, with its records and probes.
        preprocessor: Adds prompts, tokenizes and truncates.
        backend: Runs the model. The embedder takes ownership of it.
        dimension: The dimension to truncate the vectors to, or None for the backend's.
        bundle: The bundle, if the model runs in this process.
        url: The endpoint, if the model runs on a server.
        precision_failure: Why the vectors must not be stored, if the dtype failed the export's precision check.

    Attributes:
        contract: The contract of the vectors, after any truncation.
        media_encoder: Embeds media, or is None for a model that embeds only text.
        reload_options: The options with which an index may load `bundle` again to match its own runtime and dtype.
            It is None unless one of the two was "auto".
    """

    def __init__(
        self,
        name: str,
        spec: EmbeddingSpec,
        preprocessor: TextPreprocessor,
        backend: EmbeddingBackend,
        *,
        dimension: int | None = None,
        bundle: Bundle | None = None,
        url: str | None = None,
        precision_failure: str | None = None,
    ) -> None:
        if dimension is not None:
            spec = spec.truncate(dimension)
            backend = TruncatedBackend(backend, dimension)

        self.name = name
        self.spec = spec
        self.contract = spec.contract
        self.preprocessor = preprocessor
        self.backend = backend
        self.bundle = bundle
        self.url = url
        self.precision_failure = precision_failure
        self.reload_options: LoadOptions | None = None
        self.media_encoder: MediaEncoder | None = None
        if spec.media_settings:
            self.media_encoder = MediaEncoder(backend, spec.media_settings, spec.media_probes, preprocessor)
        self._executor = BatchExecutor(backend.max_concurrent_batches)
        self._is_derived = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the model's threads and connections, which the embedders derived from this one use too.

        On a derived embedder, such as the result of `truncate`, it does nothing.
        """
        if not self._is_derived:
            self._executor.close()
            self.backend.close()

    def embed(
        self, texts: Iterable[str | Media], role: Role = "document", titles: Sequence[str] | None = None
    ) -> Embeddings:
        """Embed texts and media.

        Args:
            texts: The inputs, without a prompt. A recording must fit into one vector.
            role: "query" or "document". It selects the prompt.
            titles: One title for each document, with "" for a document that has none.

        Returns:
            One normalized and tagged vector for each input, in order, with the contract.

        Raises:
            InputError: If an argument or an input is invalid.
            InvalidVector: If the model returned a vector that is zero or not finite.
            ParityError: If the model does not reproduce a probe.
            ContractMismatch: If the model's server changed its contract.
        """
        inputs = _validate_inputs(texts, role, titles)
        titles = [""] * len(inputs) if titles is None else titles
        plain_texts = [value for value in inputs if isinstance(value, str)]
        if len(plain_texts) == len(inputs):
            vectors, truncated_count = self._embed_texts(plain_texts, role, titles)
        else:
            vectors, truncated_count = self._embed_texts_and_media(inputs, role, titles)

        text_ids = compute_text_ids([value if isinstance(value, str) else None for value in inputs], titles)
        return Embeddings(normalize_and_tag(vectors, self.contract, role, text_ids), self.contract, truncated_count)

    def embed_tokenized(self, texts: Sequence[TokenizedText], role: Role) -> Vectors:
        """Return one row for each text that `preprocessor` tokenized. The rows still need `normalize_and_tag`."""
        return self._embed_blocks([texts], len(texts), role)

    def truncate(self, dimension: int) -> Embedder:
        """Return an embedder that shares this model, and truncates its vectors to `dimension` and normalizes them.

        Raises:
            InputError: If `dimension` is less than 1 or greater than this embedder's.
        """
        return self._derive(self.backend, dimension)

    def with_backend(self, backend: EmbeddingBackend) -> Embedder:
        """Return an embedder that runs on `backend`, which wraps this embedder's backend. The caller closes it."""
        embedder = self._derive(backend)
        if self.media_encoder:
            embedder.media_encoder = self.media_encoder.with_backend(backend)
        return embedder

    def with_accepted_contracts(self, list_contracts: ListContracts) -> Embedder:
        """Return an embedder whose server may switch to any contract that `list_contracts(refresh)` returns.

        A model in this process never changes its contract, so its embedder returns itself.
        """
        backend = self.backend.with_accepted_contracts(list_contracts)
        return self if backend is self.backend else self.with_backend(backend)

    def verify_token_ids(self, probes: Sequence[Probe]) -> None:
        """Raise ParityError unless the tokenizer reproduces the probes' token ids. A substitute one is not checked."""
        if self.preprocessor.is_exact:
            token_ids = [self.preprocessor.tokenize([probe.text], probe.role)[0].token_ids for probe in probes]
            check_token_ids(probes, token_ids)

    def verify_probes(
        self, probes: Sequence[Probe], reference_dtype: str = Dtype.FLOAT32, *, low_latency: bool = False
    ) -> None:
        """Verify that this embedder reproduces the token ids and vectors of text probes.

        Args:
            probes: The probes.
            reference_dtype: The dtype that their vectors were computed in. The lower of its threshold and this
                embedder's applies.
            low_latency: Embed one probe at a time, like a query, so that a runtime need not load its bulk graph.

        Raises:
            ParityError: If a probe is not reproduced.
        """
        dtype = min(self.contract.dtype, reference_dtype, key=get_min_cosine)
        self.verify_token_ids(probes)
        batch_size = 1 if low_latency else max(1, len(probes))
        for role in ROLES:
            role_probes = [probe for probe in probes if probe.role == role]
            for batch in batched(role_probes, batch_size):
                check_vectors(batch, self.embed([probe.text for probe in batch], role=role).vectors, dtype)

    def check_precision(self) -> None:
        """Raise ParityError if this embedder's vectors are too inaccurate to be stored."""
        if self.precision_failure:
            raise build_precision_error(self.precision_failure)

    def check_available(self) -> None:
        """Raise VecpactError if the model's server does not respond."""
        self.backend.check_available()

    def get_notes(self) -> list[str]:
        """Return irregularities of the vectors so far that validation has corrected, as sentences for the user."""
        return self.backend.get_notes()

    @property
    def media_unavailable_reason(self) -> str | None:
        """Why this embedder cannot embed media, or None if it can."""
        return self.backend.media_unavailable_reason if self.media_encoder else f"{self.name} embeds only text"

    def check_media(self, media: Media) -> None:
        """Raise InputError for any problem with `media` that is detectable without decoding it."""
        self._get_media_encoder(media).check_media(media)

    def split_media(self, media: Media) -> list[Media]:
        """Return the parts of `media` that get one vector each: an image, or the spans of a recording's tracks."""
        return self._get_media_encoder(media).split_media(media)

    def embed_media(self, media: Media) -> MediaEmbedding:
        """Embed an image, or a recording that fits into one vector. The vector still needs `normalize_and_tag`."""
        self._check_open()
        encoder = self._get_media_encoder(media)
        return encoder.embed_span(encoder.get_single_span(media))

    def verify_media_probes(self, probes: Sequence[Probe], inputs: Iterable[str | Media]) -> None:
        """Raise ParityError unless this embedder reproduces the probes of the modalities that occur in `inputs`."""
        media = [value for value in inputs if isinstance(value, Media)]
        if media and probes:
            self._get_media_encoder(media[0]).verify_probes(probes, {value.modality for value in media})

    def _derive(self, backend: EmbeddingBackend, dimension: int | None = None) -> Embedder:
        embedder = Embedder(
            self.name,
            self.spec,
            self.preprocessor,
            backend,
            dimension=dimension,
            bundle=self.bundle,
            url=self.url,
            precision_failure=self.precision_failure,
        )
        embedder._executor = self._executor
        embedder._is_derived = True
        return embedder

    def _check_open(self) -> None:
        if self._executor.is_closed:
            raise VecpactError(f"the embedder of {self.name} is closed. Load the model again.")

    def _get_media_encoder(self, media: Media) -> MediaEncoder:
        if self.media_encoder is None:
            raise InputError(
                f"{self.name} embeds only text, so it cannot embed {media.name}. Use a multimodal model such as "
                "google/embeddinggemma-2."
            )
        return self.media_encoder

    def _embed_blocks(self, blocks: Iterable[Sequence[TokenizedText]], text_count: int, role: Role) -> Vectors:
        self._check_open()
        dimension = self.contract.dimension
        return self._executor.embed_blocks(self.backend, blocks, role, text_count=text_count, dimension=dimension)

    def _embed_texts(self, texts: Sequence[str], role: Role, titles: Sequence[str]) -> tuple[Vectors, int]:
        """Return the vectors and the number of truncated texts. A repeated text is embedded only once."""
        row_by_input: dict[tuple[str, str], int] = {}
        rows = [row_by_input.setdefault(pair, len(row_by_input)) for pair in zip(texts, titles, strict=True)]
        is_truncated: list[bool] = []

        def tokenize_blocks() -> Iterator[list[TokenizedText]]:
            for pairs in batched(row_by_input, _BLOCK_SIZE):
                block_texts, block_titles = zip(*pairs, strict=True)
                block = self.preprocessor.tokenize(block_texts, role, block_titles)
                is_truncated.extend(text.is_truncated for text in block)
                yield block

        vectors = self._embed_blocks(tokenize_blocks(), len(row_by_input), role)
        if len(row_by_input) < len(texts):
            vectors = vectors[rows]
        return vectors, sum(is_truncated[row] for row in rows)

    def _embed_texts_and_media(
        self, inputs: Sequence[str | Media], role: Role, titles: Sequence[str]
    ) -> tuple[Vectors, int]:
        text_by_row = {}
        span_by_row = {}
        for row, value in enumerate(inputs):
            if isinstance(value, Media):
                span_by_row[row] = self._get_media_encoder(value).get_single_span(value)
            else:
                text_by_row[row] = value

        vectors = np.empty((len(inputs), self.contract.dimension), np.float32)
        text_titles = [titles[row] for row in text_by_row]
        text_vectors, truncated_count = self._embed_texts(list(text_by_row.values()), role, text_titles)
        vectors[list(text_by_row)] = text_vectors

        show_progress = len(span_by_row) > _MAX_SPANS_WITHOUT_PROGRESS_BAR
        with create_progress_bar(show_progress, "Embedding media", len(span_by_row), " spans") as progress_bar:
            for row, span in span_by_row.items():
                vectors[row] = self._get_media_encoder(span).embed_span(span).vector
                progress_bar.update()
        return vectors, truncated_count


def _validate_inputs(texts: Iterable[str | Media], role: Role, titles: Sequence[str] | None) -> list[str | Media]:
    if role not in ROLES:
        raise InputError(f"role is {format_value(role)}, but it must be 'query' or 'document'")
    if isinstance(texts, str | bytes | Media):
        raise InputError("texts is one string or one Media object. Pass a list, such as [text].")
    inputs = list(texts)
    if titles is not None and (role != "document" or isinstance(titles, str) or len(titles) != len(inputs)):
        raise InputError("titles must be a list with one title for each text, and only documents can have titles")

    for row, value in enumerate(inputs):
        if not isinstance(value, Media):
            encode_text(value, f"text {row}")
        elif titles and titles[row]:
            raise InputError(f"input {row} is media, which cannot have a title. Put the title in its caption.")
    if titles is not None:
        for row, title in enumerate(titles):
            encode_text(title, f"title {row}")
    return inputs
