"""Each module defines one command's options and output, and delegates the computation to another package."""
