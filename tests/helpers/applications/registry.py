"""Opens an application by name. Each framework takes seconds to import, so it is imported on first use."""

import os
from contextlib import closing
from importlib import import_module

import pytest

from helpers.applications.node_app import is_node_client_installed

_CLASS_PATHS = {
    "rest": "qdrant_client_app.RestApplication",
    "grpc": "qdrant_client_app.GrpcApplication",
    "node": "node_app.NodeApplication",
    "langchain": "langchain_app.LangChainApplication",
    "llama-index": "llama_index_app.LlamaIndexApplication",
    "haystack": "haystack_app.HaystackApplication",
}
CLIENT_NAMES = ("rest", "grpc", "node")  # the ClientApplications
APPLICATION_NAMES = tuple(_CLASS_PATHS)


def is_installed(name):
    return name != "node" or is_node_client_installed()


def open_application(name, settings, **options):
    """Return a context manager of a new Application, or skip the test if its library is not installed."""
    if not is_installed(name):
        pytest.skip("`make test` installs Qdrant's Node client only where npm is present")
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"  # Haystack reads it on import

    module_name, class_name = _CLASS_PATHS[name].split(".")
    application_class = getattr(import_module(f"helpers.applications.{module_name}"), class_name)
    return closing(application_class(settings, **options))
