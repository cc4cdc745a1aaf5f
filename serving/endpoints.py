"""Creates embedders for models behind an endpoint. A client library is imported only when it is used."""

from pathlib import Path

from vecpact.contract.dtypes import matches_dtype
from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.serving.backends.remote import RemoteBackend
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import DEFAULT_LOAD_OPTIONS, LoadOptions
from vecpact.utils.dependencies import require_extra
from vecpact.utils.http import parse_url
from vecpact.utils.settings import ENDPOINT_KEY_VARIABLE

_HTTP_SCHEMES = ("http", "https")
_TRITON_SCHEMES = ("triton+grpc", "triton+grpcs", "triton+http", "triton+https")
_INVALID_URL_MESSAGE = (
    "an endpoint must have the form http(s)://HOST/v1[#MODEL], triton+grpc://HOST:PORT/MODEL or "
    f"triton+http://HOST:PORT/MODEL, with no password or query. Put a key in {ENDPOINT_KEY_VARIABLE}."
)


def is_endpoint(model: object) -> bool:
    """Return whether `model` is a URL, as opposed to a path or a Hub id."""
    return isinstance(model, str) and "://" in model


def connect_endpoint(
    url: str, options: LoadOptions = DEFAULT_LOAD_OPTIONS, like_bundle: Bundle | None = None
) -> Embedder:
    """Connect to a vecpact server, a Triton front model or a third-party OpenAI-compatible server.

    The first two state their own contract. A third-party server needs `like_bundle` or `options.contract`.

    Args:
        url: The endpoint.
        options: Its `contract`, `dtype` and `dim` are used.
        like_bundle: The bundle of `options.like`: the model that the endpoint is expected to serve.

    Raises:
        InputError: If the URL is invalid, or the options do not suit this kind of endpoint.
        ContractMismatch: If the endpoint states a contract for another model than `like_bundle`.
        ParityError: If a third-party endpoint does not reproduce the probes of `like_bundle`.
        UnavailableError: If the endpoint does not respond.
    """
    url_parts = parse_url(url, (*_HTTP_SCHEMES, *_TRITON_SCHEMES), _INVALID_URL_MESSAGE)
    if like_bundle and options.contract is not None:
        raise InputError(
            f"{format_parameter('like')} and {format_parameter('contract')} both declare what the endpoint serves. "
            "Pass only one of them."
        )

    if url_parts.scheme in _TRITON_SCHEMES:
        require_extra("triton", "a Triton endpoint", "tritonclient")
        from vecpact.serving.backends.triton import TritonBackend

        return _create_self_described_embedder(TritonBackend(url_parts), options, like_bundle)

    from vecpact.serving.backends.openai_client import OpenAIClient
    from vecpact.serving.backends.vecpact_server import VecpactServerBackend, fetch_description
    from vecpact.serving.third_party import connect_like_bundle, connect_with_contract_file

    client = OpenAIClient(url_parts)
    if description := fetch_description(client):
        backend = VecpactServerBackend(client, description)
        return _create_self_described_embedder(backend, options, like_bundle, description.get("precision_failure"))
    if like_bundle:
        return connect_like_bundle(client, like_bundle, options.dtype, options.dim)
    if options.contract is not None:
        return connect_with_contract_file(client, Path(options.contract), options.dim)
    raise InputError(
        f"{client.url} does not state which model it serves. Pass the model as {format_parameter('like')}, or a "
        f"contract file as {format_parameter('contract')}."
    )


def _create_self_described_embedder(
    backend: RemoteBackend, options: LoadOptions, like_bundle: Bundle | None, precision_failure: str | None = None
) -> Embedder:
    """Create the embedder of an endpoint that states its contract, and check the options against that contract."""
    embedder = Embedder(
        backend.model_name,
        backend.spec,
        backend.preprocessor,
        backend,
        dimension=options.dim,
        url=backend.url,
        precision_failure=precision_failure,
    )

    served_contract = backend.spec.contract
    if options.contract is not None or not matches_dtype(options.dtype, served_contract.dtype):
        raise InputError(
            f"{backend.url} states its own contract, whose dtype is {served_contract.dtype}. Omit "
            f"{format_parameter('contract')} and {format_parameter('dtype')}."
        )
    if like_bundle:
        expected_spec = like_bundle.build_spec(served_contract.runtime_revision, served_contract.dtype)
        expected_spec = expected_spec.truncate(min(like_bundle.dimension, served_contract.dimension))
        expected_spec.check_compatible(backend.spec, like_bundle.name)
    return embedder
