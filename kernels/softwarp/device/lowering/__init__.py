"""Compiles Python functions with Numba. No other device code uses the internals of Numba's compiler."""

import numpy as np

# numba-cuda registers np.row_stack on import, but NumPy 2.5 removed it. Define it for the duration of the import.
_lacks_row_stack = "row_stack" not in vars(np)
vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
try:
    from numba.cuda import compiler  # noqa: F401
    from numba.cuda.np import arrayobj  # noqa: F401
finally:
    if _lacks_row_stack:
        del vars(np)["row_stack"]
