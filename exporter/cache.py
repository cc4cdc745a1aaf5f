"""A cache of bundles, for checkpoints that are used without an explicit export."""

import logging
from pathlib import Path

from filelock import FileLock

from vecpact.contract.fingerprint import hash_json
from vecpact.exporter.export import export
from vecpact.exporter.prompts import FamilyMatch, match_family
from vecpact.serving.bundle import BUNDLE_FORMAT, Bundle, is_bundle_directory
from vecpact.serving.hub import get_base_model, list_checkpoint_files, resolve_checkpoint
from vecpact.serving.integrity import hash_file
from vecpact.utils.settings import get_cache_directory

logger = logging.getLogger("vecpact")

# Increment this when an export verifies more, so that a cached bundle is never less safe than a new one.
_EXPORT_CHECKS_VERSION = 3
_CACHE_KEY_LENGTH = 32


def get_cached_bundle(model: str) -> Bundle:
    """Return the bundle of a checkpoint from the cache, and export it first if it is not there.

    The cache key depends on the content of the files, so new weights under an old name are exported again.

    Args:
        model: A Hugging Face Hub id or a checkpoint directory.
    """
    cache_key = _compute_cache_key(model)
    path = get_cache_directory() / cache_key
    if not is_bundle_directory(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_bundle_directory(path):  # another process may have exported it in the meantime
                logger.info("First use of %s: exporting it to %s", model, path)
                return export(model, path)
    return Bundle.open(path)


def _compute_cache_key(model: str) -> str:
    directory = resolve_checkpoint(model)
    family_match = match_family(model, directory, weights_hash="")
    key = [BUNDLE_FORMAT, _EXPORT_CHECKS_VERSION, _hash_checkpoint_files(directory), _serialize_match(family_match)]
    return hash_json(key)[:_CACHE_KEY_LENGTH]


def _hash_checkpoint_files(directory: Path) -> dict[str, object]:
    """Return the hash of each file by its relative path, and for an adapter also those of its base model."""
    hashes: dict[str, object] = {}
    for path in list_checkpoint_files(directory):
        hashes[str(path.relative_to(directory))] = hash_file(path)

    if base_model := get_base_model(directory):
        base_directory = resolve_checkpoint(base_model)
        if base_directory != directory:
            hashes["base model"] = _hash_checkpoint_files(base_directory)
    return hashes


def _serialize_match(match: FamilyMatch | None) -> list[object] | None:
    """Return the part of a family match that determines the prompts, which excludes the name that matched."""
    if match is None:
        return None
    family = match.family
    values = [family.name, family.name_pattern, family.query_prompt, family.document_prompt, family.weights_hash_prefix]
    return [values, match.is_certain]
