"""Selects the extended precision in which the references are computed."""

import numpy as np

from softwarp_harness.references.accuracy import Array, get_namespace

ignore_float_errors = np.errstate(all="ignore")  # a decorator: infinities and NaN are valid results


def upcast(values: Array | float, like: Array = None) -> Array:
    """Return `values` in the widest dtype of its array library, or of the library of `like` if that is given."""
    xp = get_namespace(values if like is None else like)
    array = xp.asarray(values)
    widest_dtype = np.longdouble if xp is np else np.float64
    return array if array.dtype == widest_dtype else array.astype(np.float64).astype(widest_dtype, copy=False)
