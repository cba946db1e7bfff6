"""Tests, sanitizes, benchmarks and tunes softwarp on a GPU host, within a time limit and offline."""
