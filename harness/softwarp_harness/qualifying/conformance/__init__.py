"""Compares a GPU's results for single PTX instructions with the emulator's, which are stored as digests.

The GPU host therefore needs neither the emulator nor CuPy. `python -m softwarp_harness.qualifying.conformance --help`
explains how to list the operands that differ, and how to update the digests.
"""
