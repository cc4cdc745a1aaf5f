"""The options of an export."""

from collections.abc import Iterable
from dataclasses import dataclass

from vecpact.contract.dtypes import AUTO, EXPORT_DTYPES, Dtype
from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.contract.records import PoolingMode

# A bundle has one of these only if it is requested. The export then measures the model's activations.
CALIBRATED_DTYPES = (Dtype.W8A8, Dtype.INT8, Dtype.FLOAT16)


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The keyword arguments of `vecpact.export`, which documents each of them.

    Creating an instance validates the options that do not depend on the checkpoint.

    Raises:
        InputError: If `pooling` or `dtype` is unknown, or if `dtype` has no use for `calibration`.
    """

    dim: int | None
    max_tokens: int | None
    query_prompt: str | None
    document_prompt: str | None
    pooling: str | None
    dtype: str
    calibration: Iterable[str] | None
    media: bool
    image_tokens: int | None
    frame_rate: float | None
    normalize: bool
    trust_remote_code: bool
    force: bool

    def __post_init__(self) -> None:
        if self.pooling not in (None, *PoolingMode):
            raise InputError(f"unknown pooling {format_value(self.pooling)}; choose one of {', '.join(PoolingMode)}")
        if self.dtype not in (AUTO, *EXPORT_DTYPES):
            raise InputError(
                f"unknown dtype {format_value(self.dtype)}; choose one of auto, {', '.join(EXPORT_DTYPES)}"
            )
        if self.calibration is not None and self.dtype not in CALIBRATED_DTYPES:
            raise InputError(
                f"{format_parameter('calibration')} is used only if {format_parameter('dtype')} is w8a8, int8 or "
                f"float16, but it is {self.dtype}. Choose one of those dtypes, or omit the calibration texts."
            )

    @property
    def pooling_modes(self) -> tuple[PoolingMode, ...] | None:
        """The pooling modes that replace the checkpoint's, or None to keep those."""
        return (PoolingMode(self.pooling),) if self.pooling else None
