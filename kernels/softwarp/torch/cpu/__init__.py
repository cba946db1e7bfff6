"""Computes the operations of `ops/` on CPU tensors with PyTorch's functions.

This replaces only the kernels. The operators, their derivatives and the argument checks are shared with CUDA tensors.
"""

from softwarp.torch.cpu.execute import execute_formula, get_executor, uses_formulas

__all__ = ["execute_formula", "get_executor", "uses_formulas"]
