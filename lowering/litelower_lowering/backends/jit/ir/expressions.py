"""Elementwise expressions over views. Any kernel can evaluate one on the values it produces."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from litelower_lowering.backends.jit.ir.views import View

_TESTS = frozenset({"slt", "sle", "sgt", "sge", "eq", "ne", "sign_bit"})
_SLOW = {
    1: (
        "exp",
        "expm1",
        "log",
        "logistic_divisor",
        "tanh",
        "normal_cdf",
        "sqrt",
        "inverse_root",
        "sin",
        "cos",
        "tabled",
    ),
    2: ("div", "pow", "atan2", "quotient", "floor_of_quotient", "remainder", "integer_power"),
}
_QUICK = {
    0: ("constant", "produced"),
    1: (
        "cast",
        "bits",
        "half",
        "fraction",
        "round",
        "lrint",
        "rint",
        "floor",
        "ceil",
        "neg",
        "fabs",
        "sign_bit",
        "float_at",
    ),
    2: (
        *("add", "sub", "mul", "max", "min", "hypot", "and", "or", "xor", "shl", "ashr"),
        *_TESTS - {"sign_bit"},
    ),
    3: ("select", "fma"),
}
# Every operation but "load", whose displacement is optional, with its number of arguments.
ARITY = {op: count for ops in (_SLOW, _QUICK) for count in ops for op in ops[count]}
_SLOW_OPS = frozenset(op for ops in _SLOW.values() for op in ops)


class Expr:
    """A node of an expression. `detail` is a load's view, a constant's value or rounding limits."""

    __slots__ = ("_nodes", "_views", "args", "detail", "op", "type")

    def __init__(self, op: str, type: str, args: tuple[Expr, ...] = (), detail: Any = None) -> None:
        self.op, self.type, self.args, self.detail = op, type, args, detail
        self._nodes: list[Expr] | None = None
        self._views: list[View] | None = None

    def like(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.type)

    def apply(self, op: str, *others: Expr | float) -> Expr:
        args = (self, *map(self.like, others))
        return Expr(op, "bool" if op in _TESTS else "int32" if op == "lrint" else self.type, args)

    def __add__(self, other: Expr | float) -> Expr:
        return self if other == 0 else self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self if other == 0 else self.apply("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self if other == 1 else self.apply("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self if other == 1 else self.apply("div", other)

    def select(self, if_true: Expr, if_false: Expr | float) -> Expr:
        return Expr("select", if_true.type, (self, if_true, if_true.like(if_false)))

    def cast(self, type: str) -> Expr:
        return self if type == self.type else Expr("cast", type, (self,))

    def clamp(self, low: float, high: float) -> Expr:
        result = self if low == -np.inf else self.apply("max", low)
        return result if high == np.inf else result.apply("min", high)

    def round(self, low: int, high: int) -> Expr:
        """The nearest integer within limits, still as a float."""
        if self.op == "round" and max(low, self.detail[0]) <= min(high, self.detail[1]):
            return self.args[0].round(max(low, self.detail[0]), min(high, self.detail[1]))
        return Expr("round", "float32", (self,), (low, high))

    def as_half(self) -> Expr:
        """The nearest float16, still as a float32."""
        is_stored = self.op == "load" and self.detail.buffer.storage == "float16"
        return self if is_stored or self.op == "half" else self.apply("half")

    def nodes(self) -> list[Expr]:
        """Every node once, each after its arguments."""
        if not self.args:
            return [self]
        if self._nodes is None:
            self._nodes = self.args[0].nodes()
            if len(self.args) > 1:
                for arg in self.args[1:]:
                    self._nodes += arg.nodes()
                self._nodes = list(dict.fromkeys(self._nodes))
        return [*self._nodes, self]

    def largest(self) -> float:
        """A bound on its magnitude. The operation "fraction" only promises one below a half."""
        bounds: dict[Expr, float] = {}
        for node in self.nodes():
            bounds[node] = _bound(node, [bounds[arg] for arg in node.args])
        return bounds[self]

    def slow_operations(self) -> set[str]:
        """Those of its operations that take many registers and a long time."""
        return {node.op for node in self.nodes() if node.op in _SLOW_OPS}

    def views(self) -> list[View]:
        """Never change the list."""
        if self._views is None:
            self._views = [node.detail for node in self.nodes() if node.op == "load"]
        return self._views

    def rewrite(self, replace: Callable[[Expr], Expr]) -> Expr:
        """A copy with `replace` applied to each node, after its arguments."""
        done: dict[Expr, Expr] = {}
        for node in self.nodes():
            args = node.args and tuple([done[arg] for arg in node.args])
            same = node if args == node.args else Expr(node.op, node.type, args, node.detail)
            done[node] = replace(same)
        return done[self]

    def with_fused_products(self) -> Expr:
        """A copy in which a float product that is then added is not rounded in between."""

        def fused(node: Expr) -> Expr:
            if node.op == "add" and node.type == "float32":
                for product, addend in (node.args, node.args[::-1]):
                    if product.op == "mul":
                        return Expr("fma", "float32", (*product.args, addend))
            return node

        return self.rewrite(fused) if any(node.op == "mul" for node in self.nodes()) else self

    def with_produced(self, total: Expr) -> Expr:
        """A copy that finishes `total` in place of what its kernel produces."""
        return self.rewrite(lambda node: total if node.op == "produced" else node)

    def with_views(self, change: Callable[[View], View]) -> Expr:
        return self.rewrite(
            lambda n: Expr("load", n.type, n.args, change(n.detail)) if n.op == "load" else n
        )

    def structure(self, slots: Sequence[View]) -> Hashable:
        """What tells its code from that of other expressions."""
        numbers = {node: number for number, node in enumerate(self.nodes())}
        return tuple(
            (
                node.op,
                node.type,
                slots.index(node.detail) if node.op == "load" else repr(node.detail),
                *(numbers[arg] for arg in node.args),
            )
            for node in numbers
        )


def _bound(node: Expr, args: Sequence[float]) -> float:
    if node.op == "constant":
        return abs(float(node.detail))
    if node.op == "round":
        return float(max(map(abs, node.detail)))
    if node.op == "load" and node.detail.buffer.limits:
        return float(node.detail.buffer.largest)
    if node.type == "int32":
        return 2.0**31
    if node.op in ("add", "sub"):
        return sum(args)
    if node.op in ("mul", "fma") and math.inf not in args:
        return args[0] * args[1] + sum(args[2:])
    return args[0] if node.op == "cast" else 0.5 if node.op == "fraction" else math.inf


def constant(number: float, type: str = "float32") -> Expr:
    with np.errstate(over="ignore"):
        value = float(np.float32(number)) if type == "float32" else int(number)
    return Expr("constant", type, detail=value)


def load(view: View, displacement: Expr | None = None) -> Expr:
    """A view's elements, each taken `displacement` elements further on in the buffer."""
    return Expr("load", view.buffer.type, () if displacement is None else (displacement,), view)


def produced(type: str = "float32") -> Expr:
    """What the kernel that evaluates the expression has just computed."""
    return Expr("produced", type)
