"""A layout defines how rows are distributed over threads, loaded and stored. It is independent of the operation."""
