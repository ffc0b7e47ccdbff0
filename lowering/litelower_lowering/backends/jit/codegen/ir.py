"""A thin typed layer over LLVM IR: vectors, indices, memory and loops.

Kernels spell no IR of their own. It writes text, which is several times quicker than llvmlite's
object builder, and it reuses equal instructions, so no optimisation pass has to run.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import cast

BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8, "ptr": 8}
BYTES |= {"half": 2, "bfloat": 2}
_MANGLED = {"float": "f32", "double": "f64", "half": "f16", "bfloat": "bf16", "ptr": "p0"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "sdiv": "fdiv"}
_FLOAT_TESTS = {"slt": "olt", "sle": "ole", "sgt": "ogt", "sge": "oge", "eq": "oeq", "ne": "une"}


def _spell(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _literal(number: float, element: str) -> str:
    if element in ("float", "double"):
        if element == "float":
            (number,) = struct.unpack("f", struct.pack("f", number))
        return "0x" + struct.pack(">d", number).hex()
    return ("true" if number else "false") if element == "i1" else str(int(number))


class Vec:
    """A value in a function. With one lane it is a scalar. Integers count as signed."""

    __slots__ = ("code", "element", "lanes", "name", "type")

    def __init__(self, code: Function, name: str, element: str, lanes: int = 1) -> None:
        self.code, self.name, self.element, self.lanes = code, name, element, lanes
        self.type = _spell(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    def like(self, other: Vec | float) -> Vec:
        if isinstance(other, Vec):
            return other
        return self.code.constant(other, self.element, self.lanes)

    def binary(self, op: str, other: Vec | float) -> Vec:
        op = _FLOAT_OPS[op] if self.is_float else op
        return self.code.pure(f"{op} {self}, {self.like(other).name}", self.element, self.lanes)

    def __add__(self, other: Vec | float) -> Vec:
        return self.binary("add", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self.binary("sub", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self.binary("mul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self.binary("sdiv", other)

    def __neg__(self) -> Vec:
        if self.is_float:
            return self.code.pure(f"fneg {self}", self.element, self.lanes)
        return self.like(0) - self

    def compare(self, test: str, other: Vec | float) -> Vec:
        op = f"fcmp {_FLOAT_TESTS[test]}" if self.is_float else f"icmp {test}"
        return self.code.pure(f"{op} {self}, {self.like(other).name}", "i1", self.lanes)

    def select(self, if_true: Vec, if_false: Vec | float) -> Vec:
        text = f"select {self}, {if_true}, {if_true.like(if_false)}"
        return self.code.pure(text, if_true.element, if_true.lanes)

    def at_least(self, low: Vec | float) -> Vec:
        """The greater of the two; a NaN in `self` stays."""
        if not self.is_float:
            return self.intrinsic("smax", low)
        return self.like(low).compare("sgt", self).select(self.like(low), self)

    def at_most(self, high: Vec | float) -> Vec:
        if not self.is_float:
            return self.intrinsic("smin", high)
        return self.like(high).compare("slt", self).select(self.like(high), self)

    def fma(self, factor: Vec | float, addend: Vec | float) -> Vec:
        return self.intrinsic("fma", factor, addend)

    def intrinsic(self, name: str, *others: Vec | float) -> Vec:
        arguments = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{self._suffix()}", arguments, self.element, self.lanes)

    def opaque(self, register_class: str) -> Vec:
        """Through no instruction at all, which nothing is moved across."""
        text = f'call {self.type} asm sideeffect "", "={register_class},0"({self})'
        return self.code.effect(text, self.element, self.lanes)

    def to_nearest_integer(self) -> Vec:
        name = f"llvm.lrint.{self._suffix('i32')}.{self._suffix()}"
        return self.code.call(name, [self], "i32", self.lanes)

    def fold(self, combine: Callable[[Vec, Vec], Vec], lanes: int = 1) -> Vec:
        """Combine a power of two of lanes into fewer."""
        value = self
        while (half := value.lanes // 2) >= lanes:
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value

    def any(self) -> Vec:
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self._suffix()}", [self], "i1", 1)

    def cast(self, op: str, element: str) -> Vec:
        if element == self.element:
            return self
        return self.code.pure(f"{op} {self} to {_spell(element, self.lanes)}", element, self.lanes)

    def resize(self, element: str, *, signed: bool = True) -> Vec:
        """Extend or truncate integers."""
        if int(element[1:]) < int(self.element[1:]):
            return self.cast("trunc", element)
        return self.cast("sext" if signed else "zext", element)

    def bits_as(self, element: str) -> Vec:
        if element == self.element:
            return self
        lanes = self.lanes * BYTES[self.element] // BYTES[element]
        return self.code.pure(f"bitcast {self} to {_spell(element, lanes)}", element, lanes)

    def pick(self, positions: Sequence[int], other: Vec | None = None) -> Vec:
        """Lanes of this vector followed by `other`, in any order."""
        if len(positions) == 1:
            source = self if other is None or positions[0] < self.lanes else other
            if source.lanes == 1:
                return source
            text = f"extractelement {source}, i32 {positions[0] % self.lanes}"
            return self.code.pure(text, self.element, 1)
        if list(positions) == list(range(self.lanes)):
            return self
        first = self._as_vector()
        second = other._as_vector() if other else f"<{self.lanes} x {self.element}> poison"
        mask = ", ".join(f"i32 {position}" for position in positions)
        text = f"shufflevector {first}, {second}, <{len(positions)} x i32> <{mask}>"
        return self.code.pure(text, self.element, len(positions))

    def repeat(self, lanes: int) -> Vec:
        """This vector over and over, in `lanes` lanes."""
        return self.pick([lane % self.lanes for lane in range(lanes)])

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return str(self)
        kind = f"<1 x {self.element}>"
        made = self.code.pure(f"insertelement {kind} poison, {self}, i32 0", self.element, 1)
        return f"{kind} {made.name}"

    def _suffix(self, element: str | None = None) -> str:
        element = element or self.element
        return ("" if self.lanes == 1 else f"v{self.lanes}") + _MANGLED.get(element, element)


def join(parts: Sequence[Vec]) -> Vec:
    """The lanes of all the parts, one after another."""
    if len(parts) == 1:
        return parts[0]
    first, lanes = parts[0], sum(part.lanes for part in parts)
    if lanes == len(parts):
        whole = Vec(first.code, "poison", first.element, lanes)
        for lane, part in enumerate(parts):
            whole = first.code.pure(
                f"insertelement {whole}, {part}, i32 {lane}", part.element, lanes
            )
        return whole
    half = 1 << (len(parts) - 1).bit_length() - 1
    left, right = join(parts[:half]), join(parts[half:])
    width = max(left.lanes, right.lanes)
    positions = [*range(left.lanes), *range(width, width + right.lanes)]
    return left.repeat(width).pick(positions, right.repeat(width))


def transpose(rows: list[Vec]) -> list[Vec]:
    """Swap the blocks off the diagonal, for each block size in turn."""
    side = len(rows)
    block = side // 2
    while block:
        upper = [lane - block + side if lane & block else lane for lane in range(side)]
        lower = [lane + block for lane in upper]
        rows = [
            rows[i & ~block].pick(lower if i & block else upper, rows[i | block])
            for i in range(side)
        ]
        block //= 2
    return rows


def add_neighbours(vector: Vec, count: int) -> Vec:
    """The sum of each `count` lanes, which is a power of two."""
    for _ in range(count.bit_length() - 1):
        vector = vector.pick(range(0, vector.lanes, 2)) + vector.pick(range(1, vector.lanes, 2))
    return vector


class Size:
    """An extent or a stride that is known only at run time. It stands where an int would.

    Arithmetic on it writes code. It equals no number and counts as true, so Python code that tests
    for a special case takes the general path. A comparison that `least` cannot decide is an error.
    """

    __slots__ = ("least", "value")

    def __init__(self, value: Vec, least: float = -math.inf) -> None:
        self.value, self.least = value, least

    def _with(self, op: str, other: Size | int) -> Size:
        return Size(self.value.binary(op, other.value if isinstance(other, Size) else other))

    def __add__(self, other: Size | int) -> Size:
        return self if other == 0 else self._with("add", other)

    def __sub__(self, other: Size | int) -> Size:
        return self if other == 0 else self._with("sub", other)

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __neg__(self) -> Size:
        return Size(-self.value)

    def __mul__(self, other: Size | int) -> Size | int:
        return 0 if other == 0 else self if other == 1 else self._with("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, divisor: Size | int) -> Size:
        """By a positive number."""
        if divisor == 1:
            return self
        lowered = self - divisor + 1
        rounded = Size(self.value.compare("slt", 0).select(lowered.value, self.value))
        return rounded._with("sdiv", divisor)

    def __mod__(self, divisor: Size | int) -> Size | int:
        return 0 if divisor == 1 else self - self // divisor * divisor

    def __gt__(self, other: int) -> bool:
        if self.least <= other:
            raise TypeError("this size is known only at run time")
        return True

    def __le__(self, other: int) -> bool:
        return not self > other


def is_open(number: int) -> bool:
    return isinstance(number, Size)


@dataclass(frozen=True, slots=True)
class Index:
    """A 64-bit integer whose constant part is kept apart, so that it ends up in addresses.

    That part, and any number that an index is combined with, may be a `Size`.
    """

    variable: Vec | None = None
    constant: int = 0

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.variable, self.constant + other)
        if self.variable is None or other.variable is None:
            return Index(self.variable or other.variable, self.constant + other.constant)
        return Index(self.variable + other.variable, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        if self.variable is None or factor == 0:
            return Index(None, self.constant * factor)
        variable = self.variable if factor == 1 else self.variable * self.variable.code.i64(factor)
        return Index(variable, self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        if divisor == 1:
            return self, Index()
        if self.variable is None and not is_open(divisor):
            return Index(None, self.constant // divisor), Index(None, self.constant % divisor)
        code = divisor.value.code if isinstance(divisor, Size) else cast(Vec, self.variable).code
        value, by = self.value(code), code.i64(divisor)
        if is_open(divisor):  # some processors divide 32 bits several times as quickly
            value, by = value.resize("i32"), by.resize("i32")
        quotient = Index(value.binary("udiv", by).resize("i64", signed=False))
        return quotient, self + quotient * -divisor

    def at_most(self, high: int) -> Index:
        numbers: tuple[object, ...] = high, self.constant
        codes = (each.value.code for each in numbers if isinstance(each, Size))
        code = self.variable.code if self.variable else next(codes, None)
        if code is None:
            return Index(None, min(self.constant, high))
        return Index(self.value(code).at_most(code.i64(high)))

    def value(self, code: Function) -> Vec:
        if self.variable is None:
            return code.i64(self.constant)
        return self.variable + code.i64(self.constant) if self.constant else self.variable


@dataclass(slots=True)
class Loop:
    """Assign the next iteration's values to `carried`; after the loop it holds the last ones."""

    index: Index
    carried: list[Vec]


class Function:
    """A function of one pointer, to its arguments."""

    def __init__(self, module: Module, name: str, *, returns: str = "void") -> None:
        self.module, self.argument = module, Vec(self, "%arguments", "ptr")
        self._lines = [f"define {returns} @{name}(ptr %arguments) #0 {{", "start:"]
        self._block, self._count = "start", 0
        self._known: dict[str, Vec] = {}

    def constant(self, number: float, element: str, lanes: int = 1) -> Vec:
        text = _literal(number, element)
        return Vec(self, text if lanes == 1 else f"splat ({element} {text})", element, lanes)

    def i64(self, number: Vec | int) -> Vec:
        if isinstance(number, Vec):
            return number
        return number.value if isinstance(number, Size) else self.constant(number, "i64")

    def constants(self, numbers: Sequence[float], element: str) -> Vec:
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        lanes = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
        return Vec(self, f"<{lanes}>", element, len(numbers))

    def effect(self, text: str, element: str, lanes: int = 1) -> Vec:
        self._count += 1
        self._lines.append(f"%v{self._count} = {text}")
        return Vec(self, f"%v{self._count}", element, lanes)

    def pure(self, text: str, element: str, lanes: int) -> Vec:
        known = self._known.get(text)
        if known is None:
            known = self._known[text] = self.effect(text, element, lanes)
        return known

    def call(self, name: str, arguments: Sequence[Vec], element: str, lanes: int) -> Vec:
        result = _spell(element, lanes)
        self.module.declare(name, result, arguments)
        return self.pure(f"call {result} @{name}({', '.join(map(str, arguments))})", element, lanes)

    def perform(self, callee: str | Vec, *arguments: Vec) -> None:
        """Call a function for its effect."""
        if isinstance(callee, str):
            self.module.declare(callee, "void", arguments)
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        self._lines.append(f"call void {name}({', '.join(map(str, arguments))})")

    def address(self, base: Vec, offset: Index, element: str = "i8") -> Vec:
        if offset.variable is not None:
            base = self.pure(f"getelementptr {element}, {base}, {offset.variable}", "ptr", 1)
        if offset.constant:
            base = self.pure(
                f"getelementptr {element}, {base}, {self.i64(offset.constant)}", "ptr", 1
            )
        return base

    def word(self, position: int, base: Vec | None = None) -> Vec:
        """The address of a 64-bit argument."""
        return self.address(base or self.argument, Index(None, 8 * position))

    def load(self, address: Vec, element: str, lanes: int = 1, *, changes: bool = False) -> Vec:
        """Read memory. Unless it `changes`, an earlier load from the same address is reused."""
        text = f"load {_spell(element, lanes)}, {address}, align 1"
        return self.effect(text, element, lanes) if changes else self.pure(text, element, lanes)

    def store(self, address: Vec, value: Vec) -> None:
        self._lines.append(f"store {value}, {address}, align 1")

    def reserve(self, nbytes: int) -> Vec:
        """Stack memory, set aside once at the function's start."""
        place = self.effect(f"alloca i8, i64 {nbytes}, align 64", "ptr")
        self._lines[1] += "\n" + self._lines.pop()
        return place

    def prefetch(self, address: Vec) -> None:
        read, keep, data = (self.constant(flag, "i32") for flag in (0, 2, 1))
        self.perform("llvm.prefetch.p0", address, read, keep, data)

    def load_atomic(self, address: Vec) -> Vec:
        return self.effect(f"load atomic i64, {address} acquire, align 8", "i64")

    def store_atomic(self, address: Vec, value: Vec) -> None:
        self._lines.append(f"store atomic {value}, {address} release, align 8")

    def exchange(self, address: Vec, expected: Vec, new: Vec) -> Vec:
        """Atomically store `new` if `expected` is there, and tell whether it was."""
        pair = self.effect(f"cmpxchg {address}, {expected}, {new} acq_rel acquire", "i64")
        return self.effect(f"extractvalue {{i64, i1}} {pair.name}, 1", "i1")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget at the end what was computed inside, so that it frees its registers."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Vec, otherwise: Sequence[Vec] = ()) -> Iterator[list[Vec]]:
        """Replace the list's values. Afterwards it has those, or `otherwise` if none ran."""
        if condition.name == "true":
            with self.scope():
                yield list(otherwise)
            return
        before, body, after = self._block, self._label(), self._label()
        self._lines.append(f"br {condition}, label %{body}, label %{after}")
        self._enter(body, falls=False)
        values = list(otherwise)
        with self.scope():
            yield values
        last = self._block
        self._enter(after)
        for number, (old, new) in enumerate(zip(otherwise, values, strict=True)):
            text = f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{last}]"
            values[number] = self.effect(text, old.element, old.lanes)

    @contextmanager
    def repeat(self, carried: Sequence[Vec] = ()) -> Iterator[list[Vec]]:
        """A loop that runs at least once. Replace the list's values and append whether to go on."""
        before, head, after = self._block, self._label(), self._label()
        self._enter(head)
        first = len(self._lines)
        state = [
            self.effect(f"phi {v.type} [{v.name}, %{before}]", v.element, v.lanes) for v in carried
        ]
        with self.scope():
            yield state
        goes_on = state.pop()
        for line, value in zip(range(first, first + len(carried)), state, strict=True):
            self._lines[line] += f", [{value.name}, %{self._block}]"
        self._lines.append(f"br {goes_on}, label %{head}, label %{after}")
        self._enter(after, falls=False)

    @contextmanager
    def loop(
        self, start: Vec | int, stop: Vec | int, step: int = 1, carried: Sequence[Vec] = ()
    ) -> Iterator[Loop]:
        """Count from `start` up to `stop`, which must lie above it."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            with self.scope():
                yield Loop(Index(None, start), list(carried))
            return
        with self.repeat([self.i64(start), *carried]) as state:
            loop = Loop(Index(state[0]), state[1:])
            yield loop
            following = state[0] + step
            state[:] = [following, *loop.carried, following.compare("slt", self.i64(stop))]

    def when_before(self, start: Vec | int, stop: Vec | int) -> AbstractContextManager[object]:
        """Around a loop that may have no turn."""
        return self.when(self.i64(start).compare("slt", self.i64(stop)))

    def finish(self, result: Vec | None = None) -> None:
        self._lines.append(f"ret {result or 'void'}\n}}")
        self.module.functions.append("\n".join(self._lines))

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def _enter(self, label: str, *, falls: bool = True) -> None:
        self._lines.append(f"br label %{label}\n{label}:" if falls else f"{label}:")
        self._block = label


class Module:
    def __init__(self, vector_bits: int) -> None:
        self.functions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._vector_bits = vector_bits

    def declare(self, name: str, result: str, arguments: Sequence[Vec]) -> None:
        if name not in self._declarations:
            types = ", ".join(argument.type for argument in arguments)
            self._declarations[name] = f"declare {result} @{name}({types})"

    def __str__(self) -> str:
        bits = self._vector_bits
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes = f"attributes #0 = {{ nounwind {widths} }}"
        return "\n".join([*self.functions, *self._declarations.values(), attributes])
