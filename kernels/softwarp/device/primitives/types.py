"""Defines the type aliases and floating-point constants of device code."""

from typing import Any

import numpy as np

type Float = Any  # a scalar of the compute dtype: float32, or float64 for float64 inputs
type FloatType = Any  # `np.float32` or `np.float64`
type Registers = list[Any]  # an array that is indexed only by constants and by the counters of unrolled loops
type InputFragments = Any  # a named tuple of Registers: a thread's fragment of each input, then any extra fragments

# A literal such as 0.5 is a float64, and would promote float32 arithmetic. These constants are exact in both dtypes.
ZERO: Float = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)
TWO = np.float32(2)
INFINITY = np.float32("inf")
NAN = np.float32("nan")
