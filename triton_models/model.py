"""The entry point of Triton's Python backend, which is copied into each Python model of a repository."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton_python_backend_utils import InferenceRequest, InferenceResponse

    from vecpact.triton_models.encoder import EncoderModel
    from vecpact.triton_models.frontend import FrontModel


class TritonPythonModel:
    """Delegates to the front model or the encoder model of the vecpact copy that is stored beside this file."""

    _model: FrontModel | EncoderModel

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the model that the parameter `part` of the model's config names."""
        version_directory = Path(__file__).parent
        sys.path.insert(0, str(version_directory / "lib"))

        config = json.loads(arguments["model_config"])
        parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
        if parameters["part"] == "front":
            from vecpact.triton_models.frontend import FrontModel

            self._model = FrontModel(version_directory, parameters, config["max_batch_size"])
        else:
            from vecpact.triton_models.encoder import EncoderModel

            self._model = EncoderModel(version_directory, parameters)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        """Return one response for each request."""
        return self._model.execute(requests)
