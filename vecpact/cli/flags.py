"""Conversion of the Python parameter names in library messages to command-line flags."""

import shlex

from vecpact.contract.parameters import ParameterValue

# Every other parameter has the flag of the same name, with hyphens in place of underscores.
_FLAG_BY_PARAMETER = {
    "assumed_fingerprint": "--assume-contract",
    "capabilities": "--capability",
    "cluster": "--ray",
    "embedder": "--model",
    "fields.id": "--id-field",
    "fields.metadata": "--metadata-field",
    "fields.text": "--text-field",
    "fields.title": "--title-field",
    "k": "-k",
    "label_fields.label": "--label-field",
    "label_fields.negatives": "--negative-field",
    "label_fields.positive": "--positive-field",
    "label_fields.query": "--query-field",
    "payload_indexes": "--payload-index",
}
_FLAG_BY_ARGUMENT: dict[tuple[str, ParameterValue], str] = {
    ("chunk_tokens", None): "--no-chunk",
    ("media", False): "--no-media",
}
_REQUEST_FIELDS = ("k", "where")


def format_flag(name: str, *value: ParameterValue) -> str:
    """Format a parameter as it is passed on the command line. This is the CLI's formatter for `format_parameter`.

    Args:
        name: The name of the Python parameter.
        *value: At most one value that the message suggests for it.
    """
    flag = _FLAG_BY_PARAMETER.get(name, f"--{name.replace('_', '-')}")
    if not value or value[0] is True:
        return flag
    return _FLAG_BY_ARGUMENT.get((name, value[0]), f"{flag} {shlex.quote(str(value[0]))}")


def format_flag_or_request_field(name: str, *value: ParameterValue) -> str:
    """Format a parameter for `vecpact serve`, where HTTP clients pass some parameters as fields of a request."""
    return name if name in _REQUEST_FIELDS else format_flag(name, *value)
