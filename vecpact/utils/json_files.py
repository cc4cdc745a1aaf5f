"""JSON files that are written atomically, and read with a check of their format version."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from vecpact.contract.errors import InputError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.utils.filesystem import write_atomically


def write_json(path: Path, content: object) -> None:
    """Replace the file at `path` atomically with `content` as JSON."""
    with write_atomically(path) as file:
        file.write(json.dumps(content).encode())


def write_versioned_json(path: Path, version: int, content: JsonObject) -> None:
    """Write `content` as `write_json` does, with `version` under the key "format"."""
    write_json(path, {"format": version, **content})


def read_json(path: Path, max_version: int | None, advice: str) -> AbstractContextManager[JsonObject]:
    """Return a context manager for the content of a JSON file. See `parse_versioned_json`."""
    return parse_versioned_json(str(path), lambda: json.loads(path.read_bytes()), max_version, advice)


@contextmanager
def parse_versioned_json(
    name: str, read: Callable[[], JsonObject], max_version: int | None, advice: str
) -> Iterator[JsonObject]:
    """Yield stored JSON, and report a missing key or an invalid value inside the block as corruption.

    Args:
        name: What the JSON is, for messages.
        read: Returns the parsed JSON.
        max_version: The highest value of the key "format" that can be read, or None if there is no such key.
        advice: The next step for the user if the JSON is corrupt.

    Raises:
        VecpactError: If the format version is higher than `max_version`.
        InputError: If `read` or the block fails on the content.
    """
    try:
        content = read()
        if max_version is not None and content["format"] > max_version:
            raise VecpactError(
                f"{name} has format {content['format']}, and this vecpact reads up to {max_version}. Upgrade vecpact."
            )
        yield content
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{name} is damaged ({cause}). {advice}") from error
