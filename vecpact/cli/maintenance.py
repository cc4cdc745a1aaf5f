"""Commands that maintain an index: adopt, certify, audit, copy and unlock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

import vecpact
from vecpact.cli.errors import ExitStatus
from vecpact.cli.option_groups import index_settings_option_group, load_option_group, to_load_keywords
from vecpact.cli.options import (
    MODEL_HELP,
    NON_NEGATIVE_INT,
    POSITIVE_INT,
    index_argument,
    index_model_option,
    json_option,
)
from vecpact.cli.output import format_table, print_result, shorten_fingerprint
from vecpact.serving.load_options import LoadOptions

if TYPE_CHECKING:
    from vecpact.api.indexes import IndexSettings
    from vecpact.index.certificate import Certificate
    from vecpact.index.maintenance.adopt import AdoptionResult
    from vecpact.index.maintenance.audit_result import AuditResult

_MAX_LISTED_FAULTS = 20
_TEMPLATE_HELP = r"For a text that consists of several fields, a template such as '{meta.title}\n{content}'."

_collection_argument = click.argument(
    "location", metavar="INDEX", help="URL of a Qdrant collection: http(s)://HOST:6333/NAME."
)


@click.command()
@_collection_argument
@click.option(
    "--model", required=True, metavar="MODEL", help=f"Model that produced the collection's vectors: {MODEL_HELP}"
)
@click.option(
    "--vector",
    metavar="NAME",
    show_default="the only dense vector",
    help="Named vector to adopt, if the collection has several dense vectors.",
)
@click.option(
    "--text-field",
    metavar="KEY",
    show_default="detected from the payloads",
    help=f"Payload key that holds the embedded text, such as body or doc.text. {_TEMPLATE_HELP}",
)
@click.option("--repair", is_flag=True, help="Re-embed faulty points instead of refusing the collection.")
@click.option(
    "--sample",
    type=POSITIVE_INT,
    metavar="N",
    show_default="all points",
    help="Verify a random sample of about N points.",
)
@click.option("--dry-run", is_flag=True, help="Run all checks, but write nothing.")
@load_option_group
@json_option
def adopt(
    location: str,
    model: str,
    vector: str | None,
    text_field: str | None,
    repair: bool,
    sample: int | None,
    dry_run: bool,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Store a model's contract in an existing Qdrant collection.

    Each stored vector is verified by its provenance tag, or by re-embedding its text. Exits with 3 if one does not
    match. Without --repair, only the collection's metadata is written.
    """
    embedder = vecpact.load(model, **to_load_keywords(load_options))
    result = vecpact.adopt(
        location,
        embedder,
        vector=vector,
        text_field=text_field,
        repair=repair,
        sample=sample,
        dry_run=dry_run,
        progress=True,
    )
    print_result(
        {**result.to_json(), "adopted": not dry_run, "proved": "a sample only" if sample else "all points"},
        _format_adoption(result, is_dry_run=dry_run, is_sampled=bool(sample)),
        as_json=as_json,
    )


def _format_adoption(result: AdoptionResult, *, is_dry_run: bool, is_sampled: bool) -> list[str]:
    lines = [
        f"{'would adopt' if is_dry_run else 'adopted'} the vector {result.vector!r} with contract "
        f"{shorten_fingerprint(result.fingerprint)} and text field {result.text_field!r}",
        f"{result.sampled} of {result.points} points were compared with a new embedding of their text",
    ]
    if result.tagged:
        lines.append(f"{result.tagged} points were verified by their tags")
    if result.faulty:
        lines.append(f"{result.faulty} faulty points {'would be' if is_dry_run else 'were'} re-embedded")
    if is_sampled:
        lines.append("Only a sample was verified. Run `vecpact audit` to verify all points.")
    return lines


@click.command()
@index_argument
@index_model_option
@click.option("--list", "should_list", is_flag=True, help="List the index's certificates instead of adding one.")
@click.option(
    "--revoke",
    "fingerprint_prefix",
    metavar="FINGERPRINT",
    show_default="none",
    help="Revoke the certificate with this fingerprint or unique fingerprint prefix.",
)
@load_option_group
@json_option
def certify(
    location: str,
    model: str | None,
    should_list: bool,
    fingerprint_prefix: str | None,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Allow an index to accept another runtime or dtype.

    The model is run with --runtime and --dtype, and its vectors are compared with those of the index. If they match,
    a certificate for that contract is stored in the index. Exits with 3 if they do not match.
    """
    if fingerprint_prefix is not None:
        _revoke_certificate(location, fingerprint_prefix, as_json)
    elif should_list:
        _list_certificates(location, as_json)
    else:
        _add_certificate(location, model, load_options, as_json)


def _revoke_certificate(location: str, fingerprint_prefix: str, as_json: bool) -> None:
    from vecpact.index.maintenance.certify import revoke_certificate

    fingerprint = revoke_certificate(location, fingerprint_prefix)
    print_result({"revoked": fingerprint}, [f"revoked the certificate {fingerprint}"], as_json=as_json)


def _list_certificates(location: str, as_json: bool) -> None:
    from vecpact.index.handle import read_state
    from vecpact.index.maintenance.certify import list_certificates

    entries = list_certificates(read_state(location))
    lines = _format_certificates([entry.certificate for entry in entries]) if entries else ["no certificates"]
    print_result([entry.to_json() for entry in entries], lines, as_json=as_json)


def _add_certificate(location: str, model: str | None, load_options: LoadOptions, as_json: bool) -> None:
    from vecpact.api.indexes import load_index_embedder
    from vecpact.index.handle import read_state

    embedder = load_index_embedder(read_state(location), model, load_options)
    certificate = vecpact.certify(location, embedder)
    if certificate is None:
        print_result(
            {"fingerprint": embedder.contract.fingerprint, "certified": False},
            ["this is the index's own contract, which needs no certificate. Pass another --runtime or --dtype."],
            as_json=as_json,
        )
    else:
        print_result(
            {"fingerprint": certificate.contract.fingerprint, "certified": True, **certificate.to_json()},
            _format_certificates([certificate]),
            as_json=as_json,
        )


def _format_certificates(certificates: Sequence[Certificate]) -> list[str]:
    rows: list[Sequence[object]] = [
        ("certified", "runtime", "dtype", "min probe cosine", "min stored cosine", "sample size", "threshold", "date")
    ]
    for certificate in certificates:
        contract = certificate.contract
        rows.append(
            (
                contract.short_fingerprint,
                contract.runtime_revision,
                contract.dtype,
                _format_cosine(certificate.probe_cosine),
                _format_cosine(certificate.stored_cosine),
                certificate.sample_size,
                certificate.min_cosine,
                certificate.date,
            )
        )
    return format_table(rows)


def _format_cosine(cosine: float | None) -> str:
    return "-" if cosine is None else f"{cosine:.6f}"


@click.command()
@index_argument
@click.option("--repair", is_flag=True, help="Re-embed the faulty points. Their payloads are not changed.")
@click.option("--reembed", is_flag=True, help="Re-embed every text, even if its vector's provenance tag matches it.")
@click.option(
    "--sample",
    type=NON_NEGATIVE_INT,
    metavar="N",
    show_default="all points",
    help="Re-embed and compare only about N points. All points are still checked for NaN, zero and missing vectors, "
    "and for the tags of other contracts.",
)
@click.option(
    "--text-field",
    metavar="KEY",
    show_default="the key recorded in the index",
    help="Payload key that holds the embedded text, in a collection that your application writes. It replaces the "
    f"recorded key for all later commands. {_TEMPLATE_HELP}",
)
@index_model_option
@load_option_group
@json_option
def audit(
    location: str,
    repair: bool,
    reembed: bool,
    sample: int | None,
    text_field: str | None,
    model: str | None,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Check the stored vectors of an index, and optionally repair them.

    A vector is verified by its provenance tag if that matches the index's contract and the point's text. All other
    texts, and a small sample of the tagged ones, are re-embedded.

    A vector is faulty if it is not finite (nan), all zeros (zero), absent (missing), the embedding of an earlier
    version of its text (stale), or not the embedding of its text for another reason (foreign). Exits with 3 if a fault
    remains, or if a vector could not be checked.
    """
    from vecpact.api.indexes import open_index

    with open_index(location, model, load_options) as index:
        result = vecpact.audit(
            index, repair=repair, reembed=reembed, sample=sample, text_field=text_field, progress=True
        )
        recorded_text_field = index.states.state.text_field

    print_result(result.to_json(), _format_audit(result, recorded_text_field, repair=repair), as_json=as_json)
    if result.left:
        raise SystemExit(ExitStatus.REFUSED)


def _format_audit(result: AuditResult, text_field: str | None, *, repair: bool) -> list[str]:
    rows: list[tuple[str, object]] = [(fault.kind, fault.document) for fault in result.faults]
    rows += [("incomplete", document_id) for document_id in result.incomplete]
    lines = format_table(rows[:_MAX_LISTED_FAULTS])

    fault_counts = ", ".join(f"{count} {kind}" for kind, count in result.counts.items())
    lines.append(
        f"{result.points} points read, {result.tagged} verified by tag, {result.embedded} re-embedded; "
        f"faulty vectors: {fault_counts}"
    )

    unrepaired_count = result.fault_count - result.repaired
    if repair:
        lines.append(f"{result.repaired} repaired")
    if unrepaired_count and repair:
        lines.append(f"{unrepaired_count} faulty points have no text to embed. Write them again or delete them.")
    elif unrepaired_count:
        lines.append("Pass --repair to re-embed the faulty points.")

    if result.unchecked and text_field:
        lines.append(
            f"{result.unchecked} not checked: these points have no text under the payload key {text_field!r}. Pass the "
            "correct key as --text-field."
        )
    elif result.unchecked:
        lines.append(
            f"{result.unchecked} not checked: their text, their media file or their model (--model) is missing"
        )

    if result.incomplete:
        lines.append(f"{len(result.incomplete)} documents lack chunks or mix two versions. Ingest them again.")
    return lines


@click.command()
@index_argument
@click.argument("target", metavar="NEW_INDEX", help="Directory or collection URL of the copy.")
@click.option(
    "--model",
    metavar="MODEL",
    show_default="the model of INDEX",
    help=f"Re-embed the documents with this model: {MODEL_HELP}",
)
@click.option(
    "--alias",
    metavar="NAME",
    show_default="none",
    help="Point this Qdrant alias at the copy after all ids and content hashes have been verified.",
)
@index_settings_option_group
@load_option_group
@json_option
def copy(
    location: str,
    target: str,
    model: str | None,
    alias: str | None,
    settings: IndexSettings,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Copy an index to another directory or Qdrant collection.

    With another model or chunk size, the documents are re-embedded. Pause all writers of INDEX first. If the command is
    interrupted, run it again to resume.
    """
    from vecpact.api.indexes import load_requested_embedder

    with vecpact.Index.open(location) as source:
        embedder = load_requested_embedder(source.states.state, model, load_options)
        result = vecpact.copy(source, target, embedder=embedder, alias=alias, progress=True, **settings)

    lines = [
        f"{result.written} points written, {result.embedded} embedded; the ids and content hashes of all "
        f"{result.documents} documents match the source"
    ]
    if alias:
        lines.append(f"the alias {alias} points to {target}")
    print_result({**result.to_json(), "alias": alias}, lines, as_json=as_json)


@click.command()
@_collection_argument
@json_option
def unlock(location: str, as_json: bool) -> None:
    """Release the lock that a killed command left on a collection."""
    from vecpact.api.indexes import unlock_index

    was_locked = unlock_index(location)
    line = f"released the lock on {location}" if was_locked else f"{location} was not locked"
    print_result({"unlocked": was_locked}, [line], as_json=as_json)
