"""Commands that serve a model over a network: serve, proxy and triton."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from vecpact.cli.flags import format_flag_or_request_field
from vecpact.cli.option_groups import load_option_group
from vecpact.cli.options import MODEL_HELP, NON_NEGATIVE_INT, POSITIVE_INT, json_option
from vecpact.cli.output import format_table, print_result
from vecpact.contract.parameters import use_parameter_formatter
from vecpact.serving.load_options import LoadOptions

if TYPE_CHECKING:
    from vecpact.server.schemas import Truncation

_MAX_PORT = 65535
_PORT_OR_ANY = click.IntRange(0, _MAX_PORT)
_PEM_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SERVER_MODULES = ("fastapi", "uvicorn", "orjson", "prometheus_client")
_TRITON_GRPC_URL = "triton+grpc://localhost:8001"

_truncate_option = click.option(
    "--truncate",
    "truncation",
    type=click.Choice(["NONE", "START", "END"]),
    default="NONE",
    help="What /v1/embeddings does with a text over the model's token limit if the request has no `truncate` field: "
    "refuse the request (NONE), or remove the text's START or END.",
)

_max_queue_option = click.option(
    "--max-queue",
    type=POSITIVE_INT,
    default=4096,
    metavar="N",
    help="Number of waiting texts at which the server rejects further requests with status 429.",
)

_ignored_json_option = click.option(
    "--json", is_flag=True, expose_value=False, hidden=True, help="Accepted as by every command; it has no effect."
)


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", help=MODEL_HELP)
@click.option(
    "--index",
    "index_location",
    metavar="INDEX",
    show_default="none",
    help="Also serve routes that write to and search this index. It is created if it does not exist.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Address to bind to. A non-loopback address requires an API key in the environment variable "
    "VECPACT_SERVER_KEY.",
)
@click.option(
    "--port",
    type=_PORT_OR_ANY,
    default=8000,
    metavar="N",
    help="Port to bind to. 0 selects any free port.",
)
@_truncate_option
@_max_queue_option
@load_option_group
@_ignored_json_option
def serve(
    models: tuple[str, ...],
    index_location: str | None,
    host: str,
    port: int,
    truncation: Truncation,
    max_queue: int,
    load_options: LoadOptions,
) -> None:
    """Serve models with an OpenAI- and NIM-compatible HTTP API.

    Each model is verified before the port opens. It is served under its Hub id or the name of its directory.
    """
    from vecpact.utils.dependencies import require_extra

    require_extra("serve", "serving over HTTP", *_SERVER_MODULES)

    from vecpact.server import runner

    with use_parameter_formatter(format_flag_or_request_field):
        runner.serve(
            models,
            index_location=index_location,
            host=host,
            port=port,
            max_queue=max_queue,
            truncation=truncation,
            load_options=load_options,
        )


@click.command()
@click.argument("qdrant_url", metavar="QDRANT_URL", help="URL of the Qdrant server's REST API: http(s)://HOST:6333.")
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    metavar="MODEL",
    help=f"Model that verifies and embeds texts: {MODEL_HELP} Can be repeated. A new collection is pinned to the first "
    "model of its dimension.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Address to bind to. A non-loopback address requires a Qdrant server that has an API key.",
)
@click.option("--port", type=_PORT_OR_ANY, default=7333, metavar="N", help="REST port. 0 selects any free port.")
@click.option(
    "--grpc-port",
    type=_PORT_OR_ANY,
    metavar="N",
    show_default="the port after --port",
    help="gRPC port. 0 selects any free port. Qdrant's clients use port 6334 unless their own grpc_port is set.",
)
@click.option(
    "--qdrant-grpc-port",
    type=click.IntRange(1, _MAX_PORT),
    metavar="N",
    show_default="QDRANT_GRPC_PORT, else 6334 if the URL has port 6333",
    help="Qdrant's gRPC port. If it is unknown, the proxy serves only REST.",
)
@click.option(
    "--tls-cert", type=_PEM_FILE, metavar="FILE", show_default="no TLS", help="PEM certificate chain for both ports."
)
@click.option(
    "--tls-key",
    type=_PEM_FILE,
    metavar="FILE",
    show_default="the key in --tls-cert",
    help="Unencrypted PEM private key.",
)
@click.option(
    "--assume-contract",
    metavar="FINGERPRINT",
    show_default="none",
    help="Contract of the untagged vectors that cannot be verified from a text, if their request declares none. It is "
    "a fingerprint or the name of a served model.",
)
@click.option(
    "--allow-unguarded",
    multiple=True,
    metavar="PATTERN",
    show_default="none",
    help="Forward requests without a check if their collection has no contract and its name matches this shell-style "
    "pattern. Can be repeated.",
)
@click.option(
    "--text-field",
    default="auto",
    metavar="KEY",
    help="For a collection that is created through the proxy, the payload key of the embedded text, or a template of "
    "several keys such as '{meta.title}\\n{content}'. auto finds the text of LangChain, LlamaIndex and Haystack.",
)
@_truncate_option
@_max_queue_option
@load_option_group
@_ignored_json_option
def proxy(
    qdrant_url: str,
    models: tuple[str, ...],
    host: str,
    port: int,
    grpc_port: int | None,
    qdrant_grpc_port: int | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    assume_contract: str | None,
    allow_unguarded: tuple[str, ...],
    text_field: str,
    truncation: Truncation,
    max_queue: int,
    load_options: LoadOptions,
) -> None:
    """Enforce contracts for every client of a Qdrant server.

    The proxy accepts Qdrant's REST and gRPC requests, refuses vectors that do not match the collection's contract, and
    forwards the rest with the caller's own API key. It also serves /v1/embeddings, /readyz and /metrics.
    """
    from vecpact.utils.dependencies import require_extra

    if tls_key is not None and tls_cert is None:
        raise click.UsageError("--tls-key requires --tls-cert FILE")
    require_extra("proxy", "the proxy", *_SERVER_MODULES, "aiohttp")

    from vecpact.proxy.addresses import ListenOptions, QdrantAddress
    from vecpact.proxy.options import ProxyOptions
    from vecpact.proxy.runner import run_proxy
    from vecpact.server.http_server import TlsFiles

    tls = None if tls_cert is None else TlsFiles(tls_cert, tls_key)
    run_proxy(
        QdrantAddress.parse(qdrant_url, qdrant_grpc_port),
        models,
        listen_options=ListenOptions(host, port, grpc_port, tls),
        options=ProxyOptions(text_field, assume_contract, allow_unguarded),
        truncation=truncation,
        max_queue=max_queue,
        load_options=load_options,
    )


@click.command()
@click.argument("bundle", help="Bundle to serve. A checkpoint directory or a Hub id is exported first.")
@click.option("-o", "--output", required=True, metavar="REPO", help="Directory to write the model repository to.")
@click.option(
    "--backend",
    default="python",
    metavar="BACKEND",
    help="Triton backend that runs the encoder: python, onnxruntime or tensorrt.",
)
@click.option("--name", default="embed", metavar="NAME", help="Name of the Triton model that clients call.")
@click.option(
    "--device",
    metavar="DEVICE",
    show_default="cpu for the python backend, else cuda",
    help="Device that runs the encoder: cuda or cpu.",
)
@click.option(
    "--runtime",
    default="auto",
    metavar="RUNTIME",
    help="Library that runs the model in the python backend: openvino, onnxruntime or onnxruntime-cuda. auto selects "
    "one for the device.",
)
@click.option(
    "--dtype",
    default="auto",
    metavar="DTYPE",
    help="Precision in which the model computes: float32, bfloat16, float16, w8a8 or int8. auto selects the bundle's "
    "default.",
)
@click.option(
    "--max-batch-size",
    type=NON_NEGATIVE_INT,
    default=128,
    metavar="N",
    help="Maximum number of texts that Triton combines into one batch. 0 turns off Triton's batching.",
)
@click.option("--force", is_flag=True, help="Replace a repository that this command wrote earlier.")
@json_option
def triton(
    bundle: str,
    output: str,
    backend: str,
    name: str,
    device: str | None,
    runtime: str,
    dtype: str,
    max_batch_size: int,
    force: bool,
    as_json: bool,
) -> None:
    """Write a model repository for NVIDIA Triton Inference Server.

    The repository includes a Dockerfile, a Compose file and a Kubernetes manifest.
    """
    from vecpact.api.load import resolve_bundle
    from vecpact.exporter.triton_repository import write_repository

    settings = write_repository(
        resolve_bundle(bundle),
        output,
        backend=backend,
        name=name,
        device=device,
        runtime=runtime,
        dtype=dtype,
        max_batch_size=max_batch_size,
        force=force,
    )
    result = {"repository": output, **settings.to_json(), "url": f"{_TRITON_GRPC_URL}/{settings.name}"}
    print_result(result, format_table(list(result.items())), as_json=as_json)
