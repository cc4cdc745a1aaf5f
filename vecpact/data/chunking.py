"""Splitting of long texts into chunks that fit the token limit together with their prompt and title."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.data.documents import SourceDocument
from vecpact.serving.devices import get_cpu_count
from vecpact.serving.preprocessing import TextPreprocessor

DEFAULT_CHUNK_TOKENS = 512

# A chunk has at most this many characters for each token of the limit. That bounds the work for one chunk, and
# splits text that the tokenizer reads as a single unknown word.
_MAX_CHARACTERS_PER_TOKEN = 8
_MIN_TEXT_TOKENS = 4
_TITLE_CACHE_SIZE = 4096

# In order of preference.
_BOUNDARY_PATTERNS = (
    re.compile(r"\n(?=#{1,6} )"),  # before a Markdown heading
    re.compile(r"\n\s*\n"),  # between paragraphs
    re.compile(r"[.!?]['\")”’]?\s+|[。！？।]\s*"),  # between sentences
    re.compile(r"\n"),
    re.compile(r"\s+"),  # between words, or between sentences in Thai, which has no spaces between words
    re.compile(r"[，、；：,;]"),
)


class Chunk(NamedTuple):
    """A span of a document's text.

    Attributes:
        start: The offset of the first character.
        end: The offset after the last character.
        page: The page number, starting at 1. None if the document has no pages.
    """

    start: int
    end: int
    page: int | None = None


class Chunker:
    """Splits documents for one model.

    Args:
        preprocessor: The model's tokenizer and prompts.
        chunk_tokens: The maximum tokens in a chunk, including the prompt, the title and the special tokens.
            The model's own limit applies if it is lower. None disables splitting.

    Attributes:
        truncate_title: Returns the part of a title that is embedded with each chunk. Its results are cached.

    Raises:
        InputError: If the prompt and the special tokens leave too few tokens for text.
    """

    def __init__(self, preprocessor: TextPreprocessor, chunk_tokens: int | None) -> None:
        self._preprocessor = preprocessor
        self._is_enabled = chunk_tokens is not None
        self._max_tokens = preprocessor.max_tokens
        if chunk_tokens is not None:
            self._max_tokens = min(chunk_tokens, preprocessor.max_tokens)
        self._prompt_tokens = self._count_prefix_tokens(title="")
        self.truncate_title = lru_cache(_TITLE_CACHE_SIZE)(self._truncate_title)

        if self._is_enabled and self._max_tokens < self._prompt_tokens + _MIN_TEXT_TOKENS:
            raise InputError(
                f"chunks of {self._max_tokens} tokens are too small, because the prompt and the special tokens take "
                f"{self._prompt_tokens}. Create a new index with a larger {format_parameter('chunk_tokens')}."
            )

    def split_documents(
        self, documents: Sequence[SourceDocument], other_chunkers: Sequence[Chunker] = ()
    ) -> list[list[Chunk]]:
        """Split each document into chunks.

        Args:
            documents: The documents to split.
            other_chunkers: The chunkers of the index's other models, whose limits the chunks must fit too.

        Returns:
            For each document, chunks that cover all of its text except spans of whitespace. If splitting is enabled,
            no chunk crosses a page boundary.
        """
        if not self._is_enabled:
            return [[Chunk(0, len(source.document.text), 1 if source.is_paged else None)] for source in documents]

        chunkers = [self, *other_chunkers]
        indices_to_split: set[int] = set()
        for chunker in chunkers:
            indices_to_split.update(chunker._find_documents_to_split(documents))

        def split_document(index: int) -> list[Chunk]:
            return list(self._iter_chunks(documents[index], chunkers))

        chunks_by_document = [[Chunk(0, len(source.document.text))] for source in documents]
        indices = sorted(indices_to_split)
        with ThreadPoolExecutor(get_cpu_count()) as pool:  # the tokenizer takes most of the time, and releases the GIL
            for index, chunks in zip(indices, pool.map(split_document, indices), strict=True):
                if chunks:  # a blank text keeps its single chunk
                    chunks_by_document[index] = chunks
        return chunks_by_document

    def _truncate_title(self, title: str) -> str:
        """Limit a title to half of the tokens that remain after the prompt."""
        if not self._is_enabled or not title:
            return title

        max_tokens = (self._max_tokens + self._prompt_tokens) // 2
        if self._count_prefix_tokens(title) <= max_tokens:
            return title

        prefix = self._preprocessor.get_prompt("document", " ")
        return title[: self._find_chunk_end(prefix, title, 0, len(title), max_tokens)]

    def _count_prefix_tokens(self, title: str) -> int:
        return self._preprocessor.count_tokens([self._preprocessor.get_prompt("document", title)])[0]

    def _build_prefix(self, source: SourceDocument) -> str:
        return self._preprocessor.get_prompt("document", self.truncate_title(source.document.title))

    def _find_documents_to_split(self, documents: Sequence[SourceDocument]) -> list[int]:
        """Return the indices of the documents that have pages or do not fit one chunk."""
        max_characters = self._max_tokens * _MAX_CHARACTERS_PER_TOKEN
        texts = [self._build_prefix(source) + source.document.text[:max_characters] for source in documents]
        token_counts = self._preprocessor.count_tokens(texts)
        return [
            index
            for index, source in enumerate(documents)
            if source.is_paged or token_counts[index] > self._max_tokens or len(source.document.text) > max_characters
        ]

    def _iter_chunks(self, source: SourceDocument, chunkers: Sequence[Chunker]) -> Iterator[Chunk]:
        text = source.document.text
        pages = text.split("\f") if source.is_paged else [text]
        # Shortening a chunk for one tokenizer can add a token for another, so each gets one pass per chunker.
        passes = [(chunker, chunker._build_prefix(source)) for chunker in chunkers] * len(chunkers)

        start = 0
        for page_number, page in enumerate(pages, 1):
            page_end = start + len(page)
            while start < page_end:
                end = page_end
                for chunker, prefix in passes:
                    end = chunker._find_chunk_end(prefix, text, start, end, chunker._max_tokens)
                if text[start:end].strip():
                    yield Chunk(start, end, page_number if source.is_paged else None)
                start = end
            start += len("\f")

    def _find_chunk_end(self, prefix: str, text: str, start: int, max_end: int, max_tokens: int) -> int:
        """Return the end of the chunk that begins at `start`.

        Moving the end can change the last tokens, so each candidate is tokenized again.
        """
        available_tokens = max_tokens - self._preprocessor.special_token_count
        end = min(max_end, start + max_tokens * _MAX_CHARACTERS_PER_TOKEN)
        is_boundary = end == max_end
        while end > start + 1:
            token_starts = self._preprocessor.get_token_starts(prefix + text[start:end])
            if len(token_starts) > available_tokens:
                first_excess_offset = start + token_starts[available_tokens] - len(prefix)
                end = max(start + 1, min(end - 1, first_excess_offset))
            elif is_boundary:
                break
            end = _find_boundary(text, start, end)
            is_boundary = True
        return end


def _find_boundary(text: str, start: int, end: int) -> int:
    """Return the best offset at which to split, in the second half of `text[start:end]`."""
    middle = (start + end + 1) // 2
    for pattern in _BOUNDARY_PATTERNS:
        offsets = [match.end() for match in pattern.finditer(text, middle, end)]
        if offsets:
            return offsets[-1]

    while end > middle and unicodedata.category(text[end]).startswith("M"):  # a combining mark stays with its letter
        end -= 1
    return end
