"""The stages of an export, from loading the checkpoint to publishing the bundle."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import ROLES, Probe
from vecpact.contract.records import Records
from vecpact.exporter import validation
from vecpact.exporter.graph.mixed_precision import check_float16_architecture
from vecpact.exporter.graph.tracing import trace_encoder
from vecpact.exporter.graph.variants import write_variants
from vecpact.exporter.memory import release_memory
from vecpact.exporter.options import ExportOptions
from vecpact.exporter.output import check_bundle_output
from vecpact.exporter.parity_checks import check_bundle_parity
from vecpact.exporter.processor import build_processor_record, extract_tokenizer
from vecpact.exporter.prompts import match_family, select_prompts
from vecpact.exporter.quantization.calibration_data import build_calibration_batches
from vecpact.exporter.reference import compute_odd_shape_references, compute_probes
from vecpact.serving.bundle import TOKENIZER_FILE, Bundle, is_bundle_directory
from vecpact.serving.manifest import BundleSource, Manifest
from vecpact.serving.modeling.checkpoint import load_sentence_transformer
from vecpact.serving.modeling.encoder import TextEncoder
from vecpact.serving.modeling.model_record import build_model_record
from vecpact.serving.preprocessing import TextPreprocessor
from vecpact.utils.filesystem import replace_directory_atomically

logger = logging.getLogger("vecpact")

_TRACED_GRAPH_FILE = "traced.onnx"  # deleted before the bundle is published


@dataclass(frozen=True)
class _LoadedCheckpoint:
    """A validated checkpoint in memory. `token_id_limit` is the result of `validation.check_tokenizer`."""

    name: str
    directory: Path
    model: SentenceTransformer
    tokenizer: Tokenizer
    token_id_limit: int | None


def run_export_stages(
    model_name: str,
    checkpoint_directory: Path,
    output_directory: Path,
    options: ExportOptions,
    calibration_texts: Sequence[str],
) -> Bundle:
    """Export a checkpoint to a staging directory, and move the bundle to `output_directory` if it passes parity.

    Args:
        model_name: The Hub id or path that the user passed.
        checkpoint_directory: The local directory of that checkpoint.
        output_directory: The absolute path of the bundle.
        options: The options. `media` must be false unless the checkpoint has media encoders.
        calibration_texts: The texts that were selected from `options.calibration`.

    Returns:
        The published bundle.
    """
    checkpoint = _load_checkpoint(model_name, checkpoint_directory, options)
    manifest = _build_manifest(checkpoint, options)
    preprocessor = _create_preprocessor(checkpoint, manifest)
    dimension = _resolve_dimension(checkpoint.model, options.dim)

    media_probes: tuple[Probe, ...] = ()
    if options.media:
        from vecpact.exporter import media  # it needs the media extra

        logger.info("Computing reference vectors for an image, a sound and a video")
        records, media_probes = media.describe_media(checkpoint_directory, manifest.records, dimension, options)
        manifest = replace(manifest, records=records)
        release_memory()
    if not options.force:
        _check_no_different_bundle(output_directory, manifest, dimension)

    probes = _compute_text_probes(checkpoint, preprocessor, dimension)
    odd_shapes = compute_odd_shape_references(checkpoint.model, preprocessor, probes)

    with replace_directory_atomically(output_directory) as staging_directory:
        if options.media:
            media_manifest = media.copy_checkpoint(checkpoint_directory, staging_directory, media_probes)
            manifest = replace(manifest, media=media_manifest)
        bundle = Bundle(staging_directory, manifest, probes)

        vocabulary_size = checkpoint.token_id_limit or checkpoint.tokenizer.get_vocab_size()
        calibration = build_calibration_batches(bundle, preprocessor, calibration_texts, vocabulary_size)
        traced_path = _trace_checkpoint(checkpoint, bundle)

        # The following stages load the graphs, so the torch model and the tokenizer are freed first.
        del checkpoint, preprocessor
        release_memory()

        bundle = write_variants(bundle, traced_path, calibration.measured)
        bundle = check_bundle_parity(bundle, odd_shapes, calibration.held_out)
        bundle = bundle.write_probes_and_manifest()
        check_bundle_output(output_directory)  # a file may have been added during the export
    return replace(bundle, path=output_directory)


def _load_checkpoint(name: str, directory: Path, options: ExportOptions) -> _LoadedCheckpoint:
    """Load a checkpoint, and refuse it if it has a fault that parity cannot detect."""
    model = load_sentence_transformer(directory, options.pooling_modes, options.trust_remote_code)
    tokenizer = extract_tokenizer(model, directory)

    token_id_limit = validation.check_tokenizer(model, tokenizer, directory)
    validation.check_model_settings(model, directory)
    if not options.normalize:
        validation.check_similarity(model, directory)
    return _LoadedCheckpoint(name, directory, model, tokenizer, token_id_limit)


def _build_manifest(checkpoint: _LoadedCheckpoint, options: ExportOptions) -> Manifest:
    """Build the contract's records for text, and return a manifest that lists no files yet."""
    model_record = build_model_record(checkpoint.model)
    processor_record = build_processor_record(checkpoint.model, checkpoint.tokenizer, options.max_tokens)
    if options.dtype == Dtype.FLOAT16:
        check_float16_architecture(model_record.architecture)

    prompts = select_prompts(
        query_override=options.query_prompt,
        document_override=options.document_prompt,
        declared_prompts=checkpoint.model.prompts,
        default_prompt_name=checkpoint.model.default_prompt_name,
        family_match=match_family(checkpoint.name, checkpoint.directory, model_record.weights_hash),
    )
    has_prompt = bool(prompts.policy.query_prompt or prompts.policy.document_prompt)
    if has_prompt and processor_record.truncation_side == "left":
        processor_record = replace(processor_record, truncation_keeps_prompt=True)

    return Manifest(
        source=BundleSource(checkpoint.name, str(checkpoint.directory), prompts.origin),
        records=Records(model_record, processor_record, prompts.policy),
        default_dtype=options.dtype,
        token_id_limit=checkpoint.token_id_limit,
    )


def _create_preprocessor(checkpoint: _LoadedCheckpoint, manifest: Manifest) -> TextPreprocessor:
    """Create the bundle's preprocessor, and check that each prompt leaves at least one token for the text."""
    preprocessor = TextPreprocessor(checkpoint.tokenizer, manifest.records.processor, manifest.records.prompts)
    prompts = [preprocessor.get_prompt(role) for role in ROLES]
    logger.info("Prompts, from %s: query %r, document %r", manifest.source.prompt_origin, *prompts)

    prompt_token_count = max(preprocessor.count_tokens(prompts))
    if prompt_token_count >= preprocessor.max_tokens:
        raise InputError(
            f"the prompt and the special tokens use {prompt_token_count} of {preprocessor.max_tokens} tokens, which "
            f"leaves none for the text. Increase {format_parameter('max_tokens')}."
        )
    return preprocessor


def _resolve_dimension(model: SentenceTransformer, requested: int | None) -> int:
    """Return the bundle's dimension, and turn off the truncation that the checkpoint declares."""
    declared = model.truncate_dim
    model.truncate_dim = None
    full_dimension = int(model.encode(["a"], show_progress_bar=False).shape[1])

    if requested is None:
        return int(min(declared or full_dimension, full_dimension))
    if not 1 <= requested <= full_dimension:
        raise InputError(
            f"{format_parameter('dim')} is {requested}, but this model's vectors have {full_dimension} dimensions. "
            f"Choose a value from 1 to {full_dimension}."
        )
    return int(requested)


def _check_no_different_bundle(output_directory: Path, manifest: Manifest, dimension: int) -> None:
    """Raise InputError if replacing the bundle in `output_directory` would change its contract or delete an engine."""
    if not is_bundle_directory(output_directory):
        return

    existing = Bundle.open(output_directory)
    has_same_settings = (
        existing.records == manifest.records
        and existing.dimension == dimension
        and existing.manifest.default_dtype == manifest.default_dtype
    )
    is_quantized = manifest.default_dtype in (Dtype.W8A8, Dtype.INT8)  # its calibration hash is not known yet
    if not has_same_settings or is_quantized or existing.manifest.engines:
        raise InputError(
            f"{output_directory} contains a different bundle. Choose a new directory, or pass "
            f"{format_parameter('force', True)} to replace it."
        )


def _compute_text_probes(
    checkpoint: _LoadedCheckpoint, preprocessor: TextPreprocessor, dimension: int
) -> tuple[Probe, ...]:
    logger.info("Computing reference vectors, up to %d tokens", preprocessor.max_tokens)
    probes = compute_probes(checkpoint.model, preprocessor, dimension)
    if dimension > 1:
        validation.check_probes_differ(probes, checkpoint.directory)
    return probes


def _trace_checkpoint(checkpoint: _LoadedCheckpoint, bundle: Bundle) -> Path:
    """Write the tokenizer, the weights and the traced graph, and return the graph's path. This destroys the model."""
    logger.info("Exporting to ONNX")
    checkpoint.tokenizer.save(str(bundle.path / TOKENIZER_FILE), pretty=False)

    processor_record = bundle.records.processor
    encoder = TextEncoder(checkpoint.model, processor_record.pooling, bundle.dimension)
    traced_path = bundle.path / _TRACED_GRAPH_FILE
    trace_encoder(encoder, traced_path, has_prompt_length=not processor_record.include_prompt)
    return traced_path
