"""A bundle: the directory of an exported model."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from vecpact.contract.dtypes import AUTO, Dtype, get_base_dtype, get_min_cosine, matches_dtype
from vecpact.contract.errors import InputError, ParityError, format_value
from vecpact.contract.fingerprint import NORMALIZATION, Contract
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import Probe
from vecpact.contract.records import Records
from vecpact.contract.spec import EmbeddingSpec
from vecpact.serving.integrity import PinnedFiles, check_hash, hash_file
from vecpact.serving.manifest import GraphKind, Manifest
from vecpact.serving.preprocessing import TextPreprocessor
from vecpact.utils.json_files import read_json, write_json, write_versioned_json

BUNDLE_FORMAT = 1
MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"  # all graphs of a bundle share it
TOKENIZER_FILE = "tokenizer.json"
PROBES_FILE = "probes.json"
CHECKPOINT_DIRECTORY = "checkpoint"  # only in a bundle that embeds media
REPAIR_ADVICE = "Copy the bundle again, or export it again."


@dataclass(frozen=True)
class Bundle:
    """An exported model: ONNX graphs, a tokenizer, probes, and a manifest with the hash of each file.

    Attributes:
        path: The bundle's directory.
        manifest: The content of its manifest.
        probes: Its text probes.
    """

    path: Path
    manifest: Manifest
    probes: tuple[Probe, ...]

    @classmethod
    def open(cls, path: Path, *, text_only: bool = False) -> Bundle:
        """Open the bundle in a directory, and check each file against its hash.

        Args:
            path: The bundle's directory.
            text_only: Require and check only the tokenizer and the probes.

        Raises:
            InputError: If a file is missing or damaged.
            VecpactError: If the bundle has a later format.
        """
        with read_json(path / MANIFEST_FILE, BUNDLE_FORMAT, REPAIR_ADVICE) as content:
            manifest = Manifest.from_json(content)
            names = [TOKENIZER_FILE, PROBES_FILE] if text_only else _list_required_files(manifest)
            hashes = {name: manifest.file_hashes[name] for name in names}
        for name, expected_hash in hashes.items():
            check_hash(path / name, expected_hash, REPAIR_ADVICE)

        with PinnedFiles({path / PROBES_FILE: hashes[PROBES_FILE]}).verify_load():
            probes = tuple(map(Probe.from_json, json.loads((path / PROBES_FILE).read_bytes())))
        return cls(path.resolve(), manifest, probes)

    @property
    def name(self) -> str:
        """The name of the model that the bundle was exported from."""
        return self.manifest.source.name

    @property
    def records(self) -> Records:
        """The settings behind the three hashes of the contract."""
        return self.manifest.records

    @property
    def dimension(self) -> int:
        """The dimension of the bundle's vectors."""
        return len(self.probes[0].vector)

    @property
    def dtypes(self) -> list[str]:
        """The dtypes for which the bundle has a graph."""
        return list(self.manifest.graphs)

    @property
    def float_dtypes(self) -> list[str]:
        """The dtypes for which the bundle has a graph that is not quantized."""
        return [dtype for dtype in self.dtypes if get_base_dtype(dtype).is_float]

    def build_spec(self, runtime_revision: str, dtype: str) -> EmbeddingSpec:
        """Return the spec of this bundle on a runtime. The bundle determines the other five contract fields."""
        contract = Contract(
            model_revision=self.records.model.revision,
            processor_revision=self.records.processor.revision,
            runtime_revision=runtime_revision,
            dtype=str(dtype),
            dimension=self.dimension,
            normalization=NORMALIZATION,
            prompt_policy=self.records.prompts.revision,
        )
        media_probes = self.manifest.media.probes if self.manifest.media else ()
        return EmbeddingSpec(contract, self.records, self.probes, media_probes)

    def load_preprocessor(self) -> TextPreprocessor:
        """Load the bundle's tokenizer with its prompts and its token limit."""
        with self.pin_files(TOKENIZER_FILE).verify_load():
            tokenizer = Tokenizer.from_file(str(self.path / TOKENIZER_FILE))
        return TextPreprocessor(
            tokenizer, self.records.processor, self.records.prompts, token_id_limit=self.manifest.token_id_limit
        )

    def passes_precision_check(self, dtype: str) -> bool:
        """Return false if the export measured `dtype` and found it too inaccurate. "auto" never selects such a one."""
        return self.manifest.min_cosine_by_dtype.get(dtype, 1) >= get_min_cosine(dtype)

    def describe_precision_failure(self, dtype: str) -> str | None:
        """Return why vectors in `dtype` must not be stored, or None if it passed the export's precision check."""
        if self.passes_precision_check(dtype):
            return None
        return (
            f"{self.name} failed its precision check in {get_base_dtype(dtype)}: some texts have a cosine similarity "
            f"of only {self.manifest.min_cosine_by_dtype[dtype]:.4f} to float32, and the threshold is "
            f"{get_min_cosine(dtype)}"
        )

    def check_precision(self, dtype: str) -> None:
        """Raise ParityError if vectors in `dtype` are too inaccurate to be stored."""
        failure = self.describe_precision_failure(dtype)
        if failure:
            raise build_precision_error(failure)

    def resolve_dtype(self, requested: str, fallback: str) -> str:
        """Return the dtype of the graph that serves a request.

        Args:
            requested: A dtype, with or without its calibration, or "auto" for the bundle's default.
            fallback: Used if the default is "auto" too, unless it failed its precision check; then float32 is used.

        Raises:
            InputError: If the bundle has no such graph.
        """
        if requested == AUTO:
            requested = self.manifest.default_dtype
        if requested == AUTO:
            requested = fallback if self.passes_precision_check(fallback) else Dtype.FLOAT32
        for dtype in self.dtypes:
            if matches_dtype(requested, dtype):
                return dtype
        raise InputError(
            f"the bundle has no {format_value(requested)} graph. Choose one of {', '.join(self.dtypes)}, or export "
            "the model again with that dtype."
        )

    def get_graph_path(self, dtype: str, kind: GraphKind) -> Path:
        """Return the path of a graph, or raise InputError if `dtype` has no graph of this kind."""
        files = self.manifest.graphs[dtype]
        if kind not in files:
            raise InputError(
                f"{get_base_dtype(dtype)} runs only on onnxruntime on a CPU. Choose another "
                f"{format_parameter('dtype')}."
            )
        return self.path / files[kind]

    def pin_files(self, *names: str) -> PinnedFiles:
        """Pin these files to their hashes. A bundle that is still being exported has no hashes yet."""
        hashes = self.manifest.file_hashes
        return PinnedFiles({self.path / name: hashes[name] for name in names if name in hashes})

    def pin_graph(self, graph_path: Path) -> PinnedFiles:
        """Pin a graph and all weight files, because it may read any of them."""
        weight_files = [name for name in self.manifest.file_hashes if not name.endswith((".onnx", ".json"))]
        return self.pin_files(graph_path.name, *weight_files)

    def write_probes_and_manifest(self) -> Bundle:
        """Complete an export: write the probes, hash all files, and write the manifest. Returns the new bundle."""
        write_json(self.path / PROBES_FILE, [probe.to_json() for probe in self.probes])
        file_hashes = {}
        for path in sorted(self.path.iterdir()):
            if path.name not in (MANIFEST_FILE, CHECKPOINT_DIRECTORY):
                file_hashes[path.name] = hash_file(path)
        return self.write_manifest(replace(self.manifest, file_hashes=file_hashes))

    def write_manifest(self, manifest: Manifest) -> Bundle:
        """Replace the manifest on disk, and return the bundle that has it."""
        write_versioned_json(self.path / MANIFEST_FILE, BUNDLE_FORMAT, manifest.to_json())
        return replace(self, manifest=manifest)


def is_bundle_directory(path: Path) -> bool:
    """Return whether `path` has a manifest and is not a checkpoint."""
    is_checkpoint = (path / "modules.json").exists() or (path / "config.json").exists()
    return (path / MANIFEST_FILE).is_file() and not is_checkpoint


def build_precision_error(failure: str) -> ParityError:
    """Build the error for a result of `Bundle.describe_precision_failure`."""
    advice = (
        f"Use {format_parameter('dtype', 'float32')}. To convert an existing index, run "
        "`vecpact migrate run INDEX --dtype float32`."
    )
    return ParityError(failure, advice)


def list_bundle_files(directory: Path) -> set[Path]:
    """Return the files that vecpact wrote for the bundle in `directory`, or none if it has no bundle manifest."""
    try:
        with read_json(directory / MANIFEST_FILE, BUNDLE_FORMAT, REPAIR_ADVICE) as content:
            manifest = Manifest.from_json(content)
            names = [MANIFEST_FILE, *manifest.file_hashes, *(engine.file for engine in manifest.engines.values())]
            if manifest.media:
                names += [f"{CHECKPOINT_DIRECTORY}/{name}" for name in manifest.media.file_hashes]
            return {directory / name for name in names}
    except (InputError, OSError):
        return set()


def _list_required_files(manifest: Manifest) -> list[str]:
    names = {WEIGHTS_FILE, TOKENIZER_FILE, PROBES_FILE, *manifest.file_hashes}
    for files in manifest.graphs.values():
        names.update(files.values())
    return sorted(names)
