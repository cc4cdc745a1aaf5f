"""The output directory of a pipeline stage, which records its inputs so that a rerun can resume."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.serving.embedder import Embedder
from vecpact.utils.json_files import read_json, write_versioned_json

FORMAT_VERSION = 1
STAGE_FILE = "stage.json"

type InputPaths = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class StageRecord:
    """The content of a stage file.

    Attributes:
        name: The stage, such as "prep".
        inputs: The settings, and the hashes of the data, that determine the stage's output.
        result: The serialized result, or None until the stage is complete.
    """

    name: str
    inputs: JsonObject
    result: JsonObject | None = None

    def to_json(self) -> JsonObject:
        """Return the stored form."""
        return {"stage": self.name, "inputs": self.inputs, "result": self.result}

    @classmethod
    def from_json(cls, data: JsonObject) -> Self:
        """Parse the stored form."""
        return cls(name=data["stage"], inputs=dict(data["inputs"]), result=data["result"])


class Stage:
    """An output directory that belongs to one set of inputs. Create one with `open_stage`.

    Attributes:
        directory: The output directory.
    """

    def __init__(self, directory: Path, record: StageRecord) -> None:
        self.directory = directory
        self._record = record

    @property
    def result(self) -> JsonObject | None:
        """The serialized result, or None until the stage is complete."""
        return self._record.result

    def save_result(self, result: JsonObject) -> None:
        """Store the result, which marks the stage as complete."""
        record = replace(self._record, result=result)
        _write_stage_record(self.directory, record)
        self._record = record


def open_stage(output: str | Path, name: str, inputs: JsonObject) -> Stage:
    """Create a stage's output directory, or reopen the one of an earlier run with the same inputs.

    Args:
        output: The output directory.
        name: The stage, such as "prep".
        inputs: The settings, and the hashes of the data, that determine the stage's output.

    Raises:
        InputError: If the directory contains other files, or the output of a run with other inputs.
    """
    directory = Path(output)
    inputs = json.loads(json.dumps(inputs))  # converts tuples to lists, so that they equal the stored values

    stored = read_stage_record(directory)
    if stored is None:
        if directory.exists() and any(not file.name.startswith(".") for file in directory.iterdir()):
            raise InputError(f"{output} is not empty. Choose a new output directory.")
        record = StageRecord(name, inputs)
        directory.mkdir(parents=True, exist_ok=True)
        _write_stage_record(directory, record)
        return Stage(directory, record)

    changed_inputs = [key for key, value in inputs.items() if stored.inputs.get(key) != value]
    if changed_inputs:
        raise InputError(
            f"{output} was written by {stored.name} with other inputs ({', '.join(changed_inputs)}), so it cannot be "
            "resumed. Choose a new output directory, or delete this one."
        )
    return Stage(directory, StageRecord(name, inputs, stored.result))


def read_stage_record(directory: Path) -> StageRecord | None:
    """Return the content of a directory's stage file, or None if it has none."""
    path = directory / STAGE_FILE
    if not path.is_file():
        return None
    with read_json(path, FORMAT_VERSION, "Delete its directory, and run the stage again.") as content:
        return StageRecord.from_json(content)


def _write_stage_record(directory: Path, record: StageRecord) -> None:
    write_versioned_json(directory / STAGE_FILE, FORMAT_VERSION, record.to_json())


def parse_input_paths(paths: InputPaths) -> list[Path]:
    """Convert one path or several to a list, or raise InputError if one does not exist."""
    parsed_paths = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
    for path in parsed_paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    return parsed_paths


def check_output_outside_inputs(output: str | Path, input_paths: Sequence[Path]) -> None:
    """Raise InputError if the output directory is inside one of the inputs."""
    output_directory = Path(output).resolve()
    for path in input_paths:
        if output_directory.is_relative_to(path.resolve()):
            raise InputError(
                f"the output directory {output} is inside the input {path}, so a rerun would read it as data. "
                "Choose a directory outside the input."
            )


def get_model_key(embedder: Embedder) -> list[str | int]:
    """Identify a model in a stage's inputs. The runtime is omitted, so that another host can resume the stage."""
    contract = embedder.contract
    return [contract.model_revision, contract.processor_revision, contract.prompt_policy, contract.dimension]
