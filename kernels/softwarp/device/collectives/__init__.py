"""Collectives are reductions over a warp, a block, a cluster and a grid. Each level is built on the previous one.

All threads of a block must call a collective. The order of the additions is fixed, so results are reproducible.
"""
