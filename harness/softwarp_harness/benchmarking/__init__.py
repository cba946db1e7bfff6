"""Implements `bench`, which validates implementations, times them or counts their costs, and returns a run."""
