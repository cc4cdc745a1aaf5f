"""The entry point of the embedding server: it loads the models, and runs the application until a signal."""

import logging
from collections.abc import Sequence
from pathlib import Path

from vecpact.api.load import load_embedder
from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import Contract
from vecpact.index.handle import find_state
from vecpact.server.access import is_loopback
from vecpact.server.app import DEFAULT_MAX_QUEUE, open_application
from vecpact.server.http_server import GracefulServer, create_server_socket, format_address
from vecpact.server.schemas import Truncation
from vecpact.serving.embedder import Embedder
from vecpact.serving.endpoints import is_endpoint
from vecpact.serving.load_options import DEFAULT_LOAD_OPTIONS, LoadOptions
from vecpact.utils.settings import SERVER_KEY_VARIABLE, get_server_key

logger = logging.getLogger("vecpact")


def serve(
    models: Sequence[str | Path],
    *,
    index_location: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_queue: int = DEFAULT_MAX_QUEUE,
    truncation: Truncation = "NONE",
    load_options: LoadOptions = DEFAULT_LOAD_OPTIONS,
) -> None:
    """Serve models over HTTP until SIGINT or SIGTERM, then finish the requests in progress.

    Args:
        models: The models, as `vecpact.load` accepts them.
        index_location: An index to serve too. It is created if it does not exist.
        host: The address to bind to. A non-loopback address requires VECPACT_SERVER_KEY.
        port: The port to bind to, or 0 for any free one.
        max_queue: The number of waiting texts at which a queue rejects requests with status 429.
        truncation: What /v1/embeddings does with a text over the token limit if the request has no `truncate`.
        load_options: How to load each model.

    Raises:
        InputError: If `host` requires a key and none is set, or if two models have the same name.
        ParityError: If a model does not reproduce its probes.
    """
    api_key = get_server_key()
    if api_key is None and not is_loopback(host):
        raise InputError(
            f"{host} is not a loopback address, so other machines could use the server. Set {SERVER_KEY_VARIABLE} to a "
            "secret that clients must send as a bearer token."
        )
    state = find_state(index_location) if index_location else None
    embedders = load_named_embedders(models, load_options, state.accepted_contracts if state else ())

    with (
        open_application(
            embedders, index_location=index_location, api_key=api_key, max_queue=max_queue, truncation=truncation
        ) as app,
        create_server_socket(host, port) as server_socket,
    ):
        server = GracefulServer(app, app.state.request_tracker)
        with server.manage_process():
            address = format_address(host, server_socket.getsockname()[1])
            logger.info("Serving %s at http://%s/v1", ", ".join(embedders), address)
            server.run([server_socket])


def load_named_embedders(
    models: Sequence[str | Path], options: LoadOptions, preferred_contracts: Sequence[Contract] = ()
) -> dict[str, Embedder]:
    """Load each model, if possible on the runtime and dtype of a preferred contract. The keys are the served names.

    Raises:
        InputError: If two models have the same name.
    """
    embedders = {}
    for model in models:
        embedder = load_embedder(model, options, preferred_contracts)
        name = _get_served_name(model, embedder)
        if name in embedders:
            raise InputError(f"two models would be served under the name {name}. Rename the directory of one of them.")
        embedders[name] = embedder
    return embedders


def _get_served_name(model: str | Path, embedder: Embedder) -> str:
    """Return an endpoint's own model name, the name of a model's directory, or its Hub id."""
    if is_endpoint(model):
        return embedder.name
    if Path(model).exists():
        return Path(model).resolve().name
    return str(model)
