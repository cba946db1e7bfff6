"""Device code has these layers, from the bottom up: lowering, primitives, collectives, layouts and ops, kernels.

Importing any module of this package imports Numba, so the runtime does so only to compile or to simulate a kernel.
"""
