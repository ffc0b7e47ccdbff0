"""How each kind of node becomes kernels, one module for each family."""

from litelower_lowering.backends.jit.rules import (  # noqa: F401  (each registers its rules)
    control,
    custom,
    elementwise,
    layout,
    levels,
    lookup,
    products,
    recurrent,
    reductions,
    selection,
    spectral,
    updates,
    windows,
)
from litelower_lowering.backends.jit.rules.base import covers, lower

__all__ = ["covers", "lower"]
