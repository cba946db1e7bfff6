"""Defines the types that the host and the device share. Nothing here imports Numba, or any other part of softwarp."""
