"""The reader for PDF files."""

import logging
from contextlib import closing
from io import BufferedReader, BytesIO

from vecpact.contract.errors import InputError, format_value
from vecpact.data.documents import MAX_RECORD_SIZE, RECORD_TOO_LARGE, SourceLocation

logger = logging.getLogger("vecpact")

_LINE_END_HYPHEN = "\ufffe"  # how pdfium returns a hyphen at the end of a line


def read_pdf_text(file: BufferedReader, location: SourceLocation) -> str:
    """Extract the text of a PDF file.

    Args:
        file: The open file.
        location: Names the file in the warning about pages without text.

    Returns:
        The text of the pages, separated by form feeds.

    Raises:
        InputError: If the file is corrupt or encrypted, or if its text is over the size limit.
    """
    import pypdfium2

    pages = []
    character_count = 0
    try:
        source = file if file.seekable() else BytesIO(file.read())
        with closing(pypdfium2.PdfDocument(source)) as document:
            for page in document:
                with closing(page):
                    text = page.get_textpage().get_text_range()
                pages.append(text.replace("\r\n", "\n").replace("\f", "\n").replace(_LINE_END_HYPHEN, ""))
                character_count += len(text)
                if character_count > MAX_RECORD_SIZE:
                    raise InputError(RECORD_TOO_LARGE)
    except pypdfium2.PdfiumError as error:
        raise InputError(f"the file is not a readable PDF ({error}); repair it or remove its password") from error

    blank_page_numbers = [number for number, text in enumerate(pages, 1) if not text.strip()]
    if 0 < len(blank_page_numbers) < len(pages):
        logger.warning(
            "%s: %d of %d pages are blank or scanned: %s",
            location,
            len(blank_page_numbers),
            len(pages),
            format_value(blank_page_numbers),
        )
    return "\f".join(pages)
