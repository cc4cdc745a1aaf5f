"""Progress bars."""

import sys
import time
from typing import Any, override

from tqdm import tqdm

_TERMINAL_DELAY_SECONDS = 0.5
_LOG_FILE_DELAY_SECONDS = 5


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar on stderr that appears only for long work. In a log file, it appears later and is redrawn less often."""

    def __init__(self, *args: Any, **options: Any) -> None:
        delay = _TERMINAL_DELAY_SECONDS if sys.stderr.isatty() else _LOG_FILE_DELAY_SECONDS
        self._visible_from = time.monotonic() + delay
        options.update(delay=delay, mininterval=delay)
        super().__init__(*args, **options)

    @override
    def refresh(self, *args: Any, **options: Any) -> None:
        if time.monotonic() >= self._visible_from:  # tqdm's own delay does not apply to a change of the label
            super().refresh(*args, **options)

    @override
    def clear(self, nolock: bool = False) -> None:
        if time.monotonic() >= self._visible_from:
            super().clear(nolock)


def create_progress_bar(enabled: bool, label: str, total: int | None, unit: str) -> ProgressBar:
    """Create a progress bar. With the `unit` "B", it shows sizes with SI prefixes."""
    return ProgressBar(desc=label, total=total, unit=unit, unit_scale=unit == "B", disable=not enabled)
