"""The configs and the deployment files of generated Triton repositories."""

import re
import shutil
import subprocess
import tomllib
from itertools import product
from pathlib import Path

import onnx
import pytest
import yaml
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import TYPE_FP32, TYPE_INT64, ModelConfig

from vecpact.cli.serving import proxy
from vecpact.exporter.triton_repository import write_repository
from vecpact.serving.bundle import Bundle

from helpers import servers

TRITON_TYPES = {onnx.TensorProto.FLOAT: TYPE_FP32, onnx.TensorProto.INT64: TYPE_INT64}
PORT_PARAMETERS = ("port", "grpc_port")


def read_config(model_directory):
    return text_format.Parse((model_directory / "config.pbtxt").read_text(), ModelConfig())


def assert_config_matches_graph(model_directory, is_batched):
    config = read_config(model_directory)
    graph = onnx.load(model_directory / "1/model.bfloat16.fast.onnx", load_external_data=False).graph
    batch_shape = [-1] if is_batched else []

    for tensor, value in zip([*config.input, *config.output], [*graph.input, *graph.output], strict=True):
        declared_shape = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        graph_type = value.type.tensor_type
        assert tensor.name == value.name
        assert [*batch_shape, *declared_shape] == [axis.dim_value or -1 for axis in graph_type.shape.dim]
        assert tensor.data_type == TRITON_TYPES[graph_type.elem_type]
    assert not any(tensor.allow_ragged_batch for tensor in config.input)


def copy_with_invalid_config(model_directory, name):
    invalid_directory = shutil.copytree(model_directory, model_directory.with_name(name))
    config = read_config(model_directory)
    config.name = name
    config.input[0].dims[:] = [0]
    (invalid_directory / "config.pbtxt").write_text(text_format.MessageToString(config))


def test_configs_for_native_backends_match_the_graph_and_pass_triton_validation(
    run_triton_server, prompt_length_bundle, tmp_path
):
    bundle = Bundle.open(prompt_length_bundle)
    merged_repository = tmp_path / "merged"
    for backend, max_batch_size in product(["onnxruntime", "tensorrt"], [0, 8]):
        name = f"{backend}{max_batch_size}"
        settings = write_repository(bundle, tmp_path / name, backend=backend, name=name, max_batch_size=max_batch_size)
        encoder_directory = merged_repository / settings.encoder_name
        shutil.copytree(tmp_path / name / settings.encoder_name, encoder_directory)
        assert_config_matches_graph(encoder_directory, is_batched=max_batch_size > 0)
    copy_with_invalid_config(merged_repository / "tensorrt8_encoder", "invalid")

    with run_triton_server(merged_repository, "--exit-on-error=false", "--disable-auto-complete-config") as triton:
        load_errors = {model["name"]: model.get("reason", "") for model in triton.post("repository/index").json()}

    # This Triton build lacks both backends. It looks for a model's backend only if the config is valid.
    assert "backend" not in load_errors.pop("invalid")
    assert len(load_errors) == 4, load_errors
    assert all("unable to find backend library" in error for error in load_errors.values()), load_errors


def test_max_batch_size_above_the_engine_limit_is_refused(cli, bundle):
    result = cli("triton", bundle, "-o", "repo", "--backend", "tensorrt", "--max-batch-size", 257, status=1)
    assert "at most 256 rows" in result.stderr


@pytest.mark.parametrize("backend", ["python", "onnxruntime", "tensorrt"])
def test_deployment_files_bind_to_loopback_and_match_the_backend(cli, bundle, tmp_path, backend):
    cli("triton", bundle, "-o", "repo", "--backend", backend)
    assert "--force" in cli("triton", bundle, "-o", "repo", status=1).stderr
    repository = tmp_path / "repo"

    compose = yaml.safe_load((repository / "compose.yaml").read_text())
    for service in compose["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))

    deployment, *_ = yaml.safe_load_all((repository / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    builds_plan = backend == "tensorrt"
    assert ("initContainers" in pod) == builds_plan
    assert (repository / "build-plan.sh").exists() == builds_plan

    mounted_volumes = set()
    for container in [*pod["containers"], *pod.get("initContainers", ())]:
        mounted_volumes.update(mount["name"] for mount in container["volumeMounts"])
    assert mounted_volumes == {volume["name"] for volume in pod["volumes"]}


def test_compose_file_makes_the_proxy_the_only_way_to_qdrant(cli, bundle, tmp_path):
    cli("triton", bundle, "-o", "repo", "--name", "text")
    services = yaml.safe_load((tmp_path / "repo/compose.yaml").read_text())["services"]

    assert "ports" not in services["qdrant"]
    assert "default" not in services["qdrant"]["networks"]
    assert services["qdrant"]["environment"]["QDRANT__SERVICE__API_KEY"].startswith("${QDRANT_API_KEY:?")
    assert "environment" not in services["proxy"]

    command_name, *arguments = services["proxy"]["command"]
    parameters = proxy.make_context(command_name, arguments).params
    assert parameters["models"] == ("triton+grpc://triton:8001/text",)
    assert services["proxy"]["ports"] == [
        f"127.0.0.1:{parameters[name]}:{parameters[name]}" for name in PORT_PARAMETERS
    ]


def test_proxy_image_has_the_package_and_its_requirements(cli, bundle, tmp_path):
    cli("triton", bundle, "-o", "repo", "--name", "text")
    dockerfile = (tmp_path / "repo/Dockerfile.proxy").read_text()
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]

    requirements = {*project["dependencies"], *extras["serve"], *extras["proxy"], *extras["triton"]}
    expected = {
        text.replace("[grpc,http]", "[grpc]") for text in requirements if not text.startswith(("vecpact", "onnx"))
    }
    assert set(re.findall(r'^    "(.*)"', dockerfile, re.MULTILINE)) == expected
    assert f"FROM python:{project['requires-python'].removeprefix('>=')}-slim" in dockerfile

    package_directory = re.search(r"^COPY \S+ (\S+)", dockerfile, re.MULTILINE)[1]
    assert (tmp_path / "repo" / package_directory / "vecpact/proxy/runner.py").exists()


@pytest.mark.usefixtures("run_triton_server")
def test_package_copy_runs_the_engine_command_on_triton_python_up_to_the_tensorrt_import(cli, bundle):
    cli("triton", bundle, "-o", "repo", "--backend", "tensorrt")
    command = [servers.TRITON_PYTHON, "-m", "vecpact", "engine", "repo/embed_encoder/1", "--library", "tensorrt"]

    result = subprocess.run(command, env={"PYTHONPATH": "repo/embed/1/lib"}, capture_output=True, text=True)

    assert result.stderr.startswith("error: ")
    assert "[tensorrt]" in result.stderr
