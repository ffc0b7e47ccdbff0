"""Where a dense layer or a pointwise convolution gains by skipping its weights' zeros."""

from __future__ import annotations

import numpy as np

from litelower_lowering.backends.jit.ir.views import View, temporary
from litelower_lowering.backends.jit.kernels.sparse import SparseProduct, SparseWeights
from litelower_lowering.backends.jit.rules.arithmetic import Summation, numbered
from litelower_lowering.backends.jit.rules.lowering import Lowering
from litelower_lowering.execution.evaluation import Deferred
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Stored, Value
from litelower_lowering.ops.common.contraction import Contraction

_SAMPLED_BYTES = 2**12


def add_if_sparse(b: Lowering, step: Step, op: Contraction) -> bool:
    """For a node whose weights are [channels, depth], with any axes of one between."""
    (data, weights, _), channels, costs = op.operands(step), step.output.shape[-1], b.target.costs
    pixels, depth = step.output.size // channels, weights.size // channels
    transposing = costs.transposed_products * (depth + channels) / (depth * channels)
    most_dense = (1 - transposing) / costs.sparse_products
    is_float = op.arithmetic == "float" and data.type == step.output.type == "float32"
    if (
        not is_float
        or pixels < 2 * b.target.lanes
        or most_dense <= 0
        or not _may_be_sparse(weights)
    ):
        return False
    arithmetic = Summation(b, step, op, depth, channels, in_floats=True, has_late_bias=True)
    values, shelf = arithmetic.values()[0], arithmetic.shelf()
    if shelf.get("density", lambda: np.count_nonzero(values()) / weights.size) > most_dense:
        return False
    source = b.reshape(b.view(data), (pixels, depth))
    if source.strides[0] != 1 or source.buffer.storage != "float32":
        b.assign(source := _by_channel(b, pixels, depth), b.reshape(b.view(data), (pixels, depth)))
    packed = shelf.get("sparse", lambda: SparseWeights.of(values().reshape(channels, depth)))
    out = b.fresh(step.output, (pixels, channels), (1, 0))
    b.add(SparseProduct(out, arithmetic.finish(out.shape, numbered(channels)), source, packed))
    return True


def _by_channel(b: Lowering, pixels: int, channels: int) -> View:
    """Each channel begins on a vector."""
    return temporary((pixels + -pixels % b.target.lanes, channels), order=(1, 0)).slice(
        0, 0, pixels
    )


def _may_be_sparse(weights: Value) -> bool:
    """Without reading more than a few of them."""
    source = weights.source
    if isinstance(source, Deferred):
        return _may_be_sparse(source.step.input())
    if not isinstance(source, Stored) or source.tensor.data is None:
        return False
    sample = source.tensor.data[:_SAMPLED_BYTES]
    return bool(source.tensor.sparsity or np.count_nonzero(sample) < sample.size / 2)
