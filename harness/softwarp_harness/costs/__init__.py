"""Counts the costs of a call in the emulator, and derives bounds and advice from them. Nothing here is timed."""
