"""Element types are identified by their NumPy names."""

from functools import cache
from typing import Any

import numpy as np

HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32", "float64")
INTEGER_DTYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
INEXACT_IN_FLOAT32 = ("float64", "int32", "uint32", "int64", "uint64")


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Return `np.dtype(dtype)`. `ml_dtypes` takes 0.3 s to import, so only the name "bfloat16" imports it."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes  # noqa: F401
    return np.dtype(dtype)


@cache
def get_itemsize(dtype: str) -> int:
    return 2 if dtype in HALF_DTYPES else np.dtype(dtype).itemsize
