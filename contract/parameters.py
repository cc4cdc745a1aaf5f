"""Names of parameters in messages, written as the user would pass them.

Library messages name Python parameters. The command line installs a formatter that writes its flags instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

ParameterValue = str | int | float | bool | None
ParameterFormatter = Callable[..., str]  # has the signature of `format_parameter`


def _format_python_parameter(name: str, *value: ParameterValue) -> str:
    if not value:
        return f"`{name}`"
    if isinstance(value[0], str):
        return f'`{name}="{value[0]}"`'
    return f"`{name}={value[0]}`"


# Global and not a context variable, because worker threads format messages too.
_formatters: list[ParameterFormatter] = [_format_python_parameter]


def format_parameter(name: str, *value: ParameterValue) -> str:
    """Format a parameter for a message, as `repair=True` in Python and as --repair on the command line.

    Args:
        name: The name of the Python parameter.
        *value: At most one value that the message suggests for it.
    """
    return _formatters[-1](name, *value)


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Iterator[None]:
    """Make `format_parameter` call `formatter(name, *value)` in all threads until the block ends."""
    _formatters.append(formatter)
    try:
        yield
    finally:
        _formatters.remove(formatter)
