"""Compile a plan, and run it for a caller."""
