"""Protection of the files in an output directory that an export would replace."""

from collections.abc import Collection
from pathlib import Path

from vecpact.contract.errors import InputError
from vecpact.serving.bundle import list_bundle_files
from vecpact.utils.filesystem import TEMPORARY_SUFFIX, recover_directory


def check_bundle_output(directory: Path) -> None:
    """Raise InputError unless `directory` is absent, is empty, or contains a bundle and nothing else."""
    recover_directory(directory)
    if is_absent_or_empty(directory):
        return

    bundle_files = list_bundle_files(directory)
    if not bundle_files:
        raise InputError(f"{directory} exists and is not a bundle. Choose a new directory.")
    check_no_other_files(directory, bundle_files)


def is_absent_or_empty(directory: Path) -> bool:
    """Return whether `directory` does not exist or has no entries."""
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def check_no_other_files(directory: Path, generated_files: Collection[Path]) -> None:
    """Raise InputError if replacing `directory` would delete a file that is not in `generated_files`."""
    for parent, _, file_names in directory.walk():
        for file_name in file_names:
            path = parent / file_name
            if path not in generated_files and not _is_disposable(path):
                raise InputError(
                    f"{directory} contains {path.relative_to(directory)}, which vecpact did not write and would "
                    "delete. Move that file, or choose a new directory."
                )


def _is_disposable(path: Path) -> bool:
    is_temporary = path.name.startswith(".") and path.name.endswith(TEMPORARY_SUFFIX)
    return is_temporary or path.parent.name == "__pycache__"
