"""Executes a call, through the array adapters, the plan cache, compilation and kernel launches."""
