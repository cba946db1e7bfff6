"""Implements `check`, which runs a function on edge cases and shrinks the inputs on which it fails."""
