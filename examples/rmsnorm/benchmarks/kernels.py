import softwarp_harness

Kernels = softwarp_harness.asv_benchmarks(__file__)
