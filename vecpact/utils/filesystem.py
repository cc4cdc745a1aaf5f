"""Atomic, durable replacement of files and directories: they appear complete or not at all."""

import ctypes
import fcntl
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from vecpact.contract.errors import InputError

TEMPORARY_SUFFIX = ".partial"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # also the value of RENAME_SWAP on macOS


def check_output_path(path: Path, suffix: str) -> None:
    """Raise InputError unless `path` can be written without replacing a file of another type, such as an input."""
    is_other_file_type = path.exists() and path.suffix != suffix
    if not path.parent.is_dir() or path.is_dir() or is_other_file_type:
        raise InputError(f"cannot write {path}. Name a {suffix} file in a directory that exists.")


def make_temporary_path(path: Path) -> Path:
    """Return an unused hidden name on the same file system as `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new file that replaces `path` if the block succeeds."""
    remove_abandoned_temporaries(path)
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file, _mark_in_use(temporary_path):
            yield file
            file.flush()
            os.fsync(file.fileno())
            temporary_path.replace(path)
        sync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def replace_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a new directory that replaces `directory` and all of its content if the block succeeds."""
    recover_directory(directory)
    staged_directory = make_temporary_path(directory)
    staged_directory.mkdir(parents=True)
    try:
        with _mark_in_use(staged_directory):
            yield staged_directory
            sync_tree(staged_directory)
            _publish_directory(staged_directory, directory)
    finally:
        shutil.rmtree(staged_directory, ignore_errors=True)


def recover_directory(directory: Path) -> None:
    """Restore `directory` and delete the temporary files if `replace_directory_atomically` was killed."""
    backup = _get_backup_path(directory)
    if backup.exists() and not directory.exists():
        backup.rename(directory)
    shutil.rmtree(backup, ignore_errors=True)
    remove_abandoned_temporaries(directory)


def remove_abandoned_temporaries(path: Path) -> None:
    """Delete the temporary files and directories of `path` whose process has ended."""
    for candidate in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}{TEMPORARY_SUFFIX}"):
        with suppress(OSError), _open_descriptor(candidate) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if candidate.is_dir():
                shutil.rmtree(candidate)
            else:
                candidate.unlink()


def sync_path(path: Path) -> None:
    """Write a file's content, or a directory's entries, to the disk."""
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)


def sync_tree(directory: Path) -> None:
    """Write a directory and everything below it to the disk."""
    for path in (*directory.rglob("*"), directory):
        sync_path(path)


def _publish_directory(staged_directory: Path, directory: Path) -> None:
    backup = _get_backup_path(directory)
    if not directory.exists():
        staged_directory.rename(directory)
    elif not _exchange_paths(staged_directory, directory):
        directory.rename(backup)  # after a kill here, `recover_directory` moves it back
        try:
            staged_directory.rename(directory)
        except OSError:
            backup.rename(directory)
            raise
    sync_path(directory.parent)
    shutil.rmtree(backup, ignore_errors=True)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths in one system call. Returns False where the file system cannot, as on NFS."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(bytes(first), bytes(second), _RENAME_EXCHANGE) == 0)
    if not hasattr(libc, "renameat2"):
        return False
    return bool(libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _get_backup_path(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.vecpact-backup")


@contextmanager
def _mark_in_use(path: Path) -> Iterator[None]:
    """Hold a lock that the system releases when this process ends."""
    with _open_descriptor(path) as descriptor:
        with suppress(OSError):  # where locks are unsupported, `remove_abandoned_temporaries` removes nothing
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
