"""Wraps the CUDA driver, the CUDA toolkit and signal handling."""
