"""Cancellation of work in a thread pool whose caller has failed and does not wait for the result."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_cancellation_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellation_events", default=())


class CancellationScope:
    """Runs functions in other threads, where `is_cancelled` returns true once the scope has ended."""

    def __init__(self, events: tuple[threading.Event, ...]) -> None:
        self._events = events

    def run[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` in this scope. Submit this method to the thread pool."""
        _cancellation_events.set(self._events)
        return function(*args, **kwargs)


@contextmanager
def open_cancellation_scope() -> Iterator[CancellationScope]:
    """Yield a scope that ends with the block, or earlier if an enclosing scope ends."""
    event = threading.Event()
    try:
        yield CancellationScope((*_cancellation_events.get(), event))
    finally:
        event.set()


def is_cancelled() -> bool:
    """Return whether the scope of the current thread's work has ended."""
    return any(event.is_set() for event in _cancellation_events.get())
