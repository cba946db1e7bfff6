"""Tracks the costs of the cases under `[tool.softwarp]` in pyproject.toml. It needs no GPU."""

import softwarp_harness

Kernels = softwarp_harness.asv_benchmarks(__file__, results_directory="results")
