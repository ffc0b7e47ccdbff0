"""DYNAMIC_UPDATE_SLICE, as a copy that a later pass may do away with and a write of the slice."""

from __future__ import annotations

from litelower_lowering.backends.jit.ir.expressions import constant, load
from litelower_lowering.backends.jit.ir.views import (
    View,
    dense,
    temporary,
)
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.updates import PlacedWrite
from litelower_lowering.backends.jit.rules.base import rule
from litelower_lowering.backends.jit.rules.lowering import (
    Emit,
    Lowering,
    buffer_for,
    zero_point,
)
from litelower_lowering.ir.steps import Step
from litelower_lowering.ops.slicing import UpdateSlice
from litelower_models.graph import Shape


@rule(UpdateSlice)
def _update_slice(step: Step, op: UpdateSlice) -> Emit:
    (data, update, start), output = step.operands, step.output
    rooms = tuple(size - length for size, length in zip(data.shape, update.shape, strict=True))

    def distance(b: Lowering, corner: View, strides: Shape) -> View:
        total = constant(0, "int32")
        for axis, (room, stride) in enumerate(zip(rooms, strides, strict=True)):
            if room:
                total += load(corner.slice(0, axis, 1)).clamp(0, room).cast("int32") * stride
        b.add(Elementwise(result := temporary((1,), "int32"), total))
        return result

    def emit(b: Lowering) -> None:
        whole, news, corner = dense(buffer_for(output), output.shape), b.view(update), b.view(start)
        whole.buffer.is_mutable = True
        moved = b.once((corner, rooms, whole.strides), lambda: distance(b, corner, whole.strides))
        b.copy_out(data, whole)
        place = whole._replace(shape=update.shape)
        result = load(news) + (zero_point(update) - zero_point(output))
        b.add(PlacedWrite(place, result, moved.permute(()).broadcast(update.shape)))
        b.bind(output, whole)

    return emit
