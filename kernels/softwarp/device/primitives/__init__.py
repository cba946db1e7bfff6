"""Primitives are the operations of a single thread: instructions, loads and stores, and dtype conversions."""
