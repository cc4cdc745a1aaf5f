"""Commands that write to and search an index: ingest, search and delete."""

from __future__ import annotations

import json
import re
import textwrap
from typing import TYPE_CHECKING

import click
from tqdm import tqdm

import vecpact
from vecpact.cli.errors import ExitStatus
from vecpact.cli.option_groups import (
    cluster_option_group,
    fields_option_group,
    group_options,
    index_settings_option_group,
    load_option_group,
)
from vecpact.cli.options import POSITIVE_INT, format_option, index_argument, index_model_option, json_option
from vecpact.cli.output import print_result
from vecpact.serving.load_options import LoadOptions

if TYPE_CHECKING:
    from vecpact.api.indexes import IndexSettings
    from vecpact.index.ingest.report import IngestReport

_JSON_SCALAR_PATTERN = re.compile(r"true|false|null|-?(0|[1-9]\d{0,18})(\.\d+)?", re.ASCII)
_INT64_LIMIT = 2**63

_MAX_EXCERPT_CHARACTERS = 2000
_MAX_EXCERPT_LINES = 3
_EXCERPT_WIDTH = 100
_EXCERPT_INDENT = "       "  # aligns the excerpt with the id, which follows the score


@click.command()
@index_argument
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", help="File, directory, or - for stdin.")
@index_model_option
@index_settings_option_group
@click.option("--prune", is_flag=True, help="Remove documents that came from these paths and are no longer in them.")
@click.option(
    "--allow-empty",
    is_flag=True,
    help="With --prune, also remove the documents of a file or directory that has no documents left.",
)
@click.option(
    "--replace", is_flag=True, help="Let a record replace a stored document with the same id from another file."
)
@format_option
@fields_option_group
@cluster_option_group
@load_option_group
@json_option
def ingest(
    location: str,
    paths: tuple[str, ...],
    model: str | None,
    settings: IndexSettings,
    prune: bool,
    allow_empty: bool,
    replace: bool,
    input_format: str | None,
    fields: vecpact.Fields,
    cluster: vecpact.Cluster | None,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Add or update documents from files, directories or stdin.

    The first run requires --model. It creates the index and stores that model's contract in it. Later runs embed only
    new and changed text. Exits with 1 if a record was rejected; all other records are stored.
    """
    from vecpact.api.indexes import open_or_create_index

    sources = vecpact.Sources(*paths, format=input_format, fields=fields)
    with open_or_create_index(location, model, settings, load_options) as index:
        report = index.ingest(
            sources, prune=prune, replace=replace, allow_empty=allow_empty, cluster=cluster, progress=True
        )
        document_count = index.count()
        fingerprint = index.contract.fingerprint

    print_result(
        {**report.to_json(), "documents": document_count, "fingerprint": fingerprint},
        [_format_counts(report), f"{report.embedded} chunks embedded; {location} holds {document_count} documents"],
        as_json=as_json,
    )
    if report.rejected:
        raise SystemExit(ExitStatus.FAILED)


def _format_counts(report: IngestReport) -> str:
    line = f"{report.stored} stored, {report.unchanged} unchanged, {report.skipped} skipped, {report.rejected} rejected"
    if report.replaced:
        line += f", {report.replaced} replaced"
    if report.removed:
        line += f", {report.removed} removed"
    return line


def _parse_where(
    context: click.Context, parameter: click.Parameter, conditions: tuple[str, ...]
) -> dict[str, list[object]] | None:
    """Return the accepted values of each metadata key, or None if there are no conditions."""
    values_by_key: dict[str, list[object]] = {}
    for condition in conditions:
        key, separator, value = condition.partition("=")
        if not separator or not key or key.endswith(("<", ">", "!")):
            raise click.BadParameter(f"{condition!r} does not have the form KEY=VALUE. Only equality is supported.")
        values_by_key.setdefault(key, []).extend(_parse_where_value(value))
    return values_by_key or None


def _parse_where_value(text: str) -> list[object]:
    """Return the values that `text` can mean. A shell does not distinguish 2020 from "2020", so both must match."""
    if not _JSON_SCALAR_PATTERN.fullmatch(text):
        return [text]
    scalar = json.loads(text)
    if isinstance(scalar, int) and abs(scalar) >= _INT64_LIMIT:
        return [text]
    return [text, scalar]


def _build_query(query: str | None, image: str | None, audio: str | None, video: str | None) -> str | vecpact.Media:
    media_files = [
        (modality, path) for modality, path in (("image", image), ("audio", audio), ("video", video)) if path
    ]
    if len(media_files) == 1:
        modality, path = media_files[0]
        return vecpact.Media(path, modality, caption=query or "")
    if media_files or query is None:
        raise click.UsageError("pass a QUERY, or exactly one of --image, --audio and --video")
    return query


_query_option_group = group_options(
    "query",
    _build_query,
    click.argument(
        "query", required=False, help="Text to search for. With --image, --audio or --video, an optional caption."
    ),
    click.option("--image", metavar="FILE", show_default="none", help="Use this image as the query."),
    click.option("--audio", metavar="FILE", show_default="none", help="Use this audio file as the query."),
    click.option(
        "--video", metavar="FILE", show_default="none", help="Use this video's frames and audio as the query."
    ),
)


@click.command()
@index_argument
@_query_option_group
@click.option("-k", type=POSITIVE_INT, default=10, metavar="N", help="Number of documents to return.")
@click.option(
    "--where",
    multiple=True,
    callback=_parse_where,
    metavar="KEY=VALUE",
    show_default="no filter",
    help="Return only documents with this metadata value. Can be repeated: all keys must match, and a repeated key "
    "matches any of its values.",
)
@index_model_option
@load_option_group
@json_option
def search(
    location: str,
    query: str | vecpact.Media,
    k: int,
    where: dict[str, list[object]] | None,
    model: str | None,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Find the documents most similar to a text or a media file."""
    from vecpact.api.indexes import open_index

    with open_index(location, model, load_options, low_latency=True) as index:
        hits = index.search(query, k, where)

    lines = []
    for hit in hits:
        lines += _format_hit(hit)
    print_result([hit.to_json() for hit in hits], lines or ["no documents match"], as_json=as_json)


def _format_hit(hit: vecpact.Hit) -> list[str]:
    """Return a line with the score, id and title, followed by an excerpt of the text."""
    heading = f"{hit.score:.3f}  {hit.id}{_format_position(hit)}  {hit.title}"
    excerpt = textwrap.wrap(
        " ".join(hit.text[:_MAX_EXCERPT_CHARACTERS].split()),
        _EXCERPT_WIDTH,
        initial_indent=_EXCERPT_INDENT,
        subsequent_indent=_EXCERPT_INDENT,
        max_lines=_MAX_EXCERPT_LINES,
    )
    return [" ".join(heading.splitlines()).rstrip(), *excerpt]


def _format_position(hit: vecpact.Hit) -> str:
    """Return the time range of a hit in a recording, the page of a hit in a PDF, or an empty string."""
    start_seconds = hit.metadata.get("start_seconds")
    end_seconds = hit.metadata.get("end_seconds")
    if isinstance(start_seconds, float) and isinstance(end_seconds, float):
        return f"  {hit.metadata.get('modality', '')} {_format_time(start_seconds)} to {_format_time(end_seconds)}"
    if "page" in hit.metadata:
        return f"  page {hit.metadata['page']}"
    return ""


def _format_time(seconds: float) -> str:
    return tqdm.format_interval(seconds + 0.5)  # it truncates, so this rounds to the nearest second


@click.command()
@index_argument
@click.argument("document_ids", nargs=-1, required=True, metavar="ID...", help="Id of a document to remove.")
@json_option
def delete(location: str, document_ids: tuple[str, ...], as_json: bool) -> None:
    """Remove documents from an index by id."""
    with vecpact.Index.open(location) as index:
        missing_ids = sorted(set(document_ids) - index.find_stored_ids(document_ids))
        deleted_count = index.delete(document_ids)
        document_count = index.count()

    lines = [f"{deleted_count} deleted"]
    lines += [f"not in the index: {document_id}" for document_id in missing_ids]
    print_result(
        {"deleted": deleted_count, "not_found": missing_ids, "documents": document_count}, lines, as_json=as_json
    )
