"""Turn a list of kernels into a faster one, and then into a table of calls."""
