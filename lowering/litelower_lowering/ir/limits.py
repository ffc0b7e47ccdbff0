"""Bounds on what a model may ask for, all far above what real models need."""

from litelower_models.format.calls import DEEPEST_NESTING as DEEPEST_NESTING
from litelower_models.format.calls import LIMIT_EXCEEDED as LIMIT_EXCEEDED
from litelower_models.format.calls import MOST_NODES as MOST_NODES

LARGEST_RANK = 16
LARGEST_DIMENSION = 2**31 - 1  # what the format can state
LARGEST_TENSOR_BYTES = 2**33
LARGEST_FOLDED_BYTES = 2**28  # made from smaller constants, summed over the model
LARGEST_PLANNED_BYTES = 2**34
