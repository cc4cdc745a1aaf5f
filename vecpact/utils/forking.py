"""State that does not survive `os.fork`: a child process inherits memory and sockets, but no threads."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

from vecpact.contract.errors import VecpactError

_fork_sensitive_objects: weakref.WeakSet[object] = weakref.WeakSet()


class ProcessLocal[T]:
    """A value that each process creates for itself on first use, such as a thread pool or a connection pool."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._values: dict[int, T] = {}  # by process id
        self._locks: dict[int, threading.Lock] = {}
        keep_alive_after_fork(self)

    def get(self) -> T:
        """Return the value of this process, and create it if it does not exist."""
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values[pid] = self._create()
        return self._values[pid]

    def find(self) -> T | None:
        """Return this process's value if it has been created."""
        return self._values.get(os.getpid())


class ForkGuard:
    """Guards a library whose process-wide threads cannot be restarted, so that a call after a fork would deadlock."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._owner_pid: int | None = None

    @property
    def is_forked(self) -> bool:
        """Whether an ancestor of this process used the library before it forked."""
        return self._owner_pid not in (None, os.getpid())

    def check(self) -> None:
        """Record a use of the library, or raise VecpactError if it cannot be used in this process."""
        if self.is_forked:
            raise VecpactError(
                f"{self._library} was used in process {self._owner_pid}, and cannot run in its forked child. Start "
                "workers with multiprocessing's 'spawn' or 'forkserver' method, or fork before the first use (in a "
                "web server, turn preloading off)."
            )
        self._owner_pid = os.getpid()


GRPC_FORK_GUARD = ForkGuard("gRPC")
TORCH_FORK_GUARD = ForkGuard("torch")


def keep_alive_after_fork(owner: object) -> None:
    """Never destroy `owner` in a forked child, where that would wait for threads or flush the parent's files."""
    _fork_sensitive_objects.add(owner)


def _leak_inherited_objects() -> None:
    for owner in _fork_sensitive_objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_leak_inherited_objects)
