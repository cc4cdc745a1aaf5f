"""The precisions that a model can compute in, and the accuracy that each one must reach.

The dtype of a contract is a string: the value of a `Dtype`, which for a quantized graph is followed by a hash of its
calibration, as in "int8-1f0c5a3e9b2d".
"""

from enum import StrEnum

AUTO = "auto"  # as a requested dtype or runtime: the fastest one that passes its checks


class Dtype(StrEnum):
    """A precision, without a calibration."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    W8A8 = "w8a8"
    INT8 = "int8"
    # Only third-party endpoints have the following ones.
    FLOAT8 = "float8"
    INT4 = "int4"
    UNKNOWN = "unknown"

    @property
    def is_float(self) -> bool:
        """Whether this is one of the floating-point dtypes of a bundle, which need no calibration."""
        return self in (Dtype.FLOAT32, Dtype.BFLOAT16, Dtype.FLOAT16)


EXPORT_DTYPES = (Dtype.FLOAT32, Dtype.BFLOAT16, Dtype.FLOAT16, Dtype.W8A8, Dtype.INT8)

# The lowest cosine similarity to the float32 reference that any vector may have.
MIN_COSINE_BY_DTYPE = {
    Dtype.FLOAT32: 0.9999,
    Dtype.BFLOAT16: 0.999,
    Dtype.FLOAT16: 0.999,
    Dtype.W8A8: 0.999,
    Dtype.INT8: 0.98,
    Dtype.FLOAT8: 0.98,
    Dtype.INT4: 0.95,
    Dtype.UNKNOWN: 0.999,  # an endpoint that does not declare its dtype must be as accurate as 16 bits
}
MIN_TOP_10_AGREEMENT = 0.85  # int8 must also keep this fraction of float32's ten nearest neighbors


def get_base_dtype(dtype: str) -> Dtype:
    """Return the precision of a contract's dtype, or `Dtype.UNKNOWN` if vecpact does not know it."""
    try:
        return Dtype(dtype.partition("-")[0])
    except ValueError:
        return Dtype.UNKNOWN


def get_min_cosine(dtype: str) -> float:
    """Return the lowest cosine similarity to the float32 reference that a vector in `dtype` may have."""
    return MIN_COSINE_BY_DTYPE[get_base_dtype(dtype)]


def matches_dtype(requested: str, dtype: str) -> bool:
    """Return whether `requested` is "auto", or names `dtype` with or without its calibration."""
    return requested in (AUTO, dtype, get_base_dtype(dtype))
