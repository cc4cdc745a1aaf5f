"""The Triton configs of the front model and of the encoder model, whose tensors are read from the graph."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInput, ModelOutput

from vecpact.contract.dtypes import AUTO, Dtype
from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.exporter.triton_settings import TritonBackend, TritonSettings
from vecpact.serving.bundle import Bundle
from vecpact.serving.manifest import GraphKind, OptimizationProfile
from vecpact.serving.runtimes import tensorrt
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.registry import RuntimeName

_TRITON_TYPES: dict[int, str] = {onnx.TensorProto.INT64: "TYPE_INT64", onnx.TensorProto.FLOAT: "TYPE_FP32"}
_VARIABLE_SIZE = -1
_MAX_QUEUED_REQUESTS = 1024
_DEFAULT_PRIORITY = 2  # vecpact's client sends queries with priority 1

# One instance tokenizes while the other waits for the encoder. With only one, Triton's batcher can miss that the
# instance has become free, and then sleeps for half a second.
_FRONT_INSTANCE_COUNT = 2


@dataclass(frozen=True)
class TritonConfigs:
    """The content of the two config.pbtxt files.

    Attributes:
        front: The config of the model that clients call.
        encoder: The config of the model that runs the graph.
    """

    front: str
    encoder: str


@dataclass(frozen=True)
class _TensorSpec:
    """An input or output of a model. `row_shape` is its shape without the batch axis."""

    name: str
    data_type: str
    row_shape: Sequence[int] = (1,)


def build_triton_configs(bundle: Bundle, settings: TritonSettings, max_batch_size: int) -> TritonConfigs:
    """Build the configs of a repository.

    Args:
        bundle: The bundle to serve.
        settings: The settings of the repository.
        max_batch_size: The maximum number of texts in a batch, or 0 to turn Triton's batching off.

    Raises:
        InputError: If the dtype has no graph for the device, or `max_batch_size` exceeds the TensorRT profiles.
    """
    graph_dtype = Dtype.FLOAT32 if settings.dtype == AUTO else settings.dtype
    graph_kind = GraphKind.FAST if settings.device is Device.CUDA else GraphKind.PORTABLE
    graph_path = bundle.get_graph_path(graph_dtype, graph_kind)

    front_config = _build_front_config(settings, bundle.dimension, max_batch_size)
    encoder_config = _build_encoder_config(settings, graph_path, max_batch_size)
    match settings.backend:
        case TritonBackend.PYTHON:
            _add_output(encoder_config, _TensorSpec("identity", "TYPE_STRING"))
            _set_parameters(encoder_config, {"part": "encoder", "runtime": settings.runtime, "dtype": settings.dtype})
        case TritonBackend.ONNXRUNTIME:
            encoder_config.default_model_filename = graph_path.name
        case TritonBackend.TENSORRT:
            profiles = _get_engine_profiles(bundle, settings.dtype, max_batch_size)
            encoder_config.default_model_filename = tensorrt.format_plan_name(RuntimeName.TENSORRT, settings.dtype)
            # Without this list, Triton uses only the first profile.
            encoder_config.instance_group[0].profile.extend(str(index) for index in range(len(profiles)))
            _set_parameters(front_config, {"profiles": json.dumps([profile.to_json() for profile in profiles])})
    return TritonConfigs(text_format.MessageToString(front_config), text_format.MessageToString(encoder_config))


def _build_front_config(settings: TritonSettings, dimension: int, max_batch_size: int) -> ModelConfig:
    config = ModelConfig(name=settings.name, backend=TritonBackend.PYTHON.value, max_batch_size=max_batch_size)
    config.instance_group.add(count=_FRONT_INSTANCE_COUNT, kind="KIND_CPU")

    _add_input(config, _TensorSpec("text", "TYPE_STRING"))
    _add_input(config, _TensorSpec("role", "TYPE_STRING"), is_optional=True)
    _add_input(config, _TensorSpec("title", "TYPE_STRING"), is_optional=True)
    _add_output(config, _TensorSpec("embeddings", "TYPE_FP32", [dimension]))
    _add_output(config, _TensorSpec("token_count", "TYPE_INT32"))
    _add_output(config, _TensorSpec("truncated", "TYPE_BOOL"))
    _add_output(config, _TensorSpec("fingerprint", "TYPE_STRING"))
    _add_output(config, _TensorSpec("description", "TYPE_STRING"))

    parameters = {
        "part": "front",
        "encoder": settings.encoder_name,
        "backend": settings.backend.value,
        "device": settings.device.value,
        "dtype": settings.dtype,
    }
    _set_parameters(config, parameters)

    if max_batch_size:
        config.dynamic_batching.priority_levels = _DEFAULT_PRIORITY
        config.dynamic_batching.default_priority_level = _DEFAULT_PRIORITY
        config.dynamic_batching.default_queue_policy.max_queue_size = _MAX_QUEUED_REQUESTS
    return config


def _build_encoder_config(settings: TritonSettings, graph_path: Path, max_batch_size: int) -> ModelConfig:
    config = ModelConfig(name=settings.encoder_name, backend=settings.backend.value, max_batch_size=max_batch_size)
    # On the Python backend, vecpact's runtime selects the GPU itself.
    is_gpu_instance = settings.device is Device.CUDA and settings.backend is not TritonBackend.PYTHON
    config.instance_group.add(count=1, kind="KIND_GPU" if is_gpu_instance else "KIND_CPU")

    graph = onnx.load(graph_path, load_external_data=False).graph
    for value in graph.input:
        _add_input(config, _describe_graph_tensor(value))
    for value in graph.output:
        _add_output(config, _describe_graph_tensor(value))
    return config


def _get_engine_profiles(bundle: Bundle, dtype: str, max_batch_size: int) -> list[OptimizationProfile]:
    """Return the profiles of the bundle's engine, or those of the engine that the deployment will build."""
    engine = bundle.manifest.find_engine(RuntimeName.TENSORRT, dtype)
    profiles = engine.profiles if engine else tensorrt.build_profiles(bundle.records.processor.max_tokens)

    engine_limit = max(profile.max_batch_size for profile in profiles)
    if max_batch_size > engine_limit:
        raise InputError(
            f"{format_parameter('max_batch_size')} is {max_batch_size}, but the engine accepts at most {engine_limit} "
            "rows in a batch"
        )
    return profiles


def _describe_graph_tensor(value: onnx.ValueInfoProto) -> _TensorSpec:
    tensor_type = value.type.tensor_type
    row_shape = [axis.dim_value or _VARIABLE_SIZE for axis in tensor_type.shape.dim[1:]]
    return _TensorSpec(value.name, _TRITON_TYPES[tensor_type.elem_type], row_shape)


def _add_input(config: ModelConfig, spec: _TensorSpec, *, is_optional: bool = False) -> None:
    tensor = config.input.add(name=spec.name, data_type=spec.data_type, optional=is_optional)
    _set_shape(tensor, spec.row_shape, is_batched=bool(config.max_batch_size))


def _add_output(config: ModelConfig, spec: _TensorSpec) -> None:
    tensor = config.output.add(name=spec.name, data_type=spec.data_type)
    _set_shape(tensor, spec.row_shape, is_batched=bool(config.max_batch_size))


def _set_shape(tensor: ModelInput | ModelOutput, row_shape: Sequence[int], *, is_batched: bool) -> None:
    if not is_batched:  # the config then lists the batch axis too
        tensor.dims.extend([_VARIABLE_SIZE, *row_shape])
    elif row_shape:
        tensor.dims.extend(row_shape)
    else:  # Triton has no scalars, so one value for each row is a column with an empty reshape
        tensor.dims.append(1)
        tensor.reshape.SetInParent()


def _set_parameters(config: ModelConfig, parameters: Mapping[str, str]) -> None:
    for name, value in parameters.items():
        config.parameters[name].string_value = value
