"""What the rules build with: each tensor's view, new buffers, and the list of kernels so far."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from litelower_lowering.backends.base import NodeKey
from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load, produced
from litelower_lowering.backends.jit.ir.views import (
    LOWEST,
    Buffer,
    View,
    dense,
    dense_strides,
    like,
)
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.reduction import Reduction
from litelower_lowering.backends.jit.kernels.sequence import Item, kernels_in
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.padding import Widths, padded_shape
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Fault, ModelError
from litelower_models.format.storage import integer_range
from litelower_models.graph import Array, Shape

NO_FAULT = -(2**63)

_MASK_NODES = frozenset({"CAST", "CONCATENATION", "EQUAL", "NOT_EQUAL", "SELECT_V2", "TILE"})
_NEAR_CACHES = 16  # times a core's own, for what the shared cache keeps

_Made = TypeVar("_Made")
Emit = Callable[["Lowering"], None]


class LazyView(NamedTuple):
    """A tensor as it lies in memory. A reshape or a padding waits here until a reader needs it."""

    view: View
    widths: Widths = ()  # of zeros that are still to be put around the view


@dataclass
class Lowered:
    items: list[Item] = field(default_factory=list)
    inputs: list[tuple[Value, Buffer]] = field(default_factory=list)
    outputs: list[tuple[Value, Buffer]] = field(default_factory=list)
    # Each buffer receives a number that the data must not have held, for the function to raise.
    checks: list[tuple[Buffer, Callable[[int], NoReturn]]] = field(default_factory=list)

    def exposed(self) -> list[Buffer]:
        return [buffer for _, buffer in (*self.inputs, *self.outputs)]


def zero_point(value: Value) -> int:
    quant = value.quant
    is_single = quant is not None and quant.axis is None and not quant.block
    return quant.zero_point if quant and is_single and value.type in LOWEST else 0


def limits_of(value: Value) -> tuple[int, int] | None:
    if value.type not in LOWEST:
        return None
    low, high = integer_range(value.type)
    return low - zero_point(value), high - zero_point(value)


def stored_shape(value: Value) -> Shape:
    """Complex numbers are held as pairs of floats."""
    return (*value.shape, 2) if value.type == "complex64" else value.shape


def buffer_for(value: Value, size: int | None = None) -> Buffer:
    size = value.size if size is None else size
    if value.type == "complex64":
        return Buffer(2 * size, "float32")
    return Buffer(size, value.type, limits=limits_of(value))


def rounded(expr: Expr, value: Value, stored_limits: tuple[int, int] | None = None) -> Expr:
    """A number of steps, rounded into a quantized tensor's range."""
    low, high = stored_limits or integer_range(value.type)
    return expr.round(low - zero_point(value), high - zero_point(value))


class Lowering:
    def __init__(self, target: Target, runtime: Runtime) -> None:
        self.target, self.runtime = target, runtime
        self.result = Lowered()
        # Tensors of bytes that are functions of another one: that one, and the stored results.
        self.tabled: dict[Value, tuple[Value, Array]] = {}
        self.position_counts: dict[Value, int] = {}  # of positions that need no check
        self.searched: set[Value] = set()  # tensors in which a later node finds the extremes
        self._views: dict[Value, LazyView] = {}
        self._behind: dict[Value, tuple[NodeKey, ...]] = {}  # nodes that needed no kernel
        self._shared: dict[Hashable, Any] = {}
        self._weight_bytes: int | None = None
        self._states: dict[int, Buffer] = {}
        self._nodes: tuple[NodeKey, ...] = ()

    def run(
        self,
        steps: Sequence[Step],
        recipes: Sequence[Emit],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Lowered:
        for value in inputs:
            self._views[value] = LazyView(self._exposed(value, self.result.inputs))
        self.emit(steps, recipes)
        for value in outputs:
            self._nodes = self._behind.get(value, ())
            self.copy_out(value, self._exposed(value, self.result.outputs))
        return self.result

    def emit(self, steps: Sequence[Step], recipes: Sequence[Emit]) -> None:
        outer = self._nodes
        self.searched.update(step.input() for step in steps if step.name in ("ARG_MAX", "ARG_MIN"))
        for step, recipe in zip(steps, recipes, strict=True):
            behind = (node for value in step.operands for node in self._behind.get(value, ()))
            self._nodes = tuple(dict.fromkeys((*behind, (step.subgraph, step.index))))
            count = len(self.result.items)
            if outer and step.name in _MASK_NODES:
                self._emit_once(step, recipe)
            else:
                recipe(self)
            if len(self.result.items) == count:
                self._behind.update(dict.fromkeys(step.outputs, self._nodes[-16:]))
        self._nodes = outer

    def _emit_once(self, step: Step, recipe: Emit) -> None:
        """The composite of each layer prepares the same mask again."""

        def emitted() -> LazyView:
            recipe(self)
            return self._views[step.output]

        def told_by(value: Value) -> Hashable:
            if not value.is_constant:
                return self.lazy(value)
            return value.array.tobytes() if value.size == 1 else value

        forms = ((v.type, v.shape, v.quant) for v in (*step.operands, step.output))
        key = step.name, repr(step.node.options), *forms, *map(told_by, step.operands)
        self._views[step.output] = self.once(key, emitted)

    def add(self, item: Item) -> None:
        if not isinstance(item, JitKernel):
            self._shared.clear()  # what one branch has made is of no use to another
        for kernel in kernels_in([item]):
            # Here a kernel is still one node's, so each node's result stays rounded after fusion.
            kernel.expr, kernel.nodes = kernel.expr.with_fused_products(), self._nodes
            if kernel.out.buffer.storage == "float16":
                kernel.expr = kernel.expr.as_half()
        self.result.items.append(item)

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gave for this key, if its kernels are sure to have run."""
        if key not in self._shared:
            self._shared[key] = make()
        made: _Made = self._shared[key]
        return made

    def has_far_weights(self, step: Step) -> bool:
        """Whether a call reads so many weights that none is still in the cache for the next."""
        if self._weight_bytes is None:
            self._weight_bytes = step.analysis.model.stored_bytes()
        return self._weight_bytes > _NEAR_CACHES * self.target.cache_bytes

    def lazy(self, value: Value) -> LazyView:
        if value.is_variable:
            return LazyView(self.copy(self.state(value, self.runtime.variable_tensor(value))))
        if value not in self._views:
            buffer = buffer_for(value)
            buffer.kind, buffer.content = "constant", lambda: value.array
            self._views[value] = LazyView(dense(buffer, stored_shape(value)))
        return self._views[value]

    def view(self, value: Value) -> View:
        """A view that has the tensor's shape."""
        view, widths = self.lazy(value)
        view = self.reshape(self.pad(view, widths) if widths else view, stored_shape(value))
        self._views[value] = LazyView(view)
        return view

    def padded(self, value: Value) -> LazyView:
        """Like `view`, but a padding may still be left to do."""
        return (
            self._views[value] if self._views.get(value, (0, ()))[1] else LazyView(self.view(value))
        )

    def read(self, value: Value, shape: Shape) -> Expr:
        """A tensor's elements, less its zero point, broadcast to `shape`."""
        if value.is_constant and value.size == 1:
            return constant(value.array.item() - zero_point(value), buffer_for(value).type)
        return load(self.view(value).broadcast(shape))

    def state(self, value: Value, array: Array) -> View:
        if id(array) not in self._states:
            buffer = self._states[id(array)] = buffer_for(value)
            buffer.kind, buffer.content, buffer.is_mutable = "state", lambda: array, True
        buffer = self._states[id(array)]
        return dense(buffer, stored_shape(value))

    def bind(self, value: Value, view: View, widths: Widths = ()) -> None:
        """Let a tensor be a view's stored elements, in row-major order."""
        if view.buffer.limits != limits_of(value):
            source = self.pad(view, widths) if widths else view
            view, widths = like(buffer_for(value), source.shape, source.order()), ()
            self.assign(view, source)
        if not widths:
            view = view.reshape(stored_shape(value)) or view
        self._views[value] = LazyView(view, widths if any(map(any, widths)) else ())

    def fresh(
        self, value: Value, shape: Shape | None = None, order: Sequence[int] | None = None
    ) -> View:
        """A new buffer for a tensor, seen as `shape`."""
        view = like(buffer_for(value), stored_shape(value) if shape is None else shape, order)
        self.bind(value, view)
        return view

    def compute(self, value: Value, expr: Expr, shape: Shape | None = None) -> None:
        """Evaluate a chain into a tensor, laid out like the chain's largest input."""
        shape = value.shape if shape is None else shape
        full = (view for view in expr.views() if view.buffer.kind != "constant" and _is_full(view))
        order = next((view.order() for view in full), None)
        self.add(Elementwise(self.fresh(value, shape, order), expr))

    def assign(self, target: View, source: View) -> None:
        """Copy stored elements, whatever the two zero points are."""
        given, wanted = source.buffer.limits or (0,), target.buffer.limits or (0,)
        self.add(Elementwise(target, load(source) + (wanted[0] - given[0])))

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        result = like(view.buffer, view.shape, order)
        self.assign(result, view)
        return result

    def copy_out(self, value: Value, target: View) -> None:
        """Copy a tensor into a dense view."""
        view, widths = self.lazy(value)
        view = self.view(value) if widths else view
        self.assign(View(target.buffer, view.shape, dense_strides(view.shape), target.offset), view)

    def reshape(self, view: View, shape: Shape) -> View:
        return view.reshape(shape) or dense(self.copy(view).buffer, shape)

    def pad(
        self,
        view: View,
        widths: Widths,
        fill: Expr | None = None,
        order: Sequence[int] | None = None,
    ) -> View:
        result = like(view.buffer, padded_shape(view.shape, widths), order or view.order())
        inside, fill = result, fill or constant(0, view.buffer.type)
        borders = []
        for axis in result.order():
            (before, after), size = widths[axis], view.shape[axis]
            spans = ((0, before), (before + size, after))
            borders += [inside.slice(axis, *span) for span in spans if span[1]]
            inside = inside.slice(axis, before, size)
        self.assign(inside, view)
        for border in borders:
            self.add(Elementwise(border, fill.with_views(lambda v, b=border: v.broadcast(b.shape))))  # type: ignore[misc]
        return result

    def stored_as(self, view: View, storage: str, widths: Widths = ()) -> View:
        """A view of the same values in `storage`, padded, and contiguous along its last axis."""
        buffer = view.buffer
        is_usable = not any(map(any, widths)) and (view.strides[-1] == 1 or view.shape[-1] == 1)
        if not is_usable or (buffer.is_settled and buffer.storage != storage):
            rank = len(view.shape)
            convert = partial(self.pad, view, widths or ((0, 0),) * rank, order=range(rank))
            view = self.once((view, storage, widths), convert)
        view.buffer.storage, view.buffer.is_settled = storage, True
        return view

    def check(self, step: Step, numbers: Expr, is_bad: Expr, fault: Callable[[int], Fault]) -> None:
        """Make the call raise, once it has run, if any of the numbers is bad. Zero never is."""

        def fail(number: int) -> NoReturn:
            raise ModelError([step.locate(fault(number).diagnostic)])

        flag = View(Buffer(1, "int64", "fixed", is_mutable=True), (1,), (0,))
        if numbers.type == "int64":
            found = is_bad.select(numbers.apply("max", NO_FAULT + 1), NO_FAULT)
            worst = produced("int64")
        else:
            # Narrow lanes are much quicker. Negative numbers move up to leave room for no fault.
            narrow, key, none = numbers.cast("int32"), produced("int32"), -(2**31)
            found = is_bad.select(narrow - narrow.apply("ashr", 31), none)
            number = (key - key.apply("sle", 0).cast("int32")).cast("int64")
            worst = key.apply("ne", none).select(number, NO_FAULT)
        worst = worst.apply("max", load(flag))  # an earlier turn of a loop counts too
        self.add(
            Reduction(
                flag, worst, found.with_views(lambda view: view.insert(0).insert(0)), 1, "max"
            )
        )
        self.result.checks.append((flag.buffer, fail))

    def _exposed(self, value: Value, side: list[tuple[Value, Buffer]]) -> View:
        buffer = buffer_for(value)
        buffer.kind = "fixed"
        side.append((value, buffer))
        return dense(buffer, stored_shape(value))


def _is_full(view: View) -> bool:
    return all(stride or size == 1 for size, stride in zip(view.shape, view.strides, strict=True))
