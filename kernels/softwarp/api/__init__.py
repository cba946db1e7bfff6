"""Each public function forwards its arguments by name to an operation, whose declaration validates them."""

from typing import Any

type Array = Any  # a CuPy, PyTorch, Numba or NumPy array, or a nested list
