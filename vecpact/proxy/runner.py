"""The entry point of the proxy: it checks its settings, loads the models, and serves until a signal."""

import asyncio
import gc
import logging
import re
import resource
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from vecpact.contract.errors import InputError, UnavailableError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.proxy.access import AccessChecker
from vecpact.proxy.addresses import (
    DEFAULT_LISTEN_OPTIONS,
    QDRANT_GRPC_PORT,
    QDRANT_REST_PORT,
    ListenOptions,
    QdrantAddress,
)
from vecpact.proxy.app import ProxyApplication
from vecpact.proxy.errors import UpstreamError
from vecpact.proxy.listeners import ProxyListeners, create_upstream
from vecpact.proxy.options import DEFAULT_PROXY_OPTIONS, ProxyOptions
from vecpact.server.access import is_loopback
from vecpact.server.app import DEFAULT_MAX_QUEUE
from vecpact.server.http_server import format_address
from vecpact.server.runner import load_named_embedders
from vecpact.server.schemas import Truncation
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import DEFAULT_LOAD_OPTIONS, LoadOptions
from vecpact.utils.http import CONNECT_TIMEOUT_SECONDS, call_with_retries

logger = logging.getLogger("vecpact")

_FINGERPRINT_PATTERN = re.compile(r"[0-9a-f]{64}")
# More objects than a usual bulk write has, so that the garbage collector does not scan its lists of numbers.
_GC_THRESHOLD = 10_000
_MIN_OPEN_FILES = 8192  # a request in progress holds two sockets, and the usual soft limit is 1,024


def run_proxy(
    qdrant: QdrantAddress,
    models: Sequence[str | Path],
    *,
    listen_options: ListenOptions = DEFAULT_LISTEN_OPTIONS,
    options: ProxyOptions = DEFAULT_PROXY_OPTIONS,
    truncation: Truncation = "NONE",
    max_queue: int = DEFAULT_MAX_QUEUE,
    load_options: LoadOptions = DEFAULT_LOAD_OPTIONS,
) -> None:
    """Guard a Qdrant server over REST and gRPC until SIGINT or SIGTERM, then finish the requests in progress.

    Args:
        qdrant: The server.
        models: The models, as `vecpact.load` accepts them.
        listen_options: Where to listen. A non-loopback address requires a Qdrant server that requires a key.
        options: The settings of the guard. Its `assumed_fingerprint` may also be the name of a served model.
        truncation: What /v1/embeddings does with a text over the token limit if the request has no `truncate`.
        max_queue: The number of waiting texts at which a model's queue rejects requests with status 429.
        load_options: How to load each model.

    Raises:
        InputError: If a setting is invalid, a port is in use, or other machines could use Qdrant without a key.
        ParityError: If a model does not reproduce its probes.
        UnavailableError: If the address is not a loopback address, and Qdrant does not respond.
    """
    # Loading can take minutes, so what can be checked without the models is checked first.
    listen_options.select_grpc_port(qdrant)
    if listen_options.tls is not None:
        listen_options.tls.create_ssl_context()
    _check_qdrant(qdrant, listen_options.host)

    embedders = load_named_embedders(models, load_options)
    if options.assumed_fingerprint is not None:
        options = replace(options, assumed_fingerprint=_resolve_fingerprint(options.assumed_fingerprint, embedders))
    _raise_open_file_limit()
    gc.set_threshold(_GC_THRESHOLD)

    app = ProxyApplication(create_upstream(qdrant), embedders, options, truncation=truncation, max_queue=max_queue)
    with closing(app):
        listeners = ProxyListeners(app, qdrant, listen_options)

        async def serve() -> None:
            async with listeners:
                _log_addresses(listeners, qdrant, listen_options.host, list(embedders))
                await listeners.serve()

        with listeners.http_server.manage_process():
            asyncio.run(serve(), loop_factory=listeners.http_server.config.get_loop_factory())


def _check_qdrant(qdrant: QdrantAddress, host: str) -> None:
    """Raise an error if `host` would expose a server that has no key. On loopback, Qdrant may start after the proxy."""
    if is_loopback(host):
        try:
            asyncio.run(_is_key_required(qdrant))
        except UnavailableError as error:
            logger.warning("The proxy will not be ready until %s responds: %s", qdrant.url, error)
        return

    try:
        is_key_required = call_with_retries(lambda: asyncio.run(_is_key_required(qdrant)))
    except UnavailableError as error:
        raise UnavailableError(
            f"{host} is not a loopback address, so the proxy must verify that {qdrant.url} requires a key: {error}"
        ) from None
    if not is_key_required:
        raise InputError(
            f"{host} is not a loopback address, and {qdrant.url} requires no API key, so other machines could use "
            "Qdrant and the models through the proxy. Start Qdrant with QDRANT__SERVICE__API_KEY set to a secret."
        )


async def _is_key_required(qdrant: QdrantAddress) -> bool:
    upstream = create_upstream(qdrant)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            return await AccessChecker(upstream).is_key_required()
    except TimeoutError:
        raise UnavailableError(f"Qdrant did not respond within {CONNECT_TIMEOUT_SECONDS} s.") from None
    except UpstreamError as error:
        raise InputError(
            f"{qdrant.url}/collections responded with status {error.status}. Pass the URL of a Qdrant server's REST "
            "API, without a collection's name."
        ) from None
    finally:
        await upstream.close()


def _resolve_fingerprint(value: str, embedders: Mapping[str, Embedder]) -> str:
    """Return the full fingerprint for itself, or for the name or the short fingerprint of a served model."""
    if _FINGERPRINT_PATTERN.fullmatch(value):
        return value
    for name, embedder in embedders.items():
        if value in (name, embedder.contract.short_fingerprint):
            return embedder.contract.fingerprint

    served_models = ", ".join(f"{name} has {embedder.contract.fingerprint}" for name, embedder in embedders.items())
    raise InputError(
        f"{format_parameter('assumed_fingerprint')} is {format_value(value)}, but it must be a fingerprint of 64 "
        f"hexadecimal digits or the name of a served model ({served_models})"
    )


def _raise_open_file_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _MIN_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(_MIN_OPEN_FILES, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def _log_addresses(listeners: ProxyListeners, qdrant: QdrantAddress, host: str, model_names: Sequence[str]) -> None:
    logger.info("Guarding %s over REST at %s", qdrant.url, listeners.url)
    if listeners.grpc_port is None:
        logger.warning(
            "gRPC is off, because Qdrant's gRPC port is unknown. To turn it on, pass %s.",
            format_parameter("qdrant_grpc_port"),
        )
    else:
        logger.info(
            "Guarding %s over gRPC at %s",
            format_address(qdrant.host, qdrant.grpc_port or 0),
            format_address(host, listeners.grpc_port),
        )
        _warn_about_default_grpc_port(qdrant, listeners.grpc_port)
    logger.info("Serving %s at %s/v1", ", ".join(model_names), listeners.url)


def _warn_about_default_grpc_port(qdrant: QdrantAddress, grpc_port: int) -> None:
    """Explain that Qdrant's clients take only the host from their URL, and connect to port 6334 for gRPC."""
    if grpc_port == QDRANT_GRPC_PORT:
        return
    logger.info("A client with prefer_grpc=True must also set grpc_port=%d.", grpc_port)
    if qdrant.grpc_port == QDRANT_GRPC_PORT:
        logger.warning(
            "If Qdrant runs on this machine, a client that does not set grpc_port connects to Qdrant's port %d and "
            "bypasses the guard. To prevent that, move Qdrant to other ports, and start the proxy with %s.",
            QDRANT_GRPC_PORT,
            format_parameter("port", QDRANT_REST_PORT),
        )
