"""What a checkpoint's vision and audio encoders add to a bundle: records, probes, and a copy of the checkpoint."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import compute_revision
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import Probe
from vecpact.contract.records import MediaSettings, Records
from vecpact.contract.vectors import validate_and_normalize
from vecpact.exporter.media_samples import generate_media_samples
from vecpact.exporter.options import ExportOptions
from vecpact.serving.bundle import CHECKPOINT_DIRECTORY
from vecpact.serving.hub import list_checkpoint_files
from vecpact.serving.integrity import hash_file
from vecpact.serving.manifest import MediaManifest
from vecpact.serving.media.decoding import decode_media
from vecpact.serving.media.types import Media
from vecpact.serving.modeling.checkpoint import get_base_transformer, get_transformer, load_sentence_transformer
from vecpact.serving.modeling.model_record import get_non_default_settings, hash_weights

_SUPPORTED_IMAGE_TOKENS = (70, 140, 280, 560, 1120)
_MIN_FRAME_RATE = 0.01
_MAX_FRAME_RATE = 30
_MAX_AUDIO_SECONDS = 30  # the feature extractor discards the rest
_DECODING_VERSION = "upright-on-white-mono-v1"

# Only these settings are hashed, so that one that a later transformers version adds does not change the fingerprint.
_IMAGE_SETTINGS = ("do_resize", "resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_AUDIO_SETTINGS = (
    "feature_size",
    "fft_length",
    "frame_length",
    "hop_length",
    "min_frequency",
    "max_frequency",
    "mel_floor",
    "preemphasis",
    "dither",
    "input_scale_factor",
    "per_bin_mean",
    "per_bin_stddev",
)


def describe_media(
    checkpoint_directory: Path, records: Records, dimension: int, options: ExportOptions
) -> tuple[Records, tuple[Probe, ...]]:
    """Load a checkpoint with its media encoders, and compute their part of the contract.

    Args:
        checkpoint_directory: The directory of a checkpoint that has media encoders.
        records: Its records for text.
        dimension: The dimension that the vectors are truncated to.
        options: The options of the export.

    Returns:
        `records` with the `media` field of each record set, and one probe for each modality.

    Raises:
        InputError: If `options.image_tokens` or `options.frame_rate` is invalid, or the video format is unsupported.
    """
    _check_media_options(options)
    model = load_sentence_transformer(checkpoint_directory, records.processor.pooling, media=True)
    settings = _build_media_settings(model, checkpoint_directory, options)

    records = Records(
        model=replace(records.model, media=_describe_encoders(model)),
        processor=replace(records.processor, media=settings),
        prompts=replace(records.prompts, media={"media_prompt": "", "media_order": ["caption", "media"]}),
    )
    samples = generate_media_samples(settings.frame_rate)
    return records, tuple(_compute_probe(model, sample, settings, dimension) for sample in samples)


def copy_checkpoint(checkpoint_directory: Path, bundle_directory: Path, probes: Sequence[Probe]) -> MediaManifest:
    """Copy the checkpoint into the bundle, so that the bundle can be moved, and return its manifest entry."""
    file_hashes = {}
    for source_path in list_checkpoint_files(checkpoint_directory):
        relative_path = source_path.relative_to(checkpoint_directory)
        target_path = bundle_directory / CHECKPOINT_DIRECTORY / relative_path
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, target_path)
        file_hashes[relative_path.as_posix()] = hash_file(target_path)
    return MediaManifest(file_hashes, str(torch.__version__), tuple(probes))


def _check_media_options(options: ExportOptions) -> None:
    if options.image_tokens not in (None, *_SUPPORTED_IMAGE_TOKENS):
        raise InputError(
            f"{format_parameter('image_tokens')} is {options.image_tokens}; choose one of "
            f"{', '.join(map(str, _SUPPORTED_IMAGE_TOKENS))}"
        )
    if options.frame_rate is not None and not _MIN_FRAME_RATE <= options.frame_rate <= _MAX_FRAME_RATE:
        raise InputError(
            f"{format_parameter('frame_rate')} is {options.frame_rate}; choose {_MIN_FRAME_RATE} to {_MAX_FRAME_RATE} "
            "frames per second"
        )


def _build_media_settings(model: SentenceTransformer, directory: Path, options: ExportOptions) -> MediaSettings:
    processor = get_transformer(model).processor
    image_processor = processor.image_processor
    video_processor = processor.video_processor
    audio_processor = processor.feature_extractor
    if video_processor.add_timestamps:
        raise InputError(
            f"{directory} inserts timestamps between the frames of a video, which is not supported. Export it with "
            f"{format_parameter('media', False)}."
        )

    image_tokens = options.image_tokens or image_processor.max_soft_tokens
    pixels_per_token = (image_processor.patch_size * image_processor.pooling_kernel_size) ** 2
    frame_rate = float(options.frame_rate or video_processor.fps)
    max_video_milliseconds = int(1000 * video_processor.max_frames / frame_rate)
    feature_settings = [
        _read_settings(image_processor, _IMAGE_SETTINGS),
        _read_settings(video_processor, _IMAGE_SETTINGS),
        _read_settings(audio_processor, _AUDIO_SETTINGS),
    ]
    return MediaSettings(
        image_tokens=image_tokens,
        image_pixels=image_tokens * pixels_per_token,
        frame_tokens=video_processor.max_soft_tokens,
        frame_rate=frame_rate,
        sample_rate=audio_processor.sampling_rate,
        span_seconds=min(_MAX_AUDIO_SECONDS, max_video_milliseconds / 1000),
        decoding=_DECODING_VERSION,
        features_hash=compute_revision(feature_settings),
    )


def _read_settings(processor: object, names: Sequence[str]) -> JsonObject:
    """Return attributes of a transformers processor, with arrays, tuples and enums converted to JSON values."""
    return {name: np.asarray(getattr(processor, name)).tolist() for name in names}


def _describe_encoders(model: SentenceTransformer) -> JsonObject:
    transformer = get_base_transformer(model)
    return {
        "weights_with_towers": hash_weights(transformer),
        "vision_settings": get_non_default_settings(transformer.config.vision_config),
        "audio_settings": get_non_default_settings(transformer.config.audio_config),
    }


def _compute_probe(model: SentenceTransformer, media: Media, settings: MediaSettings, dimension: int) -> Probe:
    model_input: dict[str, object] = {"text": media.caption} if media.caption else {}
    model_input[media.modality] = decode_media(media, settings)
    processing_options = {"image": {"max_soft_tokens": settings.image_tokens}, "video": {"do_sample_frames": False}}

    vectors = model.encode([model_input], prompt="", processing_kwargs=processing_options, truncate_dim=dimension)
    vector = validate_and_normalize(vectors, dimension)[0]
    return Probe(media.to_input(), "document", token_ids=[], vector=vector, is_long=False)
