"""Arguments and options that several commands share, each of which passes one plain value to its command."""

from collections.abc import Callable
from pathlib import Path

import click

type CommandFunction = Callable[..., None]
type CommandDecorator = Callable[[CommandFunction], CommandFunction]

POSITIVE_INT = click.IntRange(min=1)
NON_NEGATIVE_INT = click.IntRange(min=0)
POSITIVE_FLOAT = click.FloatRange(min=0, min_open=True)

MODEL_HELP = "Hugging Face Hub id, checkpoint directory, bundle or endpoint URL."
INDEX_HELP = "Index directory, or URL of a Qdrant collection: http(s)://HOST:6333/NAME."


def _check_report_path(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Reject an unusable path before the command starts its slow work."""
    if path is not None:
        from vecpact.utils.filesystem import check_output_path

        check_output_path(path, ".html")
    return path


index_argument = click.argument("location", metavar="INDEX", help=INDEX_HELP)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

index_model_option = click.option(
    "--model",
    metavar="MODEL",
    show_default="the bundle recorded in the index",
    help=f"Model that embeds the texts: {MODEL_HELP}",
)

runtime_option = click.option(
    "--runtime",
    default="auto",
    metavar="RUNTIME",
    help="Library that runs the model: openvino, onnxruntime, torch, or another one that `vecpact doctor` lists. "
    "auto selects the runtime of the index, or else the fastest one on this host.",
)

dtype_option = click.option(
    "--dtype",
    default="auto",
    metavar="DTYPE",
    help="Precision in which the model computes: float32, bfloat16, float16, w8a8 or int8. auto selects the dtype of "
    "the index, or else the bundle's default.",
)

dim_option = click.option(
    "--dim",
    type=POSITIVE_INT,
    metavar="N",
    show_default="that of the model or the index",
    help="Truncate each vector to its first N dimensions, then normalize it.",
)

no_chunk_option = click.option(
    "--no-chunk",
    is_flag=True,
    help="Store one vector for each document instead of one for each chunk. Text beyond the model's token limit is "
    "truncated.",
)

storage_option = click.option(
    "--storage",
    type=click.Choice(["float32", "float16"]),
    show_default="that of the existing index, else float32",
    help="Data type in which Qdrant stores the vectors.",
)

split_option = click.option(
    "--split", default="test", metavar="NAME", help="Split of the BEIR data set to score, read from qrels/NAME.tsv."
)

format_option = click.option(
    "--format",
    "input_format",
    metavar="FORMAT",
    show_default="from the file extension",
    help="Format of the input: jsonl, json, csv, tsv, parquet, lines, txt, md or pdf.",
)

report_option = click.option(
    "--report",
    "report_path",
    type=click.Path(path_type=Path),
    callback=_check_report_path,
    metavar="OUT.html",
    show_default="no report",
    help="Also write an HTML report with tables and plots to this file.",
)
