"""Bounds on what a model may ask for, all far above what real models need."""

from litelower_models.diagnostics import Code

MOST_NODES = 250_000  # counted after subgraphs are specialised and loops unrolled
LARGEST_RANK = 16
DEEPEST_NESTING = 32
LARGEST_TENSOR_BYTES = 2**33
LARGEST_FOLDED_BYTES = 2**28  # made from smaller constants, summed over the model
LARGEST_PLANNED_BYTES = 2**34

LIMIT_EXCEEDED = Code(
    "limit-exceeded",
    "error",
    "The model asks for more nodes, dimensions, nesting or memory than litelower allows. The "
    "limits are far above what real models need, so a size or an option is probably corrupt.",
)
