"""The environment variables that vecpact reads. Each one is read at the time of the call."""

import os
from pathlib import Path

from vecpact.contract.errors import InputError

# The values of these variables are also redacted from messages; see `contract.redaction`.
ENDPOINT_KEY_VARIABLE = "VECPACT_API_KEY"
LLM_KEY_VARIABLE = "VECPACT_LLM_KEY"
SERVER_KEY_VARIABLE = "VECPACT_SERVER_KEY"
QDRANT_KEY_VARIABLE = "QDRANT_API_KEY"

_DEFAULT_TIMEOUT_SECONDS = 300
_TELEMETRY_SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_telemetry() -> None:
    """Turn off the usage reports of vecpact's libraries, which read these variables when they are imported."""
    for variable, value in _TELEMETRY_SWITCHES.items():
        os.environ.setdefault(variable, value)


def get_cache_directory() -> Path:
    """Return VECPACT_CACHE, or else the directory "vecpact" in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("VECPACT_CACHE") or user_cache / "vecpact")


def get_request_timeout() -> float:
    """Return VECPACT_TIMEOUT: the number of seconds that a request to an endpoint or to Qdrant may take."""
    try:
        return float(os.environ.get("VECPACT_TIMEOUT") or _DEFAULT_TIMEOUT_SECONDS)
    except ValueError:
        raise InputError("VECPACT_TIMEOUT must be a number of seconds") from None


def read_api_key(variable: str) -> str:
    """Return the key that a client sends from this environment variable, or "" if it is not set.

    Raises:
        InputError: If the key is not valid in an HTTP header. The HTTP library's own error would print the key.
    """
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} contains characters that are not valid in an HTTP header. Set it again.")
    return key


def get_server_key() -> str | None:
    """Return the key that vecpact's server requires from its clients, or None if it requires none."""
    return os.environ.get(SERVER_KEY_VARIABLE, "").strip() or None


def get_qdrant_grpc_port() -> int | None:
    """Return QDRANT_GRPC_PORT, or None if it is not set."""
    try:
        return int(os.environ.get("QDRANT_GRPC_PORT") or 0) or None
    except ValueError:
        raise InputError("QDRANT_GRPC_PORT must be a port number") from None


def get_ca_certificates_path() -> Path | None:
    """Return SSL_CERT_FILE, the file of trusted certificate authorities, or None if it is not set."""
    path = os.environ.get("SSL_CERT_FILE")
    return Path(path) if path else None


def get_thread_limit() -> int | None:
    """Return OMP_NUM_THREADS, with which Ray and other schedulers limit a process, or None if it sets no limit."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    if not value.isdecimal():
        return None
    return int(value) or None


def get_triton_version() -> str | None:
    """Return TRITON_SERVER_VERSION, which NVIDIA's images set, or None."""
    return os.environ.get("TRITON_SERVER_VERSION") or None


def get_process_count() -> int:
    """Return WORLD_SIZE, the number of processes that torchrun started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Return whether this process has rank 0 under torchrun, or runs without torchrun."""
    return os.environ.get("RANK", "0") == "0"
