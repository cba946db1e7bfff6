"""Presents runs as terminal tables, comparisons and HTML. `charts` and `render` need the `report` extra."""
