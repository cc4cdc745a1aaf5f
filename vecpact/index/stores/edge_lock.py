"""The file lock that admits one process at a time to an index directory."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vecpact.contract.errors import VecpactError

LOCK_FILE = ".lock"
_LOCK_HOLDER_FILE = f"{LOCK_FILE}-holder"


def acquire_directory_lock(directory: Path) -> FileLock:
    """Lock `directory` exclusively, and record this process as the holder.

    Raises:
        VecpactError: If another process holds the lock.
    """
    lock = FileLock(directory / LOCK_FILE, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _build_in_use_error(directory) from None

    program = " ".join(Path(argument).name for argument in sys.argv[:2])
    (directory / _LOCK_HOLDER_FILE).write_text(f"process {os.getpid()} ({program})", errors="replace")
    return lock


@contextmanager
def hold_shared_lock(directory: Path) -> Iterator[None]:
    """Keep writers out of a read-only directory, which they may still access through another mount.

    Raises:
        VecpactError: If a writer holds the lock.
    """
    with ExitStack() as stack:
        try:
            lock_file = stack.enter_context((directory / LOCK_FILE).open("rb"))
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _build_in_use_error(directory) from None
        except FileNotFoundError:
            pass  # no process has the index open
        yield


def _build_in_use_error(directory: Path) -> VecpactError:
    holder = "another process"
    with suppress(OSError):
        holder = (directory / _LOCK_HOLDER_FILE).read_text(errors="replace")
    return VecpactError(
        f"{directory} is in use by {holder}, and only one process at a time can open an index directory. Try again "
        "when that process has closed it."
    )
