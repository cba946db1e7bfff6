"""Declares the operations without importing Numba. `device/ops/` has the device code under the same names."""
