"""Implements the operations with other libraries. Functions are named after the keys of `cases.OPERATIONS`."""
