"""Commands that export and run a model: export, engine and embed."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

import vecpact
from vecpact.cli.option_groups import fields_option_group, load_option_group, to_load_keywords
from vecpact.cli.options import MODEL_HELP, POSITIVE_INT, dim_option, format_option, json_option
from vecpact.cli.output import format_table, print_result
from vecpact.cli.summaries import format_engine, format_info
from vecpact.serving.load_options import LoadOptions

if TYPE_CHECKING:
    from vecpact.contract.probes import Role
    from vecpact.serving.bundle import Bundle

_PROMPT_DEFAULT = "the checkpoint's, else that of its model family"


@click.command()
@click.argument("model", help="Hugging Face Hub id or checkpoint directory.")
@click.option("-o", "--output", required=True, metavar="BUNDLE", help="Directory to write the bundle to.")
@dim_option
@click.option(
    "--max-tokens",
    type=POSITIVE_INT,
    metavar="N",
    show_default="the model's limit, at most 8192",
    help="Maximum number of tokens in one input. Longer inputs are truncated.",
)
@click.option("--query-prompt", metavar="TEXT", show_default=_PROMPT_DEFAULT, help="Prefix to add to each query.")
@click.option("--document-prompt", metavar="TEXT", show_default=_PROMPT_DEFAULT, help="Prefix to add to each document.")
@click.option(
    "--pooling",
    metavar="MODE",
    show_default="the checkpoint's",
    help="How token embeddings are combined into one vector: mean, cls, max or lasttoken. Required if the checkpoint "
    "does not specify it.",
)
@click.option(
    "--dtype",
    default="auto",
    metavar="DTYPE",
    help="Default precision of the bundle: float32, bfloat16, float16, w8a8 or int8. With auto, each host selects the "
    "fastest one that passes its checks.",
)
@click.option(
    "--calibration",
    metavar="PATH",
    show_default="none",
    help="File or directory with texts that resemble your data. They calibrate the scales of int8 (which requires "
    "them) and w8a8, or check float16 for overflow.",
)
@format_option
@fields_option_group
@click.option(
    "--media/--no-media", default=True, help="Include or omit the image and audio encoders of a multimodal model."
)
@click.option(
    "--image-tokens",
    type=int,
    metavar="N",
    show_default="the model's",
    help="Number of tokens for each image, which determines the resolution that it is resized to.",
)
@click.option(
    "--frame-rate",
    type=float,
    metavar="X",
    show_default="the model's",
    help="Number of frames to sample from each second of a video.",
)
@click.option("--tensorrt", is_flag=True, help="After the export, build a TensorRT engine as `vecpact engine` does.")
@click.option(
    "--normalize",
    is_flag=True,
    help="Export a model that was trained for dot-product similarity. vecpact normalizes all vectors, which can change "
    "that model's rankings.",
)
@click.option("--trust-remote-code", is_flag=True, help="Allow the Python code that comes with the checkpoint to run.")
@click.option("--force", is_flag=True, help="Replace a different bundle in the output directory.")
@json_option
def export(
    model: str,
    output: str,
    dim: int | None,
    max_tokens: int | None,
    query_prompt: str | None,
    document_prompt: str | None,
    pooling: str | None,
    dtype: str,
    calibration: str | None,
    input_format: str | None,
    fields: vecpact.Fields,
    media: bool,
    image_tokens: int | None,
    frame_rate: float | None,
    tensorrt: bool,
    normalize: bool,
    trust_remote_code: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Export a checkpoint to a verified ONNX bundle.

    A bundle is a directory with the model's graphs, its tokenizer and its reference vectors. It is written only if it
    reproduces the checkpoint's vectors. --format and the field options describe the --calibration files.
    """
    from vecpact.api.embed import create_text_sources, iter_calibration_texts
    from vecpact.exporter.tensorrt_engine import select_library

    if tensorrt:
        select_library("auto")  # reports a missing extra before the slow export starts
    calibration_texts = None
    if calibration is not None:
        calibration_texts = iter_calibration_texts(create_text_sources(calibration, input_format, fields))

    bundle = vecpact.export(
        model,
        output,
        dim=dim,
        max_tokens=max_tokens,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
        pooling=pooling,
        dtype=dtype,
        calibration=calibration_texts,
        media=media,
        image_tokens=image_tokens,
        frame_rate=frame_rate,
        normalize=normalize,
        trust_remote_code=trust_remote_code,
        force=force,
    )
    if tensorrt:
        vecpact.build_engine(bundle.path)

    description = vecpact.info(bundle.path)
    print_result(description, [*format_info(description), "", *_format_recorded_parity(bundle)], as_json=as_json)


def _format_recorded_parity(bundle: Bundle) -> list[str]:
    from vecpact.serving.parity import ParityResult, build_parity_table

    results = [ParityResult(variant, cases) for variant, cases in bundle.manifest.parity.items()]
    return format_table(build_parity_table(results))


@click.command()
@click.argument("bundle", help="Directory of the bundle, to which the engine is added.")
@click.option(
    "--dtype",
    default="auto",
    metavar="DTYPE",
    help="Precision of the engine, for which the bundle must have a graph. auto selects the bundle's default, or else "
    "bfloat16.",
)
@click.option(
    "--library",
    default="auto",
    metavar="LIBRARY",
    help="Library that builds the engine: tensorrt, which needs the target GPU, or tensorrt-rtx, which needs no GPU. "
    "auto selects one that is installed.",
)
@click.option(
    "--capability",
    "capabilities",
    type=int,
    multiple=True,
    metavar="N",
    show_default="all that it supports from Ampere on",
    help="For tensorrt-rtx, a CUDA compute capability to build for, such as 89 for 8.9 (Ada). Can be repeated.",
)
@json_option
def engine(bundle: str, dtype: str, library: str, capabilities: tuple[int, ...], as_json: bool) -> None:
    """Build a TensorRT engine and add it to a bundle."""
    record = vecpact.build_engine(bundle, dtype=dtype, library=library, capabilities=capabilities)
    result = {**record.to_json(), "verified": False}
    print_result(result, [format_engine(result)], as_json=as_json)


@click.command()
@click.argument("model", help=MODEL_HELP)
@click.argument("file", help="File or directory with the records to embed, or - for stdin.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="OUT.npy",
    help="NumPy file to write. It gets one float32 row for each record, in input order.",
)
@click.option(
    "--role",
    type=click.Choice(["query", "document"]),
    default="document",
    help="Whether the texts are queries or documents, which selects the model's prompt.",
)
@format_option
@fields_option_group
@load_option_group
@json_option
def embed(
    model: str,
    file: str,
    output: Path,
    role: Role,
    input_format: str | None,
    fields: vecpact.Fields,
    load_options: LoadOptions,
    as_json: bool,
) -> None:
    """Embed the records of a file into a NumPy array.

    In a .txt file and on stdin, each line that is not blank is one record.
    """
    from vecpact.api.embed import create_text_sources, embed_to_file

    sources = create_text_sources(file, input_format, fields)
    embedder = vecpact.load(model, **to_load_keywords(load_options))
    result = embed_to_file(embedder, sources, output, role)

    line = (
        f"wrote {result.row_count} vectors of dimension {result.contract.dimension} to {output} "
        f"(contract {result.contract.short_fingerprint})"
    )
    print_result(result.to_json(), [line], as_json=as_json)
