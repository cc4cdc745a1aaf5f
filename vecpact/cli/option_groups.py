"""Groups of related options, each of which passes one typed object to its command."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING

import click

import vecpact
from vecpact.cli.options import (
    POSITIVE_INT,
    CommandDecorator,
    CommandFunction,
    dim_option,
    dtype_option,
    no_chunk_option,
    runtime_option,
    storage_option,
)
from vecpact.contract.errors import InputError
from vecpact.serving.load_options import LoadKeywords, LoadOptions

if TYPE_CHECKING:
    from vecpact.api.indexes import IndexSettings

_MIN_CHUNK_TOKENS = 8


def group_options(parameter_name: str, build: Callable[..., object], *options: CommandDecorator) -> CommandDecorator:
    """Return a decorator that adds several options to a command, which receives them as one object.

    Args:
        parameter_name: The command's parameter that receives the object.
        build: Creates the object. Its parameters have the names of the options, and those with a default value need no
            option.
        *options: The `click.option` decorators, in the order of the help text.
    """
    option_names = inspect.signature(build).parameters

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def run_command(**arguments: object) -> None:
            values = {name: arguments.pop(name) for name in option_names if name in arguments}
            arguments[parameter_name] = build(**values)
            command(**arguments)

        decorated_command: CommandFunction = run_command
        for add_option in reversed(options):
            decorated_command = add_option(decorated_command)
        return decorated_command

    return decorate


def to_load_keywords(options: LoadOptions) -> LoadKeywords:
    """Return `options` as the keyword arguments that the functions of the public API accept."""
    return LoadKeywords(
        runtime=options.runtime, dtype=options.dtype, dim=options.dim, like=options.like, contract=options.contract
    )


_ENDPOINT_OPTIONS = (
    click.option(
        "--like",
        metavar="MODEL",
        show_default="none",
        help="For a third-party endpoint, the model that it serves. vecpact takes the contract from this model, and "
        "verifies that the endpoint reproduces its vectors.",
    ),
    click.option(
        "--contract",
        metavar="FILE",
        show_default="none",
        help="For a third-party endpoint, a JSON file with its contract. Use it instead of --like when the checkpoint "
        "is not available.",
    ),
)

load_option_group = group_options(
    "load_options", LoadOptions, runtime_option, dtype_option, *_ENDPOINT_OPTIONS, dim_option
)
load_option_group_without_dim = group_options(
    "load_options", LoadOptions, runtime_option, dtype_option, *_ENDPOINT_OPTIONS
)
local_load_option_group = group_options("load_options", LoadOptions, runtime_option, dtype_option, dim_option)


def _build_index_settings(
    no_chunk: bool,
    chunk_tokens: int | None,
    storage: str | None,
    quantization: str | None,
    shards: int | None,
    replicas: int | None,
    payload_index: tuple[str, ...],
) -> IndexSettings:
    """Return only the settings that the user specified, because an existing index keeps its own for the others."""
    if no_chunk and chunk_tokens:
        raise InputError("--no-chunk and --chunk-tokens cannot be used together. Pass only one of them.")

    settings: IndexSettings = {}
    if no_chunk or chunk_tokens:
        settings["chunk_tokens"] = chunk_tokens
    if storage:
        settings["storage"] = storage
    if quantization:
        settings["quantization"] = quantization
    if shards:
        settings["shards"] = shards
    if replicas:
        settings["replicas"] = replicas
    if payload_index:
        settings["payload_indexes"] = _parse_payload_indexes(payload_index)
    return settings


def _parse_payload_indexes(specifications: tuple[str, ...]) -> dict[str, str]:
    type_by_key = {}
    for specification in specifications:
        key, _, index_type = specification.partition("=")
        type_by_key[key] = index_type or "keyword"
    return type_by_key


index_settings_option_group = group_options(
    "settings",
    _build_index_settings,
    no_chunk_option,
    click.option(
        "--chunk-tokens",
        type=click.IntRange(min=_MIN_CHUNK_TOKENS),
        metavar="N",
        show_default="that of the existing index, else 512",
        help="Maximum number of tokens in a chunk. The model's token limit applies if it is lower.",
    ),
    storage_option,
    click.option(
        "--quantization",
        type=click.Choice(["scalar", "binary"]),
        show_default="none",
        help="For a new index, search a quantized copy of the vectors, then rescore the results with the full vectors.",
    ),
    click.option(
        "--shards",
        type=POSITIVE_INT,
        metavar="N",
        show_default="the server's setting",
        help="Number of shards of a new collection on a Qdrant server.",
    ),
    click.option(
        "--replicas",
        type=POSITIVE_INT,
        metavar="N",
        show_default="the server's setting",
        help="Number of replicas of each shard of a new collection on a Qdrant cluster.",
    ),
    click.option(
        "--payload-index",
        multiple=True,
        metavar="KEY[=TYPE]",
        show_default="none",
        help="For a new index, also index this metadata key to speed up `vecpact search --where`. TYPE is keyword (if "
        "omitted), integer, float or bool. Can be repeated.",
    ),
)


def _build_cluster(ray: str | None, ray_workers: int | None, ray_gpus: float) -> vecpact.Cluster | None:
    if ray is not None:
        return vecpact.Cluster(ray, ray_workers, ray_gpus)
    if ray_workers or ray_gpus:
        raise click.UsageError("--ray-workers and --ray-gpus require --ray ADDRESS")
    return None


cluster_option_group = group_options(
    "cluster",
    _build_cluster,
    click.option(
        "--ray",
        metavar="ADDRESS",
        show_default="embed in this process",
        help="Embed on a Ray cluster. ADDRESS is the HOST:PORT of its head node, or auto.",
    ),
    click.option(
        "--ray-workers",
        type=POSITIVE_INT,
        metavar="N",
        show_default="as many as the cluster's resources allow",
        help="Number of Ray workers.",
    ),
    click.option(
        "--ray-gpus",
        type=click.FloatRange(min=0),
        default=0,
        metavar="X",
        help="Number of GPUs for each Ray worker. Can be a fraction.",
    ),
)


def _build_fields(
    id_field: str | None, text_field: str | None, title_field: str | None, metadata_field: tuple[str, ...]
) -> vecpact.Fields:
    return vecpact.Fields(id_field, text_field, title_field, metadata_field or None)


fields_option_group = group_options(
    "fields",
    _build_fields,
    click.option("--id-field", metavar="NAME", show_default="_id or id", help="Field with each record's id."),
    click.option(
        "--text-field",
        metavar="NAME",
        show_default="text, content, contents, body or page_content",
        help="Field with each record's text.",
    ),
    click.option("--title-field", metavar="NAME", show_default="title", help="Field with each record's title."),
    click.option(
        "--metadata-field",
        multiple=True,
        metavar="NAME",
        show_default="all remaining fields",
        help="Field to keep as metadata. Can be repeated.",
    ),
)
