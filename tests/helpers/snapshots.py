"""Comparison of public output with the JSON files in tests/snapshots/expected/.

A snapshot keeps every key and every stable value. A value that depends on the host, the time, a path or the version of
a runtime, and the text of a message, is replaced by a placeholder that keeps its type, such as "<float>".
"""

import base64
import difflib
import hashlib
import json
import os
import re
from pathlib import Path

EXPECTED_DIRECTORY = Path(__file__).parents[1] / "snapshots" / "expected"
UPDATE_VARIABLE = "VECPACT_UPDATE_SNAPSHOTS"

# Values under these keys are masked in every snapshot.
_MESSAGE_KEYS = {"message", "cause", "details", "detail", "notes", "blockers"}
_VARYING_KEYS = {"date", "write_token"}
# Floats under these keys are settings. All other floats are measurements, which differ between CPUs.
_SETTING_KEYS = {"gate", "frame_rate", "refresh_seconds", "start_seconds", "end_seconds", "inputs", "records"}
# These values are long and occur in many places. The bundle's snapshots show them in full, and the others show a hash.
_REPEATED_KEYS = {"probes", "media_probes", "records"}
_MAX_STRING_LENGTH = 160
_MAX_NUMBER_COUNT = 8
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
_DATA_URL_CONTENT = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]+=*")  # it depends on the version of the encoder
_RUNTIME_VERSION = re.compile(r"(?<=-cpu-)\d+\.\d+")


class Snapshot:
    """Masks values and compares them with a file. `placeholders` maps substrings, such as paths, to their names."""

    def __init__(self, placeholders):
        self.placeholders = dict(placeholders)

    def assert_matches(self, name, value, *, masked_keys=(), expanded_keys=()):
        """Compare `value` with NAME.json. Values under `masked_keys` keep only their keys and types."""
        masker = _Masker(self.placeholders, masked_keys, expanded_keys)
        actual = _format_json(masker.mask(value))
        path = EXPECTED_DIRECTORY / f"{name}.json"
        if os.environ.get(UPDATE_VARIABLE):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(actual, encoding="utf-8")

        expected = path.read_text(encoding="utf-8")
        assert actual == expected, _describe_difference(path, expected, actual)


class _Masker:
    def __init__(self, placeholders, masked_keys, expanded_keys):
        self._placeholders = sorted(placeholders.items(), key=lambda item: -len(item[0]))
        self._masked_keys = {*_MESSAGE_KEYS, *_VARYING_KEYS, *masked_keys}
        self._hashed_keys = _REPEATED_KEYS - set(expanded_keys)

    def mask(self, value, parent_keys=frozenset()):
        if isinstance(value, dict):
            return {self._mask_text(key): self._mask_member(key, item, parent_keys) for key, item in value.items()}
        if isinstance(value, list):
            return self._mask_list(value, parent_keys)
        if value is None:
            return None
        if parent_keys & self._masked_keys:
            return f"<{type(value).__name__}>"
        if isinstance(value, float) and not parent_keys & _SETTING_KEYS:
            return "<float>"
        if isinstance(value, str):
            return self._mask_text(value)
        return value

    def _mask_member(self, key, value, parent_keys):
        if key == "parity":  # an export measures OpenVINO in bfloat16 only on a CPU that supports it
            value = {variant: cases for variant, cases in value.items() if not variant.endswith("/bfloat16")}
        if key == "gate" and isinstance(value, dict):  # the comparison of two models, not a threshold
            return self.mask(value, parent_keys)
        if key == "vector" and isinstance(value, str) and _BASE64.fullmatch(value):  # a probe's reference vector
            return f"<{len(base64.b64decode(value))} bytes in base64>"

        masked = self.mask(value, parent_keys | {key})
        if key in self._hashed_keys and isinstance(value, dict | list) and value:
            return f"<{len(value)} items, hash {hash_value(masked)}>"
        return masked

    def _mask_list(self, values, parent_keys):
        types = {type(value) for value in values}
        if parent_keys & self._masked_keys:  # the length can vary too
            distinct = {json.dumps(self.mask(value, parent_keys), sort_keys=True) for value in values}
            return [json.loads(item) for item in sorted(distinct)]
        if len(values) > _MAX_NUMBER_COUNT and types == {float}:
            return f"<{len(values)} floats>"
        if len(values) > _MAX_NUMBER_COUNT and types == {int}:
            return f"<{len(values)} integers, hash {hash_value(values)}>"
        return [self.mask(value, parent_keys) for value in values]

    def _mask_text(self, text):
        for substring, placeholder in self._placeholders:
            text = text.replace(substring, placeholder)
        text = _RUNTIME_VERSION.sub("<version>", text)
        text = _DATA_URL_CONTENT.sub("<content>", text)
        if len(text) > _MAX_STRING_LENGTH:
            return f"<{len(text)} characters, hash {hash_value(text)}>"
        return text


def hash_value(value):
    """Return a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def list_files(directory):
    """Return the sorted relative paths of all files below `directory`."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _format_json(value, indent=""):
    """Sort the keys, and write an object or a list on one line if it is short."""
    line = json.dumps(value, sort_keys=True, ensure_ascii=False)
    inner = indent + "  "
    if not isinstance(value, dict | list) or len(indent + line) <= 100:
        text = line
    elif isinstance(value, dict):
        members = [f"{inner}{json.dumps(key)}: {_format_json(value[key], inner)}" for key in sorted(value)]
        text = "{\n" + ",\n".join(members) + f"\n{indent}}}"
    else:
        text = "[\n" + ",\n".join(inner + _format_json(item, inner) for item in value) + f"\n{indent}]"
    return text if indent else text + "\n"


def _describe_difference(path, expected, actual):
    lines = difflib.unified_diff(expected.splitlines(), actual.splitlines(), path.name, "actual", lineterm="")
    advice = f"Public output has changed. If that is intended, run the test with {UPDATE_VARIABLE}=1."
    return "\n".join([advice, *lines])
