"""The routes that create, describe and change a collection."""

from functools import partial

from vecpact.contract.json_types import JsonObject
from vecpact.index.client_vector import COSINE
from vecpact.index.collection_metadata import is_vecpact_key
from vecpact.proxy.collection_rules import check_metadata_keys, check_vector_name_change
from vecpact.proxy.operations import DenseParams
from vecpact.proxy.rest.json_values import build_type_error, get_object, get_string, require_object, require_string
from vecpact.proxy.rest.name_mapping import to_client_form
from vecpact.proxy.rest.request import Forwarding, RestRequest
from vecpact.proxy.vector_names import UNNAMED_VECTOR


async def guard_creation(request: RestRequest) -> Forwarding:
    """Pin a contract in the request that creates a collection."""
    body = request.parse_body()
    vectors = get_object(body, "vectors")
    if "size" in vectors and not isinstance(vectors["size"], dict):
        vectors = {UNNAMED_VECTOR: vectors}

    dense = {name: _parse_dense_params(params) for name, params in vectors.items()}
    sparse_names = get_object(body, "sparse_vectors")
    metadata = get_object(body, "metadata")
    pin = await request.gateway.plan_collection(request.caller, request.collection, dense, sparse_names, metadata)
    if pin is not None:
        vectors[pin.vector_name] = vectors.pop(pin.client_name) | {"distance": COSINE}
        body["vectors"] = vectors
        body["metadata"] = metadata | pin.metadata
    return Forwarding(body, changes_collections=True)


async def guard_update(request: RestRequest) -> Forwarding:
    """Protect vecpact's metadata, and apply the settings for the client's vector to the vectors behind it."""
    view = await request.gateway.read_view(request.caller, request.collection, fresh=True)
    body = request.parse_body()
    check_metadata_keys(get_object(body, "metadata"))

    settings_by_upstream_name = {}
    for name, settings in get_object(body, "vectors").items():
        for upstream_name in view.names.to_all_upstream(name):
            settings_by_upstream_name[upstream_name] = settings
    if settings_by_upstream_name:
        body["vectors"] = settings_by_upstream_name
    return Forwarding(body)


async def guard_vector_name_change(request: RestRequest) -> Forwarding:
    """Refuse to create or delete a named vector that the contract covers."""
    view = await request.gateway.read_view(request.caller, request.collection, fresh=True)
    check_vector_name_change(view, request.path_params["vector_name"])
    return Forwarding(changes_collections=True)


async def map_info(request: RestRequest) -> Forwarding:
    """Show a collection with the vector that its clients know, whatever migration is in progress."""
    return Forwarding(edit_result=partial(_edit_info, request))


async def pass_collection_change(request: RestRequest) -> Forwarding:
    """Forward the deletion of a collection or a change of aliases as it is."""
    return Forwarding(changes_collections=True)


def _parse_dense_params(value: object) -> DenseParams:
    params = require_object(value, "the configuration of a vector")
    size = params.get("size")
    if isinstance(size, bool) or not isinstance(size, int):
        raise build_type_error(size, "the size of a vector", "an integer")
    return DenseParams(
        size=size,
        distance=require_string(params.get("distance"), "the distance of a vector"),
        datatype=get_string(params, "datatype"),
        is_multivector=params.get("multivector_config") is not None,
    )


def _edit_info(request: RestRequest, info: JsonObject) -> None:
    view = request.gateway.parse_view(request.collection, info)
    if view.client_distance is None:
        return

    vectors = dict(view.dense_vectors)
    active_name = view.require_state().active.name
    if active_name in vectors:
        vectors[active_name] = vectors[active_name] | {"size": view.client_dimension, "distance": view.client_distance}

    config = info["config"]
    config["params"]["vectors"] = to_client_form(vectors, view.names)
    metadata = {key: value for key, value in config.pop("metadata").items() if not is_vecpact_key(key)}
    if metadata:
        config["metadata"] = metadata
