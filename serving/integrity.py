"""Checks that the bytes which a library reads from a file are the bytes that were hashed."""

import hashlib
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from vecpact.contract.errors import InputError, Refused

_READ_BYTES = 2**18
_MAX_CACHED_HASHES = 65536
_TIMESTAMP_RESOLUTION_NS = 20_000_000  # two writes this close together can leave the same change time


class _FileVersion(NamedTuple):
    """Changes with every write. A program can restore a file's modification time, but not its change time."""

    device: int
    inode: int
    size: int
    change_time_ns: int

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> "_FileVersion":
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns)


_hashes_by_version: dict[_FileVersion, str] = {}


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`. A file that has not changed is read once per process."""
    with path.open("rb") as file:
        return _hash_descriptor(file.fileno())


def check_hash(path: Path, expected: str, advice: str) -> None:
    """Raise InputError, with `advice` as the next step, unless the file exists and has the `expected` SHA-256."""
    if not path.is_file() or hash_file(path) != expected:
        raise InputError(f"{path} is missing or does not match its SHA-256 hash. {advice}")


def _hash_descriptor(descriptor: int) -> str:
    version = _FileVersion.from_stat(os.fstat(descriptor))
    cached_hash = _hashes_by_version.get(version)
    if cached_hash:
        return cached_hash

    is_recent = abs(time.time_ns() - version.change_time_ns) < _TIMESTAMP_RESOLUTION_NS
    hasher = hashlib.sha256()
    offset = 0
    while block := os.pread(descriptor, _READ_BYTES, offset):  # threads and forked processes share the file position
        hasher.update(block)
        offset += len(block)
    if not is_recent:
        if len(_hashes_by_version) >= _MAX_CACHED_HASHES:
            _hashes_by_version.clear()
        _hashes_by_version[version] = hasher.hexdigest()
    return hasher.hexdigest()


class PinnedFiles:
    """Open descriptors of the files that a library loads and may keep memory-mapped.

    Replacing or deleting a file after the load is harmless, because the mapping keeps the old inode. Overwriting it
    in place changes the loaded weights, so each use of them goes inside `verify_content`.
    """

    def __init__(self, hashes: Mapping[Path, str]) -> None:
        self._hashes = hashes
        self._descriptors: dict[Path, int] = {}
        self._changed_path: Path | None = None

    @contextmanager
    def verify_load(self) -> Iterator[None]:
        """Raise Refused unless the paths name the hashed files throughout the block, which opens them by path."""
        for path in self._hashes:
            try:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                raise _build_change_error(path) from None
            weakref.finalize(self, os.close, self._descriptors[path])
        try:
            with self.verify_content():
                yield
        finally:
            for path, descriptor in self._descriptors.items():
                if not path.exists() or not os.path.samestat(path.stat(), os.fstat(descriptor)):
                    raise _build_change_error(path)

    @contextmanager
    def verify_content(self) -> Iterator[None]:
        """Raise Refused unless the open files have their hashes before and after the block."""
        self._check_hashes()
        try:
            yield
        finally:
            self._check_hashes()

    def _check_hashes(self) -> None:
        for path, descriptor in self._descriptors.items():
            if self._changed_path is None and _hash_descriptor(descriptor) != self._hashes[path]:
                self._changed_path = path  # permanent: the library may have copied the changed bytes
        if self._changed_path is not None:
            raise _build_change_error(self._changed_path)


def _build_change_error(path: Path) -> Refused:
    return Refused(
        f"{path} was changed or removed after its bundle was opened, so it no longer matches the loaded contract. "
        "Restore the bundle and load it again. Export a new model to another directory."
    )
