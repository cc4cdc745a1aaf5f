"""Reading of texts from a file, and writing of their vectors to a .npy file."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import IO

from numpy.lib.format import write_array_header_1_0

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import Role
from vecpact.data.documents import Document, IngestIssue, SourceDocument
from vecpact.data.readers.fields import Fields
from vecpact.data.sources import Sources
from vecpact.serving.embedder import Embedder
from vecpact.serving.preprocessing import join_title_and_text
from vecpact.utils.filesystem import check_output_path, write_atomically
from vecpact.utils.progress import create_progress_bar

logger = logging.getLogger("vecpact")

_BATCH_SIZE = 1024
_NPY_DTYPE = "<f4"  # little-endian float32


@dataclass(frozen=True)
class EmbeddingFileResult:
    """The result of `embed_to_file`.

    Attributes:
        row_count: The number of vectors in the file.
        truncated_count: The number of texts that were truncated to the model's token limit.
        contract: The contract of the vectors.
    """

    row_count: int
    truncated_count: int
    contract: Contract

    def to_json(self) -> JsonObject:
        """Return the result as `vecpact embed --json` prints it."""
        return {
            "rows": self.row_count,
            "truncated": self.truncated_count,
            "fingerprint": self.contract.fingerprint,
            "contract": self.contract.to_json(),
        }


def create_text_sources(path: str, input_format: str | None = None, fields: Fields | None = None) -> Sources:
    """Return the sources for `path`. By default, each line of stdin or of a .txt file is a separate text."""
    if not input_format:
        is_plain_text = Path(path).suffix.lower() in (".txt", "") and not Path(path).is_dir()
        input_format = "lines" if is_plain_text else None
    return Sources(path, format=input_format, fields=fields)


def iter_calibration_texts(sources: Sources) -> Iterator[str]:
    """Yield each document's title and text. Skipped records are ignored, and a rejected one raises InputError."""
    for record in sources.read(Path.cwd()):
        if isinstance(record, SourceDocument):
            yield join_title_and_text(record.document.title, record.document.text)
        elif record.status == "rejected":
            raise InputError(str(record))


def embed_to_file(embedder: Embedder, sources: Sources, output_path: Path, role: Role) -> EmbeddingFileResult:
    """Embed each record of `sources`, and write the vectors in the same order to a .npy file.

    Args:
        embedder: The model.
        sources: The records to embed.
        output_path: The file to write. It is replaced only after all records have been embedded.
        role: Selects the prompt. Titles are used only for documents.

    Raises:
        InputError: If a record is invalid or empty. Omitting its row would misalign all following rows.
    """
    check_output_path(output_path, ".npy")
    dimension = embedder.contract.dimension
    include_media = embedder.spec.media_settings is not None
    documents = map(_require_document, sources.read(Path.cwd(), include_media))

    row_count = 0
    truncated_count = 0
    with (
        write_atomically(output_path) as file,
        create_progress_bar(True, "Embedding", sources.get_total_size(include_media), "B") as progress_bar,
    ):
        # numpy pads the header, so it can be overwritten with the final row count without moving the data.
        _write_header(file, 0, dimension)
        for batch in batched(documents, _BATCH_SIZE, strict=False):
            titles = [document.title for document in batch] if role == "document" else None
            embeddings = embedder.embed([document.media or document.text for document in batch], role, titles)
            file.write(embeddings.vectors.astype(_NPY_DTYPE).tobytes())
            row_count += len(batch)
            truncated_count += embeddings.truncated
            progress_bar.update(sources.bytes_read - progress_bar.n)
        file.seek(0)
        _write_header(file, row_count, dimension)

    if truncated_count:
        logger.warning(
            "%d texts were truncated to the model's limit of %d tokens",
            truncated_count,
            embedder.preprocessor.max_tokens,
        )
    return EmbeddingFileResult(row_count, truncated_count, embedder.contract)


def _write_header(file: IO[bytes], row_count: int, dimension: int) -> None:
    write_array_header_1_0(file, {"descr": _NPY_DTYPE, "fortran_order": False, "shape": (row_count, dimension)})


def _require_document(record: SourceDocument | IngestIssue) -> Document:
    if isinstance(record, IngestIssue):
        raise InputError(f"{record}. Nothing was written.")
    if record.document.is_empty:
        raise InputError(f"{record.location}: the text is empty. Add a text or remove the record. Nothing was written.")
    return record.document
