"""Text forms of the results that more than one command prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vecpact.cli.output import format_table
from vecpact.contract.json_types import JsonObject

if TYPE_CHECKING:
    from vecpact.evaluation.comparison import Comparison

type _Row = tuple[str, object]

_LABEL_BY_INFO_KEY = {
    "model": "model",
    "bundle": "bundle",
    "documents": "documents",
    "chunks": "chunks",
    "chunks_in_hnsw": "chunks in HNSW index",
    "vector": "named vector",
    "text_field": "text field",
    "migration": "migration phase",
}
_MAX_LISTED_QUERIES = 5
_MAX_QUERY_CHARACTERS = 90


def format_info(info: JsonObject) -> list[str]:
    """Return the result of `vecpact.info` as a table of labels and values. Keys without a value are omitted."""
    rows: list[_Row] = [(label, info.get(key)) for key, label in _LABEL_BY_INFO_KEY.items()]
    if info["records"]:
        rows += _build_record_rows(info["records"])
    for engine in info.get("engines", ()):
        rows.append(("engine", format_engine(engine)))
    for certificate in info.get("certificates", ()):
        contract = certificate["contract"]
        rows.append(("certificate", f"{contract['runtime_revision']} in {contract['dtype']}"))
    if "chunk_tokens" in info:
        rows.append(("chunking", f"up to {info['chunk_tokens']} tokens" if info["chunk_tokens"] else "none"))

    rows.append(("fingerprint", info["fingerprint"]))
    rows += [(f"  {field}", value) for field, value in info["contract"].items()]
    return format_table([(label, value) for label, value in rows if value is not None])


def format_engine(engine: JsonObject) -> str:
    """Return one line about a TensorRT engine, from its entry in the result of `vecpact.info`."""
    capabilities = ", ".join(str(capability) for capability in engine["capabilities"])
    target = engine["gpu"] or f"compute capability {capabilities}"
    status = "verified on this host" if engine["verified"] else "unverified until its first run on that GPU"
    return f"{engine['file']}: {engine['library']} {engine['version']} for {target}; {status}"


def format_comparison(comparison: Comparison) -> list[str]:
    """Return the change in each metric, the verdict, and the queries whose score decreased most."""
    lines = format_table(comparison.to_table_rows())
    lines.append(
        f"verdict: {comparison.verdict}; top-10 agreement: {comparison.agreement:.0%}; "
        f"{comparison.better} queries got better and {len(comparison.worse)} got worse"
    )
    if not comparison.worse:
        return lines

    rows = []
    for query in comparison.worse[:_MAX_LISTED_QUERIES]:
        text = " ".join(query.text.split())
        rows.append((f"  {query.baseline:.3f} to {query.value:.3f}", text[:_MAX_QUERY_CHARACTERS]))
    return [*lines, "queries with the largest decrease in nDCG@10:", *format_table(rows)]


def _build_record_rows(records: JsonObject) -> list[_Row]:
    processor = records["processor_revision"]
    prompts = records["prompt_policy"]
    rows: list[_Row] = [
        ("pooling", "+".join(processor["pooling"])),
        ("token limit", processor["max_tokens"]),
        ("query prompt", repr(prompts["query_prompt"])),
        ("document prompt", repr(prompts["document_prompt"])),
    ]
    if media := processor.get("media"):
        description = (
            f"{media['image_tokens']} tokens per image, video at {media['frame_rate']:g} frames/s, "
            f"audio at {media['sample_rate']} Hz, spans of up to {media['span_seconds']} s"
        )
        rows.append(("media", description))
    return rows
