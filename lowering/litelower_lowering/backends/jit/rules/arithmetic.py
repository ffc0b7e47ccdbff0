"""How a node with weights is computed: what its activations are stored as, and how sums finish."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load, produced
from litelower_lowering.backends.jit.ir.views import (
    LARGEST_EXACT_FLOAT,
    LOWEST,
    Buffer,
    View,
    dense,
    table,
    temporary,
)
from litelower_lowering.backends.jit.kernels import byte_contraction
from litelower_lowering.backends.jit.kernels.base import balanced
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.packing import Filter
from litelower_lowering.backends.jit.kernels.reduction import Reduction
from litelower_lowering.backends.jit.rules.base import activated, require, scale
from litelower_lowering.backends.jit.rules.lowering import Lowering, buffer_for, zero_point
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.contraction import Contraction, real_weights
from litelower_lowering.ops.padding import Widths
from litelower_models.graph import Array, Shape

_LARGEST_WEIGHT = 128
_FEWEST_LEVELS = 2048  # of activations that are quantized on the fly; LiteRT has 128
_FEWEST_USES = 48  # of each activation, for quantizing it to pay
_MOST_INT16_TERMS = 2**31 // (2**15 * _LARGEST_WEIGHT) - 1
# Products of two int16 fit no register. So many of them in float32 are within a quarter of a step.
_MOST_ROUNDED_TERMS = 256


def require_finishable(step: Step, op: Contraction) -> None:
    require(op.activation.name.startswith(("NONE", "RELU")), "it fuses only activations that clamp")
    bias = op.operands(step)[2]
    require(bias is None or bias.is_constant, "it takes a constant bias")
    if step.input(op.data_position).type == "int16" and step.name != "BATCH_MATMUL":
        sizes = list(step.input(1).shape)
        del sizes[op.channel_axis(step)]
        uncut = math.prod(sorted(sizes)[:-1])  # a long sum is cut along its longest axis
        require(uncut <= _MOST_ROUNDED_TERMS, "its filter is too large for exact int16 sums")
    require(op.arithmetic != "quantized" or step.output.type in LOWEST, "it gives no int32 sums")


class Summation:
    """`depth` products make each sum, and `uses` sums read each activation.

    With `in_floats` the kernel can only multiply in float32.
    """

    def __init__(
        self,
        b: Lowering,
        step: Step,
        op: Contraction,
        depth: int,
        uses: int,
        *,
        in_floats: bool = False,
    ) -> None:
        self._b, self._step, self._op = b, step, op
        self._data, self._weights, self._bias = op.operands(step)
        self._levels = min((2**31 - 1) // (_LARGEST_WEIGHT * depth), 2**15 - 1)
        self._ranges: View | None = None
        is_narrow = self._weights.type.startswith("int") and self._weights.dtype.itemsize == 1
        # Whether the products are of the stored weights, so that their scales come afterwards.
        self._is_unscaled = op.arithmetic == "quantized" or (
            op.arithmetic == "dynamic-range" and is_narrow
        )
        self.storage = "float32"
        if in_floats:
            return
        if self._data.type in ("int8", "uint8"):
            self.storage = b.target.byte_activations
        elif self._data.type == "int16":
            is_safe = is_narrow and not zero_point(self._weights) and not zero_point(self._data)
            self.storage = "int16" if is_safe else "float32"
        elif self._is_unscaled and self._levels >= _FEWEST_LEVELS and uses >= _FEWEST_USES:
            self.storage = "int16"
        elif b.runtime.precision == "bf16" and b.target.dot("bfloat16") is not None:
            is_paired = self._data.shape[-1] % 2 == 0 and depth % 2 == 0
            self.storage = "bfloat16" if is_paired and not self._is_unscaled else "float32"

    def dense_kernel(self, arrange: Callable[[Array], Array]) -> Callable[..., ContractionKernel]:
        """The kernel for one group of channels. It may need another `storage`."""
        if self._data.type in ("int8", "uint8"):
            values, point = self.values()
            matrix = arrange(values()).reshape(self._step.output.shape[-1], -1)
            pixels = self._step.output.size // len(matrix)
            if quads := byte_contraction.best_quads(self._b.target, matrix, point, pixels):
                self.storage = "uint8"
                return partial(byte_contraction.ByteContraction, quads=quads)
        return ContractionKernel

    def source(self, view: View, widths: Widths = (), *, shared_axes: int = 1) -> View:
        """The activations, ready for the kernel. A sum reads only along the last `shared_axes`."""
        if self._data.type == "float32" and self.storage == "int16":
            view = self._quantized(view, len(view.shape) - shared_axes)
        return self._b.stored_as(view, self.storage, widths)

    def _quantized(self, view: View, kept: int) -> View:
        peaks = temporary(view.shape[:kept])
        least = float(np.finfo(np.float32).tiny) * self._levels
        peak = produced().apply("max", least)
        self._b.add(Reduction(peaks, peak, load(view).apply("fabs"), kept, "max"))
        self._ranges = peaks
        for size in view.shape[kept:]:
            peaks = peaks.insert(len(peaks.shape), size)
        steps = dense(Buffer(view.size, "int16", limits=(-(2**15), 2**15 - 1)), view.shape)
        self._b.add(Elementwise(steps, load(view) * (constant(self._levels) / load(peaks))))
        return steps

    def values(self) -> tuple[Callable[[], Array], int]:
        """The weights that are multiplied, in the file's layout, and their zero point."""
        weights = self._weights
        if not self._is_unscaled:
            return lambda: real_weights(weights, weights.array), 0
        if weights.type == "uint8":
            return lambda: (weights.array ^ np.uint8(128)).view(np.int8), zero_point(weights) - 128
        quant = weights.quant
        return lambda: weights.array, quant.zero_point if quant else 0

    def initial(self) -> Array | None:
        """The bias, where the sums can start from it."""
        is_late = self._data.type == "int16" or (self._data.type == "float32" and self._is_unscaled)
        return None if self._bias is None or is_late else self._bias.array.ravel()

    def filter(
        self, arrange: Callable[[Array], Array], channels: Array, part: object = None
    ) -> Filter:
        """`arrange` makes [groups, channels, depth...]; `channels` numbers the first two axes."""
        step, (values, point), bias = self._step, self.values(), self.initial()
        made = Filter(lambda: arrange(values()), None if bias is None else bias[channels], point)
        if any(value and value.tensor.data is None for value in (self._weights, self._bias)):
            return made  # folded weights may differ from one turn of a loop to the next
        return self._b.filters.setdefault((step.subgraph, step.index, part, channels.size), made)

    def add(self, kernel: ContractionKernel) -> None:
        """Add a contraction, in parts where its integer sums would outgrow their type."""
        source, weights, most = kernel.source, kernel.weights, self._most_terms()
        first = len(kernel.out.shape) - 1
        if math.prod(source.shape[first:]) <= most:
            self._b.add(kernel)
            return
        axis = max(range(first, len(source.shape)), key=source.shape.__getitem__)
        length = source.shape[axis]
        size = balanced(length, most * length // math.prod(source.shape[first:]))
        wide = "float32" if self.storage == "float32" else "int64"
        total = part = produced("float32" if self.storage == "float32" else "int32").cast(wide)
        for start in range(0, length, size):
            count = min(size, length - start)
            if isinstance(weights, Filter):
                factor: Filter | View = weights.part(axis - first + 2, start, count)
            else:
                factor = weights.slice(axis, start, count)
            if start + count < length:
                out, result = temporary(kernel.out.shape, wide), total
            else:
                out, result = kernel.out, kernel.expr.with_produced(total)
            self._b.add(ContractionKernel(out, result, source.slice(axis, start, count), factor))
            total = part + load(out)

    def _most_terms(self) -> int:
        """How many products one register may add up. Sums of bytes have 32 bits, as in LiteRT."""
        if self._op.arithmetic != "quantized":
            return sys.maxsize
        if self._data.type == "int16":
            return _MOST_INT16_TERMS if self.storage == "int16" else _MOST_ROUNDED_TERMS
        if self.storage != "float32":
            return sys.maxsize
        largest = buffer_for(self._data).largest * buffer_for(self._weights).largest
        return LARGEST_EXACT_FLOAT // largest

    def finish(self, shape: Shape, channels: Array) -> Expr:
        """From sums to outputs. `channels` numbers the last axes of `shape`."""

        def by_channel(numbers: Array) -> Expr:
            if numbers.min() == numbers.max():
                return constant(numbers.flat[0])
            return load(table(numbers.astype(np.float32).ravel()[channels]).broadcast(shape))

        step, weights = self._step, self._weights
        result = produced("float32" if "float" in self.storage else "int32").cast("float32")
        late_bias = self._bias.array if self._bias and self.initial() is None else None
        if self._op.arithmetic == "quantized":
            assert weights.quant is not None
            factors = (
                np.float32(scale(self._data))
                * weights.quant.scales
                / np.float32(scale(step.output))
            )
            result = result if late_bias is None else result + by_channel(late_bias)
            result *= by_channel(factors)
        elif self._is_unscaled:
            assert weights.quant is not None
            result *= by_channel(weights.quant.scales / (self._levels if self._ranges else 1))
            if ranges := self._ranges:
                for size in shape[len(ranges.shape) :]:
                    ranges = ranges.insert(len(ranges.shape), size)
                result *= load(ranges)
            result = result if late_bias is None else result + by_channel(late_bias)
        return activated(result, self._op.activation, step.output)


def numbered(*shape: int) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)
