"""The entry point of an export. It validates the request before it imports torch."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from vecpact.contract.dtypes import AUTO, Dtype
from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.exporter.options import CALIBRATED_DTYPES, ExportOptions
from vecpact.exporter.output import check_bundle_output
from vecpact.exporter.quantization.calibration_data import select_calibration_texts
from vecpact.serving.bundle import Bundle
from vecpact.serving.hub import has_media_encoders, resolve_checkpoint
from vecpact.utils.dependencies import require_extra

logger = logging.getLogger("vecpact")


def export(
    model: str | Path,
    output: str | Path,
    *,
    dim: int | None = None,
    max_tokens: int | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    pooling: str | None = None,
    dtype: str = AUTO,
    calibration: Iterable[str] | None = None,
    media: bool = True,
    image_tokens: int | None = None,
    frame_rate: float | None = None,
    normalize: bool = False,
    trust_remote_code: bool = False,
    force: bool = False,
) -> Bundle:
    """Export a checkpoint to an ONNX bundle. The bundle appears at `output` only after it has passed parity.

    Args:
        model: A Hugging Face Hub id or a checkpoint directory.
        output: The directory of the bundle.
        dim: Truncate the vectors to this dimension. The default is the model's dimension.
        max_tokens: The token limit. The default is the model's limit, up to 8,192.
        query_prompt: The prefix of each query, or "" for none. By default it comes from the checkpoint, or else from
            the table of known model families.
        document_prompt: The prefix of each document, or "" for none. Its default is chosen in the same way.
        pooling: Replaces the checkpoint's pooling mode, and is required if it declares none. One of "mean", "cls",
            "max", "lasttoken", "weightedmean" and "mean_sqrt_len_tokens".
        dtype: The dtype in which the bundle is loaded by default: "auto", "float32", "bfloat16", "float16", "w8a8" or
            "int8". Every bundle has float32 and bfloat16 graphs; another dtype is added to them.
        calibration: At least 64 distinct texts that resemble the ones to be embedded. They are required for int8, and
            optional for w8a8 and float16. None of them is stored in the bundle.
        media: Whether to include the vision and audio encoders of a model that has them.
        image_tokens: The maximum number of tokens of an image. The default is the model's.
        frame_rate: The number of video frames to sample per second. The default is the model's.
        normalize: Accept a model that was trained for another similarity than cosine, and normalize its vectors.
        trust_remote_code: Run Python code that is part of the checkpoint.
        force: Replace a different bundle at `output`.

    Returns:
        The new bundle.

    Raises:
        InputError: If an option is invalid, the checkpoint cannot be exported correctly, or `output` has content that
            must not be replaced.
        ParityError: If the exported graphs do not reproduce the checkpoint's vectors, or `dtype` is too inaccurate.
        VecpactError: If a required extra is not installed, or torch cannot trace the model.
    """
    require_extra("export", "exporting a checkpoint", "torch", "sentence_transformers", "onnxscript")
    output_directory = Path(output).resolve()
    check_bundle_output(output_directory)

    options = ExportOptions(
        dim=dim,
        max_tokens=max_tokens,
        query_prompt=query_prompt,
        document_prompt=document_prompt,
        pooling=pooling,
        dtype=dtype,
        calibration=calibration,
        media=media,
        image_tokens=image_tokens,
        frame_rate=frame_rate,
        normalize=normalize,
        trust_remote_code=trust_remote_code,
        force=force,
    )
    _require_dtype_extras(options.dtype)
    calibration_texts = select_calibration_texts(options.calibration, options.dtype)

    checkpoint_directory = resolve_checkpoint(str(model))
    options = _resolve_media_option(options, checkpoint_directory)

    logger.info("Loading %s", model)
    from vecpact.exporter.stages import run_export_stages

    return run_export_stages(str(model), checkpoint_directory, output_directory, options, calibration_texts)


def _require_dtype_extras(dtype: str) -> None:
    if dtype == Dtype.W8A8:
        require_extra("cpu", "w8a8", "onnxruntime")
    if dtype in CALIBRATED_DTYPES:
        require_extra("export", f"measuring activations for {dtype}", "openvino")


def _resolve_media_option(options: ExportOptions, checkpoint_directory: Path) -> ExportOptions:
    """Return `options` with `media` turned off if the checkpoint has no media encoders."""
    if options.media and has_media_encoders(checkpoint_directory):
        purpose = f"exporting vision and audio encoders (which {format_parameter('media', False)} omits)"
        require_extra("media", purpose, "av", "pillow_heif")
        return options

    if options.image_tokens or options.frame_rate:
        raise InputError(
            f"{format_parameter('image_tokens')} and {format_parameter('frame_rate')} apply only to a bundle that "
            "embeds media, and this one embeds only text. Omit them."
        )
    return replace(options, media=False)
