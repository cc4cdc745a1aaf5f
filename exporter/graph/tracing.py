"""Tracing of the torch encoder to an ONNX graph."""

import ast
import warnings
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from vecpact.contract.errors import VecpactError, format_value
from vecpact.serving.batching import pad_batch
from vecpact.serving.bundle import WEIGHTS_FILE
from vecpact.serving.modeling.encoder import TextEncoder
from vecpact.serving.modeling.log_suppression import suppress_library_logs
from vecpact.serving.runtimes.base import OUTPUT_NAME

_OPSET = 20  # the first with Gelu as one node
_DYNAMIC_AXES = ("batch", "tokens")
_MAX_CAUSE_LENGTH = 300


def trace_encoder(encoder: TextEncoder, path: Path, *, has_prompt_length: bool) -> None:
    """Write the weights file, and a graph in which each attention is still one `vecpact::Attention` node.

    Args:
        encoder: The module to trace. Its weights are freed, so it cannot be used afterwards.
        path: The graph file to write. The weights file is written to the same directory.
        has_prompt_length: Whether the graph gets the input `prompt_length`, to exclude the prompt from pooling.

    Raises:
        VecpactError: torch cannot export the model.
    """
    model = _export_to_onnx(encoder, has_prompt_length=has_prompt_length)
    _add_module_names(model)
    passes.ClearMetadataAndDocStringPass()(model)  # the metadata has stack traces with this machine's paths
    ir.save(model, path, external_data=WEIGHTS_FILE)

    # torch's exporter and its optimizer keep references to the last model, so the weights are freed explicitly.
    for initializer in model.graph.initializers.values():
        initializer.const_value = None
    for parameter in encoder.parameters():
        parameter.data = parameter.new_empty(0)


def _export_to_onnx(encoder: TextEncoder, *, has_prompt_length: bool) -> ir.Model:
    example_rows = [list(range(2, 10)), list(range(2, 7))]
    example_batch = pad_batch(example_rows, 1 if has_prompt_length else None)
    dynamic_shapes = {name: dict(enumerate(_DYNAMIC_AXES[: array.ndim])) for name, array in example_batch.items()}

    with suppress_library_logs(), warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                encoder,
                kwargs={name: torch.from_numpy(array) for name, array in example_batch.items()},
                input_names=list(example_batch),
                output_names=[OUTPUT_NAME],
                dynamic_shapes=dynamic_shapes,
                opset_version=_OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            model_type = encoder.transformer.model.config.model_type
            cause = format_value(error.__cause__, _MAX_CAUSE_LENGTH)
            raise VecpactError(f"torch cannot export this {model_type} model to ONNX: {cause}") from error
    assert program is not None
    return program.model


def _add_module_names(model: ir.Model) -> None:
    """Prefix the name of each matrix product with its torch module, so that error messages can name the layer."""
    for node in model.graph:
        name_scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes")
        if node.op_type == "MatMul" and name_scopes:
            module_name = ast.literal_eval(name_scopes)[-2].removeprefix("transformer.model.")
            node.name = f"{module_name}:{node.name}"
