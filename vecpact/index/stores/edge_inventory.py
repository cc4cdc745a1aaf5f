"""Detects missing files in an index directory. The engine itself opens whatever remains, without an error."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vecpact.contract.errors import InputError
from vecpact.index.state import FORMAT_VERSION, RESTORE_ADVICE
from vecpact.index.stores.edge_files import POINTS_DIRECTORY, SEGMENTS_DIRECTORY
from vecpact.utils.filesystem import sync_path
from vecpact.utils.json_files import read_json, write_versioned_json

_INVENTORY_FILE = "vecpact-inventory.json"


@dataclass(frozen=True)
class Inventory:
    """What the engine held when the index was last closed cleanly.

    Attributes:
        segments: The names of the segment directories.
        point_count: The number of points.
        unoptimized_changes: The number of points that were written or deleted since the last HNSW build.
    """

    segments: list[str]
    point_count: int
    unoptimized_changes: int

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """Read the inventory of an index, or return None if the index was written to and not closed cleanly."""
        path = directory / _INVENTORY_FILE
        if not path.exists():
            return None
        with read_json(path, FORMAT_VERSION, "Delete it to open the index without this check.") as content:
            return cls(content["segments"], content["point_count"], content["unoptimized_changes"])

    def write(self, directory: Path) -> None:
        """Write the inventory file of an index."""
        content = {
            "segments": self.segments,
            "point_count": self.point_count,
            "unoptimized_changes": self.unoptimized_changes,
        }
        write_versioned_json(directory / _INVENTORY_FILE, FORMAT_VERSION, content)

    @staticmethod
    def remove(directory: Path) -> None:
        """Durably remove the inventory file of an index."""
        (directory / _INVENTORY_FILE).unlink(missing_ok=True)
        sync_path(directory)

    def check_point_count(self, directory: Path, point_count: int) -> None:
        """Raise InputError if the engine loaded fewer points than the index had when it was closed."""
        if point_count < self.point_count:
            cause = f"it holds {point_count} of the {self.point_count} points that it had when it was closed"
            raise _build_damage_error(directory, cause)


def list_segments(directory: Path) -> list[str]:
    """Return the names of the segments that have a version file. The engine deletes any other segment."""
    version_files = directory.glob(f"{POINTS_DIRECTORY}/{SEGMENTS_DIRECTORY}/*/version.info")
    return sorted(file.parent.name for file in version_files)


def check_segments(directory: Path, inventory: Inventory | None) -> None:
    """Raise InputError if the index has no segment, or lacks one that `inventory` lists."""
    segments = list_segments(directory)
    if not segments:
        raise InputError(
            f"{directory} is damaged: {POINTS_DIRECTORY}/ or all of its segments are missing. {RESTORE_ADVICE}"
        )

    missing_segments = set(inventory.segments) - set(segments) if inventory else set()
    if missing_segments:
        cause = f"{POINTS_DIRECTORY}/{SEGMENTS_DIRECTORY}/{min(missing_segments)} is missing or incomplete"
        raise _build_damage_error(directory, cause)


def _build_damage_error(directory: Path, cause: str) -> InputError:
    return InputError(
        f"{directory} is damaged: {cause}. {RESTORE_ADVICE} To open what remains, delete {_INVENTORY_FILE} in it."
    )
