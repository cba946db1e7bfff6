"""Provides utilities that every part of the suite may use, such as worker processes and output files."""
