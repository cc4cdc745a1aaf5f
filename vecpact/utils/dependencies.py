"""Checks for optional dependencies, with the command that installs them."""

from importlib.util import find_spec

from vecpact.contract.errors import VecpactError


def describe_missing_extra(extra: str, purpose: str, *modules: str) -> str | None:
    """Return a message that says how to install the first missing module, or None if all are installed.

    Args:
        extra: The extra of vecpact that installs the modules.
        purpose: What needs them, as the subject of a sentence.
        *modules: Their import names.
    """
    for module in modules:
        if find_spec(module) is None:
            return (
                f"{purpose} needs {module}, which is in the extra vecpact[{extra}]. Install it from vecpact's source "
                f"directory with: pip install '.[{extra}]'"
            )
    return None


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise VecpactError with the message of `describe_missing_extra` if a module is missing."""
    message = describe_missing_extra(extra, purpose, *modules)
    if message:
        raise VecpactError(message)
