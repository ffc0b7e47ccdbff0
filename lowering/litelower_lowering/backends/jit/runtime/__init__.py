"""Compile kernels, load them with their table of calls, and run them on threads."""
