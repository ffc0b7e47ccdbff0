"""Compile ahead of time: the kernels and tables of the jit back end, in an object file.

`layout` turns a model's images into data (`records`), and `glue`, `threads` and `guard` are the
few functions that interpret that data in place of `runtime/`. `objects` links and emits them.
"""
