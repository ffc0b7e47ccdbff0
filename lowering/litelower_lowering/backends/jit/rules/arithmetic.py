"""How a node with weights is computed: what its activations are stored as, and how sums finish."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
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
from litelower_lowering.backends.jit.kernels.clipped_contraction import with_clipped_weights
from litelower_lowering.backends.jit.kernels.contraction import BlockContraction, ContractionKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.packing import PACKED_BITS, Filter
from litelower_lowering.backends.jit.kernels.quantizer import (
    Quantizer,
    integers,
    new_records,
    step_and_zero,
)
from litelower_lowering.backends.jit.rules.base import activated, require, scale
from litelower_lowering.backends.jit.rules.lowering import Lowering, buffer_for, zero_point
from litelower_lowering.execution.weights import Shelf, narrow_form, shelf_for
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.common.contraction import Contraction, real_weights
from litelower_lowering.ops.padding import Widths
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array, Shape

_SIGNED_BYTES = ("int8", *PACKED_BITS)
_LARGEST_WEIGHT = 128
_LEAST_SHARED_OFFSET = 1024  # products for each lane and pixel
_FEW_ROWS = 16  # up to here, reading the weights is a layer's cost
_FEWEST_LEVELS = 2048  # of 16-bit activations that are quantized on the fly
_FEWEST_USES = 48  # of each activation, for quantizing it to pay
_MOST_INT16_TERMS = 2**31 // (2**15 * _LARGEST_WEIGHT) - 1
# Products of two int16 fit no register. So many of them in float32 are within a quarter of a step.
_MOST_ROUNDED_TERMS = 256


def require_finishable(step: Step, op: Contraction) -> None:
    require(op.activation.name.startswith(("NONE", "RELU")), "it fuses only activations that clamp")
    bias = op.operands(step)[2]
    is_plain = bias is not None and bias.type == "float32" and op.data_position == 0
    require(bias is None or bias.is_constant or is_plain, "it takes a constant bias here")
    if step.input(op.data_position).type == "int16" and step.name != "BATCH_MATMUL":
        sizes = list(step.input(1).shape)
        del sizes[op.channel_axis(step)]
        uncut = math.prod(sorted(sizes)[:-1])  # a long sum is cut along its longest axis
        require(uncut <= _MOST_ROUNDED_TERMS, "its filter is too large for exact int16 sums")
    require(op.arithmetic != "quantized" or step.output.type in LOWEST, "it gives no int32 sums")


class Summation:
    """`depth` products make each sum, and `uses` sums read each activation.

    With `in_floats` the kernel can only multiply in float32, by weights of its own packing.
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
        has_late_bias: bool = False,
    ) -> None:
        self._b, self._step, self._op = b, step, op
        self._data, self._weights, self._bias = op.operands(step)
        self._records: View | None = None  # of activations that are quantized on the fly
        self._limits: tuple[int, int] | None = None  # of their integers
        self._factor: Filter | None = None
        self._shelf: Shelf | None = None
        self._has_late_bias = has_late_bias or not (self._bias is None or self._bias.is_constant)
        self._narrow = None if in_floats else self._narrow_type(depth)
        if self._narrow:
            self._weights = narrow_form(self._weights)
        # Whether the products are of the stored integers, so that their scales come afterwards.
        self._is_unscaled = op.arithmetic == "quantized" or (
            self._weights.type in _SIGNED_BYTES
            and (op.arithmetic == "dynamic-range" or bool(self._narrow))
        )
        self.storage = "float32" if in_floats else self._storage(depth, uses)

    def _narrow_type(self, depth: int) -> str | None:
        """The type that the weights keep in memory, if they are widened as they are read."""
        step, stored = self._step, narrow_form(self._weights)
        rows = step.output.size // step.output.shape[-1]
        # Signatures share one packing, and one of them may have few rows.
        is_shared = len(step.analysis.model.signatures) > 1 and "CONV" not in step.name
        is_read_bound = rows <= _FEW_ROWS or is_shared
        if stored.type == "float16":
            return "float16" if is_read_bound and self._b.runtime.precision != "bf16" else None
        quant = stored.quant
        if stored.type not in _SIGNED_BYTES or quant is None or quant.zero_points.any():
            return None
        if quant.block:
            is_dense = stored.shape[-2:] == (step.output.shape[-1], depth) and stored.rank == 2
            is_whole = quant.block % (32 // PACKED_BITS.get(stored.type, 8)) == 0
            is_along_depth = is_dense and self._op.channel_axis(step) == 0
            return stored.type if is_along_depth and is_whole else None
        if quant.axis not in (None, self._op.channel_axis(step)):
            return None
        is_float = self._data.type == "float32"
        return stored.type if stored.type in PACKED_BITS or (is_read_bound and is_float) else None

    def _storage(self, depth: int, uses: int) -> str:
        data, weights, target = self._data, self._weights, self._b.target
        is_small = self._narrow in PACKED_BITS and target.has_short_sums("uint8")
        storage = "uint8" if is_small else target.byte_activations
        if data.type in ("int8", "uint8"):
            return storage
        if data.type == "int16":
            is_safe = weights.type in _SIGNED_BYTES and not zero_point(weights)
            return "int16" if is_safe and not zero_point(data) else "float32"
        if self._is_unscaled and self._op.arithmetic != "float" and uses >= _FEWEST_USES:
            assert weights.quant is not None
            most = (2**31 - 1) // (_LARGEST_WEIGHT * (weights.quant.block or depth))
            if most >= (_FEWEST_LEVELS if storage == "int16" else 255):
                low, high = integer_range(storage)
                self._limits = max(low, -most), min(high, most)
                return storage
        if self._b.runtime.precision == "bf16" and target.dot("bfloat16") is not None:
            is_paired = data.shape[-1] % 2 == 0 and depth % 2 == 0
            return "bfloat16" if is_paired and not self._is_unscaled else "float32"
        return "float32"

    @property
    def _block_scales(self) -> Array | None:
        quant = self._weights.quant
        return quant.scales if self._narrow and quant and quant.block else None

    def dense_kernel(self, arrange: Callable[[Array], Array]) -> Callable[..., ContractionKernel]:
        """The kernel for one group of channels. It may need another `storage`."""
        if self._block_scales is not None:
            return BlockContraction
        target, channels = self._b.target, self._step.output.shape[-1]
        if self._data.type in ("int8", "uint8") and target.has_separate_add and not self._narrow:
            (values, point), pixels = (
                self.values(),
                min(self._step.output.size // channels, _FEW_ROWS),
            )

            def best_quads() -> int:
                matrix = arrange(values()).reshape(channels, -1)
                return byte_contraction.best_quads(target, matrix, point, pixels)

            if quads := self.shelf().get(("quads", pixels), best_quads):
                self.storage = "uint8"
                return partial(byte_contraction.ByteContraction, quads=quads)
        return ContractionKernel

    def source(self, view: View, widths: Widths = (), *, shared_axes: int = 1) -> View:
        """The activations, ready for the kernel. A sum reads only along the last `shared_axes`."""
        b, kept, limits = self._b, len(view.shape) - shared_axes, self._limits
        if limits is None:
            return b.stored_as(view, self.storage, widths)

        def measured(lines: View, length: int) -> View:
            records = new_records(view.shape[:kept], length, self.storage)
            b.add(Quantizer(records, produced(), load(lines), kept, limits, length > 0))
            return records

        def by_row() -> tuple[View, View]:
            records = measured(b.stored_as(view, "float32"), view.shape[-1])
            return records, records.slice(kept, 0, view.shape[-1])

        def by_image() -> tuple[View, View]:
            inner = (axis for axis in view.order() if axis >= kept)
            records = measured(view.permute([*range(kept), *inner]), 0)
            step, zero = step_and_zero(records, view.shape)
            steps = dense(integers(view.size, self.storage), view.shape)
            b.add(Elementwise(steps, (load(view) * (constant(1) / step) + zero).round(*limits)))
            if any(map(any, widths)):
                steps = b.pad(
                    steps,
                    widths,
                    step_and_zero(records, (*view.shape[:kept], *[1] * shared_axes))[1],
                )
            return records, steps

        # The layers that make queries, keys and values all read one tensor.
        key = view, self.storage, limits, kept, widths
        self._records, steps = b.once(key, by_row if shared_axes == 1 else by_image)
        return steps

    def values(self) -> tuple[Callable[[], Array], int]:
        """The weights that are multiplied, in the file's layout, and their zero point."""
        weights = self._weights
        if not self._is_unscaled:
            return (
                lambda: weights.array if self._narrow else real_weights(weights, weights.array),
                0,
            )
        if weights.type == "uint8":
            return lambda: (weights.array ^ np.uint8(128)).view(np.int8), zero_point(weights) - 128
        quant = weights.quant
        return lambda: weights.array, quant.zero_point if quant else 0

    def initial(self) -> Array | None:
        """The bias, where the sums can start from it."""
        is_late = self._data.type == "int16" or (self._data.type == "float32" and self._is_unscaled)
        is_late = is_late or self._has_late_bias
        return None if self._bias is None or is_late else self._bias.array.ravel()

    def shelf(self) -> Shelf:
        """For what is made from `values` and `initial`."""
        if self._shelf is None:
            bias, step = None if self.initial() is None else self._bias, self._step
            how = (
                step.name,
                self._op.channel_axis(step),
                self._is_unscaled,
                self._narrow,
                self.storage,
            )
            self._shelf = shelf_for(self._b.runtime, self._weights, bias).part(*how)
        return self._shelf

    def filter(
        self, arrange: Callable[[Array], Array], channels: Array, part: Hashable = None
    ) -> Filter:
        """`arrange` makes [groups, channels, depth...]; `channels` numbers the first two axes."""
        step, (values, point), bias = self._step, self.values(), self.initial()
        self._factor = Filter(
            lambda: arrange(values()),
            None if bias is None else bias[channels],
            point,
            self.shelf().part(channels.shape, part),
            self._narrow
            if self._narrow != "int8" or self.storage in ("int16", "float32")
            else None,
            self._is_unscaled and self._weights.dtype.itemsize == 1 and not point,
            self._block_scales,
            needs_totals=self._limits is not None,
            is_far=self._b.has_far_weights(step),
        )
        return self._factor

    def add(self, kernel: ContractionKernel) -> None:
        """Add a contraction, in parts where its integer sums would outgrow their type."""
        source, weights, most = kernel.source, kernel.weights, self._most_terms()
        first = len(kernel.out.shape) - 1
        if math.prod(source.shape[first:]) <= most:
            self._b.add(self._without_offset(kernel))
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

    def _without_offset(self, kernel: ContractionKernel) -> ContractionKernel:
        """Spare each tile of channels the products of the weights' zero point."""
        weights, (*pixels, groups, channels) = kernel.weights, kernel.out.shape
        if type(kernel) is not ContractionKernel or not isinstance(weights, Filter):
            return kernel
        if groups > 1 or not weights.needs_offset(self.storage):
            return kernel
        if not weights.narrow and (clipped := with_clipped_weights(kernel, self._b.target)):
            return clipped
        depth, lanes = kernel.source.shape[len(pixels) + 1 :], self._b.target.lanes
        if math.prod(depth) * channels < _LEAST_SHARED_OFFSET * lanes or channels <= 4 * lanes:
            return kernel
        points = partial(np.full, (1, 1, *depth), weights.zero_point, np.int8)
        sums, shelf = temporary((*pixels, 1, 1), "int32"), weights.shelf.part("zero point")
        self._b.add(
            ContractionKernel(sums, produced("int32"), kernel.source, Filter(points, shelf=shelf))
        )
        total = produced("int32") - load(sums.broadcast(kernel.out.shape))
        plain = replace(weights, zero_point=0, shelf=weights.shelf.part("no zero point"))
        return ContractionKernel(kernel.out, kernel.expr.with_produced(total), kernel.source, plain)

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
            if (numbers == numbers.flat[0]).all():
                return constant(numbers.flat[0])
            return load(table(numbers.astype(np.float32).ravel()[channels]).broadcast(shape))

        step, weights = self._step, self._weights
        is_float = "float" in self.storage or self._block_scales is not None
        result = produced("float32" if is_float else "int32").cast("float32")
        bias, late_bias = self._bias, None
        if bias and not bias.is_constant:
            late_bias = load(self._b.reshape(self._b.view(bias), channels.shape).broadcast(shape))
        elif bias and self.initial() is None:
            late_bias = by_channel(bias.array)
        if self._op.arithmetic == "quantized":
            assert weights.quant is not None
            factors = (
                np.float32(scale(self._data))
                * weights.quant.scales
                / np.float32(scale(step.output))
            )
            factor = by_channel(factors)
            if factor.op == "load" and factors.max() < 0.5:  # so no result needs a cap
                factor = factor.apply("fraction")
            result = (result + late_bias if late_bias else result) * factor
            return activated(result, self._op.activation, step.output)
        if self._is_unscaled:
            assert weights.quant is not None
            if self._records and (packed := self._factor):
                size = channels.size
                totals = Buffer(size, "float32", "constant", content=lambda: -packed.totals())
                step_size, zero = step_and_zero(self._records, shape)
                result = (
                    zero * load(dense(totals, channels.shape).broadcast(shape)) + result
                ) * step_size
            if self._block_scales is None:
                result *= by_channel(weights.quant.scales)
        return activated(
            result + late_bias if late_bias else result, self._op.activation, step.output
        )


def numbered(*shape: int) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)
