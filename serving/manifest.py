"""The content of a bundle's manifest.json."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from vecpact.contract.json_types import JsonObject
from vecpact.contract.probes import Probe
from vecpact.contract.records import Records


class GraphKind(StrEnum):
    """The two ONNX graphs that a bundle has for a dtype."""

    PORTABLE = "portable"  # for runtimes without fused attention or 16-bit kernels
    FAST = "fast"  # for OpenVINO and the GPU runtimes


@dataclass(frozen=True)
class BundleSource:
    """What a bundle was exported from. None of it is part of the contract.

    Attributes:
        name: The model name that the user passed.
        checkpoint_directory: The directory of the checkpoint on the exporting host.
        prompt_origin: Where the prompts came from, as a phrase for people.
    """

    name: str
    checkpoint_directory: str
    prompt_origin: str

    def to_json(self) -> JsonObject:
        """Return the source as the manifest stores it."""
        return {"name": self.name, "checkpoint": self.checkpoint_directory, "prompts": self.prompt_origin}

    @classmethod
    def from_json(cls, data: JsonObject) -> BundleSource:
        """Parse the result of `to_json`."""
        return cls(data["name"], data["checkpoint"], data["prompts"])


@dataclass(frozen=True)
class OptimizationProfile:
    """The range of input shapes of a TensorRT optimization profile. Its minimum shape is (1, 1).

    Attributes:
        max_batch_size: The maximum number of rows.
        max_length: The maximum number of tokens in a row.
        opt_shape: The batch size and length for which TensorRT selects its kernels.
    """

    max_batch_size: int
    max_length: int
    opt_shape: tuple[int, int]

    def to_json(self) -> JsonObject:
        """Return the profile as the manifest and a Triton config store it."""
        return {"rows": self.max_batch_size, "tokens": self.max_length, "usual": list(self.opt_shape)}

    @classmethod
    def from_json(cls, data: JsonObject) -> OptimizationProfile:
        """Parse the result of `to_json`."""
        opt_batch_size, opt_length = data["usual"]
        return cls(data["rows"], data["tokens"], (opt_batch_size, opt_length))


@dataclass(frozen=True)
class EngineRecord:
    """A TensorRT engine in a bundle, and the hardware and library that it runs on.

    Attributes:
        library: "tensorrt" or "tensorrt-rtx".
        version: The exact version of the library that built the engine.
        dtype: The dtype of the graph that it was built from.
        gpu: The name of the only GPU model that it runs on, or None if `capabilities` alone restricts it.
        capabilities: The compute capabilities that it runs on, such as 89 for 8.9.
        profiles: Its optimization profiles.
        file: The name of its plan file in the bundle.
        sha256: The hash of the plan file.
    """

    library: str
    version: str
    dtype: str
    gpu: str | None
    capabilities: list[int]
    profiles: list[OptimizationProfile]
    file: str
    sha256: str

    @property
    def key(self) -> str:
        """The key of this engine in `Manifest.engines`."""
        return format_engine_key(self.library, self.dtype)

    def to_json(self) -> JsonObject:
        """Return the record as the manifest stores it."""
        return {
            "library": self.library,
            "version": self.version,
            "dtype": self.dtype,
            "gpu": self.gpu,
            "capabilities": self.capabilities,
            "profiles": [profile.to_json() for profile in self.profiles],
            "file": self.file,
            "sha256": self.sha256,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> EngineRecord:
        """Parse the result of `to_json`."""
        return cls(
            library=data["library"],
            version=data["version"],
            dtype=data["dtype"],
            gpu=data["gpu"],
            capabilities=data["capabilities"],
            profiles=[OptimizationProfile.from_json(profile) for profile in data["profiles"]],
            file=data["file"],
            sha256=data["sha256"],
        )


@dataclass(frozen=True)
class MediaManifest:
    """The copy of the checkpoint with which a bundle embeds media.

    Attributes:
        file_hashes: The SHA-256 of each file, by its path in the bundle's checkpoint directory.
        torch_version: The version of torch that computed the probes.
        probes: One probe for each modality.
    """

    file_hashes: dict[str, str]
    torch_version: str
    probes: tuple[Probe, ...]

    def to_json(self) -> JsonObject:
        """Return the manifest's "media" object."""
        probes = [probe.to_json() for probe in self.probes]
        return {"files": self.file_hashes, "torch": self.torch_version, "probes": probes}

    @classmethod
    def from_json(cls, data: JsonObject) -> MediaManifest:
        """Parse the result of `to_json`."""
        return cls(data["files"], data["torch"], tuple(map(Probe.from_json, data["probes"])))


@dataclass(frozen=True)
class Manifest:
    """The description of a bundle.

    Attributes:
        source: What the bundle was exported from.
        records: The settings behind the three hashes of the contract.
        default_dtype: The dtype that the export was asked for, or "auto".
        graphs: The name of each graph file, by dtype and kind.
        parity: The export's parity results: the lowest cosine similarity, by "runtime revision/dtype" and test case.
        engines: The TensorRT engines, by `EngineRecord.key`.
        file_hashes: The SHA-256 of each file by name, except the manifest, the plans and the media checkpoint.
        media: The media checkpoint, or None for a bundle that embeds only text.
        min_cosine_by_dtype: The precision check's results: the lowest cosine similarity to float32 on varied texts.
        token_id_limit: The size of the embedding table, if the tokenizer has token ids beyond it.
    """

    source: BundleSource
    records: Records
    default_dtype: str
    graphs: dict[str, dict[GraphKind, str]] = field(default_factory=dict)
    parity: dict[str, dict[str, float]] = field(default_factory=dict)
    engines: dict[str, EngineRecord] = field(default_factory=dict)
    file_hashes: dict[str, str] = field(default_factory=dict)
    media: MediaManifest | None = None
    min_cosine_by_dtype: dict[str, float] = field(default_factory=dict)
    token_id_limit: int | None = None

    def find_engine(self, library: str, dtype: str) -> EngineRecord | None:
        """Return the engine of this library and dtype, if the bundle has one."""
        return self.engines.get(format_engine_key(library, dtype))

    def to_json(self) -> JsonObject:
        """Return the content of manifest.json, without its format version."""
        graphs = {dtype: {kind.value: name for kind, name in files.items()} for dtype, files in self.graphs.items()}
        return {
            "source": self.source.to_json(),
            "records": self.records.to_json(),
            "dtype": self.default_dtype,
            "graphs": graphs,
            "parity": self.parity,
            "engines": {key: engine.to_json() for key, engine in self.engines.items()},
            "files": self.file_hashes,
            "media": self.media.to_json() if self.media else {},
            "varied": self.min_cosine_by_dtype,
            "token_id_limit": self.token_id_limit,
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> Manifest:
        """Parse the result of `to_json`."""
        graphs = {}
        for dtype, files in data["graphs"].items():
            graphs[dtype] = {GraphKind(kind): name for kind, name in files.items()}
        return cls(
            source=BundleSource.from_json(data["source"]),
            records=Records.from_json(data["records"]),
            default_dtype=data["dtype"],
            graphs=graphs,
            parity=data["parity"],
            engines={key: EngineRecord.from_json(engine) for key, engine in data["engines"].items()},
            file_hashes=data["files"],
            media=MediaManifest.from_json(data["media"]) if data["media"] else None,
            min_cosine_by_dtype=data.get("varied", {}),  # not every format 1 manifest has this key and the next
            token_id_limit=data.get("token_id_limit"),
        )


def format_engine_key(library: str, dtype: str) -> str:
    """Return the key of an engine in `Manifest.engines`."""
    return f"{library}/{dtype}"
