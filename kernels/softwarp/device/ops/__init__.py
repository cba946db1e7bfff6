"""Implements each operation's device code, independently of the layout that distributes a row over threads."""
