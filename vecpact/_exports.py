"""The package's public names, which are imported on first use so that `vecpact --help` loads no heavy library."""

from importlib import import_module

from vecpact.utils.settings import disable_telemetry

# Dependencies read their telemetry settings on import, so this must run before any of the modules below is imported.
disable_telemetry()

MODULE_BY_NAME = {
    "AsyncGuard": "vecpact.index.guard",
    "Cluster": "vecpact.index.execution.cluster",
    "Collection": "vecpact.index.location",
    "Contract": "vecpact.contract.fingerprint",
    "ContractMismatch": "vecpact.contract.errors",
    "Document": "vecpact.data.documents",
    "Embedder": "vecpact.serving.embedder",
    "Fields": "vecpact.data.readers.fields",
    "Guard": "vecpact.index.guard",
    "Hit": "vecpact.index.search",
    "Index": "vecpact.index.index",
    "InputError": "vecpact.contract.errors",
    "InvalidVector": "vecpact.contract.errors",
    "LabelFields": "vecpact.pipeline.columns",
    "Media": "vecpact.serving.media.types",
    "Migration": "vecpact.index.migration.migration",
    "ParityError": "vecpact.contract.errors",
    "Refused": "vecpact.contract.errors",
    "Sources": "vecpact.data.sources",
    "VecpactError": "vecpact.contract.errors",
    "adopt": "vecpact.index.maintenance.adopt",
    "audit": "vecpact.index.maintenance.audit",
    "build_engine": "vecpact.exporter.tensorrt_engine",
    "certify": "vecpact.index.maintenance.certify",
    "compare": "vecpact.api.evaluate",
    "copy": "vecpact.index.maintenance.copy",
    "diff": "vecpact.api.diff",
    "doctor": "vecpact.api.doctor",
    "evaluate": "vecpact.api.evaluate",
    "export": "vecpact.exporter.export",
    "info": "vecpact.api.info",
    "load": "vecpact.api.load",
    "prep": "vecpact.pipeline.prepare",
    "sdg": "vecpact.pipeline.sdg.generate",
    "train": "vecpact.pipeline.trainer",
    "tune": "vecpact.pipeline.tune",
    "verify": "vecpact.api.verify",
}


def list_public_names() -> list[str]:
    """Return the names that `vecpact` exports, in sorted order."""
    return sorted(MODULE_BY_NAME)


def import_public_name(name: str) -> object:
    """Import the module that defines `name`, and return the object of that name.

    Raises:
        AttributeError: If `vecpact` does not export `name`.
    """
    if name not in MODULE_BY_NAME:
        raise AttributeError(f"module 'vecpact' has no attribute {name!r}")
    return getattr(import_module(MODULE_BY_NAME[name]), name)
