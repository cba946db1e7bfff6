"""This package selects the layout of a row operation. `selection.py` is its entry point."""
