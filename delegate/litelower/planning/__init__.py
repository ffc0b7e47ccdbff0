"""Decide where each node runs, and report it. Nothing here compiles or runs a model."""
