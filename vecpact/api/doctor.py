"""Diagnosis of the devices, extras and runtimes that work on this host."""

import platform
from dataclasses import dataclass
from importlib.metadata import distributions, requires, version

from packaging.requirements import Requirement

from vecpact.contract.json_types import JsonObject
from vecpact.serving import devices
from vecpact.serving.bundle import Bundle
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.registry import RUNTIMES, RuntimeName, list_variants, make_placeholder_bundle

_EXTRAS = ("cpu", "export", "serve", "proxy", "triton", "train", "media", "ray", "gpu", "tensorrt", "tensorrt-rtx")


@dataclass(frozen=True)
class _RuntimeStatus:
    """Whether a runtime works, with its dtypes if it does and the reason if it does not."""

    works: bool
    detail: str

    def to_json(self) -> JsonObject:
        return {"works": self.works, "detail": self.detail}


def doctor() -> JsonObject:
    """Report which devices, extras and runtimes work on this host.

    Returns:
        The object that `vecpact doctor --json` prints: the versions of "vecpact" and "python", the "cpu" and "gpu",
        the missing packages of each of the "extras", and the status of each of the "runtimes". "auto" is the runtime
        and dtype that a newly exported bundle would run on, or None. A bundle with an engine would prefer TensorRT.
    """
    gpu = devices.detect_gpu()
    bundle = make_placeholder_bundle()
    return {
        "vecpact": version("vecpact"),
        "python": platform.python_version(),
        "cpu": f"{platform.machine()}, {devices.get_cpu_count()} cores",
        "gpu": f"{gpu.name}, compute capability {gpu.capability / 10}" if gpu else None,
        "extras": {extra: {"missing": _list_missing_packages(extra)} for extra in _EXTRAS},
        "runtimes": {str(name): _check_runtime(name, bundle).to_json() for name in RUNTIMES},
        "auto": _describe_default_variant(bundle),
    }


def _check_runtime(name: str, bundle: Bundle) -> _RuntimeStatus:
    spec = RUNTIMES[name]
    if not spec.is_installed:
        return _RuntimeStatus(False, f"not installed (extra {spec.extra})")
    if spec.device == Device.CUDA and devices.detect_gpu() is None:
        if name == RuntimeName.TENSORRT_RTX:
            return _RuntimeStatus(False, "no NVIDIA GPU; it can build engines")
        return _RuntimeStatus(False, "no NVIDIA GPU")

    try:
        runtime_class = spec.load_class()
        runtime_class.check_device()
        dtypes = runtime_class.list_dtypes(bundle)
    except Exception as error:  # a broken installation can raise any exception
        return _RuntimeStatus(False, str(error).partition("\n")[0])
    return _RuntimeStatus(True, ", ".join(dtypes) or "with an engine")


def _describe_default_variant(bundle: Bundle) -> str | None:
    try:
        variant = next(list_variants(bundle))
    except Exception:  # the status of its runtime has the reason
        return None
    return f"{variant.runtime} in {variant.dtype}"


def _list_missing_packages(extra: str) -> list[str]:
    missing_names = []
    for requirement in map(Requirement, requires("vecpact") or ()):
        is_in_extra = requirement.marker is not None and requirement.marker.evaluate({"extra": extra})
        if is_in_extra and requirement.name == "vecpact":  # the extra includes other extras
            for included_extra in sorted(requirement.extras):
                missing_names += _list_missing_packages(included_extra)
        elif is_in_extra and not any(distributions(name=requirement.name)):
            missing_names.append(requirement.name)
    return missing_names
