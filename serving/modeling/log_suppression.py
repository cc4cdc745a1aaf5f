"""Suppression of the progress bars and warnings of the libraries that load and trace a model."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

_lock = threading.RLock()


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Hide warnings inside the block; vecpact checks for itself what matters in them.

    Only one thread at a time is inside, because these settings and what transformers patches during a load are global.
    """
    with _lock:
        had_progress_bars = transformers.logging.is_progress_bar_enabled()
        disabled_level = logging.root.manager.disable
        transformers.logging.disable_progress_bar()
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(disabled_level)
            if had_progress_bars:
                transformers.logging.enable_progress_bar()
