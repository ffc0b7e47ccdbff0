"""Look rows up in a quantized table."""

from __future__ import annotations

import numpy as np

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load
from litelower_lowering.backends.jit.ir.views import (
    table,
)
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.packing import PACKED_BITS
from litelower_lowering.backends.jit.rules.base import require
from litelower_lowering.backends.jit.rules.indices import (
    checked_positions,
    picked_along,
    spread,
)
from litelower_lowering.backends.jit.rules.lowering import Emit, Lowering
from litelower_lowering.execution.weights import stored_form
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_models.graph import Array


def dequantized_rows(step: Step, indices: Value, data: Value) -> Emit:
    """Rows of a quantized table, read as they lie in the file, so that only those are resident."""
    quant, count, length = data.quant, data.shape[0], data.size // data.shape[0]
    assert quant is not None
    bits, run, content = PACKED_BITS.get(data.type, 8), quant.block or length, stored_form(data)
    word = next((n for n in (32, 8) if run * bits % n == 0), 0) if bits < 8 else 8
    require(data.is_constant, "it dequantizes the rows of a constant")
    if content is None or not word:
        bits = word = 8
    fields = word // bits
    shape = (indices.size, length // run, run // fields, fields)

    def by_row(numbers: Array, rows: Expr) -> Expr:
        """One number for the table, for each row or for each block."""
        if not any(numbers.strides) or numbers.size == 1:
            return constant(numbers.flat[0])
        view = table(
            numbers.reshape(count, -1)
            if numbers.dtype.kind == "f"
            else numbers.astype(np.float32).reshape(count, -1)
        )
        picked = picked_along(view, 0, 1, shape[:1]).insert(2, shape[2]).insert(3, fields)
        return load(picked, rows * view.strides[0])

    def emit(b: Lowering) -> None:
        rows = checked_positions(b, step, indices, b.reshape(b.view(indices), shape[:1]), count)
        rows = rows.with_views(lambda each: spread(each, [0], shape))
        has_points = bool(quant.zero_points.any())
        # Early converters stored symmetric int8 tables under the type uint8.
        storage = (
            "int32" if word == 32 else "uint8" if data.type == "uint8" and has_points else "int8"
        )
        stored = content if bits < 8 and content is not None else data.array.reshape(-1)
        view = table(stored[: data.size * bits // 8].view(storage).reshape(count, *shape[1:3]))
        picked = picked_along(view, 0, 1, shape[:1]).insert(3, fields)
        steps = load(picked, rows * view.strides[0])
        if fields > 1:
            to_top = table(32 - bits * np.arange(1, fields + 1, dtype=np.int32)).broadcast(shape)
            steps = steps.cast("int32").apply("shl", load(to_top)).apply("ashr", 32 - bits)
        real = steps.cast("float32") - (by_row(quant.zero_points, rows) if has_points else 0)
        b.add(Elementwise(b.fresh(step.output, shape), real * by_row(quant.scales, rows)))

    return emit
