"""The methods that create, change and describe collections."""

from collections.abc import Mapping

from google.protobuf.message import Message
from qdrant_client.grpc import Datatype, Distance

from vecpact.contract.errors import InputError
from vecpact.index.collection_metadata import is_vecpact_key
from vecpact.proxy.collection_rules import check_metadata_keys, check_vector_name_change
from vecpact.proxy.grpc.call import UnaryCall
from vecpact.proxy.operations import DenseParams
from vecpact.proxy.vector_names import UNNAMED_VECTOR


async def handle_create(call: UnaryCall) -> bytes:
    """Create a collection, with the contract of the served model that has its dimension."""
    request = call.parse_request()
    params_by_name = _read_vector_settings(request.vectors_config)
    dense_params = {name: _read_dense_params(params) for name, params in params_by_name.items()}
    pin = await call.gateway.plan_collection(
        call.caller,
        request.collection_name,
        dense_params,
        list(request.sparse_vectors_config.map),
        list(request.metadata),
    )

    if pin is not None:
        params_by_name[pin.vector_name] = params_by_name.pop(pin.client_name)
        params_by_name[pin.vector_name].distance = Distance.Cosine
        _write_vector_settings(request.vectors_config, params_by_name)
        for key, value in pin.metadata.items():
            request.metadata[key].string_value = value

    response_data = await call.forward_message(request)
    call.gateway.forget_views()
    return response_data


async def handle_update(call: UnaryCall) -> bytes:
    """Change a collection's settings. Those of the client's vector apply to both vectors of a migration."""
    request = call.parse_request()
    check_metadata_keys(list(request.metadata))

    client_diffs = _read_vector_settings(request.vectors_config)
    if client_diffs:
        view = await call.read_view(request.collection_name, fresh=True)
        upstream_diffs = {}
        for client_name, diff in client_diffs.items():
            for upstream_name in view.names.to_all_upstream(client_name):
                upstream_diffs[upstream_name] = diff
        _write_vector_settings(request.vectors_config, upstream_diffs)
    return await call.forward_message(request)


async def handle_get(call: UnaryCall) -> bytes:
    """Describe a collection as its clients created it, without vecpact's vector names and metadata."""
    request = call.parse_request()
    response_data = await call.forward_message(request)
    view = await call.read_view(request.collection_name, fresh=True)
    if view.client_distance is None:
        return response_data

    response = call.parse_response(response_data)
    config = response.result.config
    client_params = {}
    for upstream_name, params in _read_vector_settings(config.params.vectors_config).items():
        client_name = view.names.to_client(upstream_name)
        if client_name == view.names.client_name:
            params.size = view.client_dimension
            params.distance = Distance.Value(view.client_distance)
        if client_name is not None:
            client_params[client_name] = params
    _write_vector_settings(config.params.vectors_config, client_params)

    for key in list(config.metadata):
        if is_vecpact_key(key):
            del config.metadata[key]
    mapped_data: bytes = response.SerializeToString()
    return mapped_data


async def handle_vector_name_change(call: UnaryCall) -> bytes:
    """Create or delete a named vector, unless it is one that vecpact manages."""
    request = call.parse_request()
    view = await call.read_view(request.collection_name, fresh=True)
    check_vector_name_change(view, request.vector_name)
    response_data = await call.forward_message(request)
    call.gateway.forget_views()
    return response_data


async def handle_name_change(call: UnaryCall) -> bytes:
    """Forward a request after which a collection name or an alias can refer to another collection."""
    response_data = await call.forward_unchanged()
    call.gateway.forget_views()
    return response_data


def _read_dense_params(params: Message) -> DenseParams:
    try:
        distance = Distance.Name(params.distance)
        datatype = None if params.datatype == Datatype.Default else Datatype.Name(params.datatype).lower()
    except ValueError as error:
        raise InputError(f"a vector of the collection has an unknown distance or datatype: {error}") from error
    return DenseParams(params.size, distance, datatype, params.HasField("multivector_config"))


def _read_vector_settings(config: Message) -> dict[str, Message]:
    """Return the settings in a `VectorsConfig` or `VectorsConfigDiff` by vector name."""
    if config.HasField("params"):
        return {UNNAMED_VECTOR: config.params}
    return dict(config.params_map.map)


def _write_vector_settings(config: Message, settings_by_name: Mapping[str, Message]) -> None:
    """Replace the content of a `VectorsConfig` or `VectorsConfigDiff`. The settings may be parts of `config`."""
    serialized_settings = {name: settings.SerializeToString() for name, settings in settings_by_name.items()}
    config.Clear()
    if serialized_settings.keys() == {UNNAMED_VECTOR}:
        config.params.SetInParent()
        config.params.ParseFromString(serialized_settings[UNNAMED_VECTOR])
        return
    for name, data in serialized_settings.items():
        config.params_map.map[name].ParseFromString(data)
