"""Turns shapes, strides, dtypes and options into launches. It accesses no array data and no GPU."""
