"""Translates PTX into C++ that runs one CUDA thread on the engine. Start at `translation.py`."""
