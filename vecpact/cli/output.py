"""Printing of results to stdout, as text or as JSON, and of log messages to stderr."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import override

import click
from tqdm import tqdm

from vecpact.contract.fingerprint import SHORT_FINGERPRINT_LENGTH
from vecpact.contract.redaction import redact_secrets

# Control characters other than tab and newline, and lone surrogates.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a document or a file name cannot send commands to the terminal."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def print_result(json_value: object, lines: Iterable[str], *, as_json: bool) -> None:
    """Print a command's result to stdout. Characters outside the terminal's encoding are escaped.

    Args:
        json_value: The result to print if `as_json` is true.
        lines: The result to print otherwise.
        as_json: The value of the --json flag.
    """
    text = json.dumps(json_value, indent=2) if as_json else escape_unprintable("\n".join(lines))
    encoding = sys.stdout.encoding
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def format_table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return one line for each row, with left-aligned columns."""
    column_widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [str(cell).ljust(width) for cell, width in zip(row, column_widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def format_size(byte_count: int) -> str:
    """Return a size with an SI prefix, such as "1.54MB"."""
    return tqdm.format_sizeof(byte_count, "B")


def shorten_fingerprint(fingerprint: str) -> str:
    """Return the prefix by which messages identify a contract."""
    return fingerprint[:SHORT_FINGERPRINT_LENGTH]


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the library's log messages to stderr until the block ends."""
    logger = logging.getLogger("vecpact")
    logger.setLevel(logging.INFO)
    handler = _StderrHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        message = escape_unprintable(redact_secrets(record.getMessage()))
        tqdm.write(message, file=sys.stderr)  # above any progress bar
