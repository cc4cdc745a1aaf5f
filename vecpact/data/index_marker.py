"""The file that marks a directory as an index."""

from pathlib import Path

STATE_FILE = "vecpact-index.json"


def is_index_directory(path: Path) -> bool:
    """Return whether `path` is a directory that contains an index's state file."""
    return (path / STATE_FILE).is_file()
