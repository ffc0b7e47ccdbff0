"""Inside one kernel: its arguments, and the code that reads, evaluates and writes views."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from litelower_lowering.backends.jit.codegen import byte_tables, division, elementary, narrowing
from litelower_lowering.backends.jit.codegen.ir import Function, Index, Vec, join
from litelower_lowering.backends.jit.codegen.lanes import gather, has_quick_gather
from litelower_lowering.backends.jit.ir.expressions import Expr
from litelower_lowering.backends.jit.ir.views import LOWEST, Buffer, View
from litelower_lowering.backends.jit.targets import Target
from litelower_models.format.storage import integer_range

# Words of a call: the function, the distance to the next call, two ranges, then the pointers.
ROWS, COLUMNS, POINTERS = 2, 4, 6

ELEMENTS = {
    "bool": "i8", "int8": "i8", "uint8": "i8", "int16": "i16", "bfloat16": "i16",
    "float16": "half",
    "int32": "i32", "int64": "i64", "float32": "float",
}  # fmt: skip
_LONGEST_SHUFFLED_STRIDE = 4

_OPERATIONS: dict[str, Callable[..., Vec]] = {
    "add": Vec.__add__,
    "sub": Vec.__sub__,
    "mul": Vec.__mul__,
    "div": Vec.__truediv__,
    "neg": Vec.__neg__,
    "fraction": lambda value: value,
    "max": Vec.at_least,
    "min": Vec.at_most,
    "select": Vec.select,
    "exp": elementary.exp,
    "log": elementary.log,
    "logistic_divisor": elementary.logistic_divisor,
    "inverse_root": elementary.inverse_root,
    "tanh": elementary.tanh,
    "normal_cdf": elementary.normal_cdf,
    "sin": elementary.sine,
    "cos": partial(elementary.sine, is_cosine=True),
    "expm1": elementary.expm1_of_negative,
    "atan2": elementary.atan2,
    "hypot": elementary.hypot,
    "half": lambda value: value.cast("fptrunc", "half").cast("fpext", "float"),
    "quotient": division.quotient,
    "floor_of_quotient": division.floor_of_quotient,
    "remainder": division.remainder,
    "integer_power": division.integer_power,
}
_INSTRUCTIONS = frozenset({"and", "or", "xor", "shl", "ashr"})


class Place(NamedTuple):
    """`width` neighbours along `axis`, from the element at `coordinates` on."""

    coordinates: Sequence[Index]
    axis: int
    width: int


class Frame:
    def __init__(self, code: Function, target: Target, views: Sequence[View]) -> None:
        self.code, self.target = code, target
        self._pointers = {v: code.load(code.word(POINTERS + i), "ptr") for i, v in enumerate(views)}
        self.preloaded: dict[View, Vec] = {}  # what a kernel has already read for the next place

    def range(self, word: int) -> tuple[Vec, Vec]:
        start, stop = (self.code.load(self.code.word(word + i), "i64") for i in (0, 1))
        return start, stop

    def address(self, view: View, coordinates: Sequence[Index], further: Index | int = 0) -> Vec:
        """Coordinates that are left out are zero."""
        pointer, element = self._pointers[view], ELEMENTS[view.buffer.storage]
        terms = [at * stride for at, stride in zip(coordinates, view.strides, strict=False)]
        terms.append(Index() + further)
        # One step for each loop, so that outer loops' steps are made outside the inner ones.
        for term in terms:
            pointer = self.code.address(pointer, Index(term.variable), element)
        return self.code.address(pointer, Index(None, sum(t.constant for t in terms)), element)

    def move(self, view: View, distance: Index) -> None:
        """From here on, the view lies so many elements further on in its buffer."""
        self._pointers[view] = self.address(view, [], distance)

    def read(self, view: View, place: Place, displacement: Vec | None = None) -> Vec:
        """Stored elements, or only one where they are all the same."""
        if view in self.preloaded:
            return self.preloaded[view]
        stride, width = view.strides[place.axis], place.width

        def at(offset: int, lanes: int, moved: Vec | None = displacement) -> Vec:
            further = Index(moved and moved.resize("i64"), offset)
            address = self.address(view, place.coordinates, further)
            return self.code.load(address, ELEMENTS[view.buffer.storage], lanes)

        if displacement is not None and displacement.lanes > 1:
            element = ELEMENTS[view.buffer.storage]
            if has_quick_gather(self.target, element, width):
                steps = self.code.constants(
                    [i * stride for i in range(width)], displacement.element
                )
                start = self.address(view, place.coordinates)
                return gather(self.target, start, displacement + steps, element)
            return join([at(i * stride, 1, displacement.pick([i])) for i in range(width)])
        if stride == 0 or width == 1:
            return at(0, 1)
        if stride == 1:
            return at(0, width)
        if stride == -1:
            return at(1 - width, width).pick(range(width - 1, -1, -1))
        if 1 < stride <= min(_LONGEST_SHUFFLED_STRIDE, width // 2):
            # The last load moves back, so that it ends on the last element that is wanted.
            back, last = stride - 1, (stride - 1) * width
            parts = [at(start, width) for start in (*range(0, last, width), last - back)]
            return join(parts).pick(
                [i + back * (i >= last) for i in range(0, last + width, stride)]
            )
        return join([at(lane * stride, 1) for lane in range(width)])

    def value(self, view: View, place: Place) -> Vec:
        """Elements as expressions see them."""
        return _decoded(view.buffer, self.read(view, place))

    def evaluate(self, expr: Expr, *places: Place, produced: Vec | None = None) -> Vec:
        """One vector for all the places, which are equally wide."""
        values: dict[Expr, Vec] = {}
        for node in expr.nodes():
            args = [values[arg] for arg in node.args]
            if node.op == "produced":
                assert produced is not None
                values[node] = produced
            elif node.op == "load":
                values[node] = _decoded(
                    node.detail.buffer, self._read_all(node.detail, places, *args)
                )
            elif node.op == "float_at":
                values[node] = self._floats_at(node.args[0].detail, places)
            elif node.op == "tabled":
                values[node] = _decoded(*self._tabled(node, places, produced))
            elif node.op != "constant":
                # What does not vary along the vector stays scalar for as long as it can.
                lanes = max(arg.lanes for arg in args)
                args = [self._spread(*pair, lanes) for pair in zip(node.args, args, strict=True)]
                values[node] = _operate(node, args)
            else:
                values[node] = self.code.constant(node.detail, _value_element(node.type))
        return self._spread(expr, values[expr], len(places) * places[0].width)

    def write(self, view: View, expr: Expr, place: Place, produced: Vec | None = None) -> None:
        self.store(view, place, self._encoded(view.buffer, expr, [place], produced))

    def write_all(self, view: View, expr: Expr, results: Iterable[tuple[Place, Vec]]) -> None:
        """Finish several results at a time, which hides latency and fills narrow vectors."""
        nodes = expr.nodes()
        is_long = expr.slow_operations() or len(nodes) > 12
        registers = 4 if is_long else max(4 // view.buffer.item_bytes, 1)
        is_looked_up = any(node.op == "load" and node.args for node in nodes)
        pending = sorted(results, key=lambda result: -result[0].width)
        while pending:
            width, count = pending[0][0].width, 1
            while (
                2 * count <= len(pending)
                and pending[2 * count - 1][0].width == width
                and 2 * count * width <= registers * self.target.lanes
                and width.bit_count() == 1
                and not is_looked_up
            ):
                count *= 2
            places, produced = zip(*pending[:count], strict=True)
            stored = self._encoded(view.buffer, expr, places, join(produced))
            first = 0
            for number, place in enumerate(places, 1):
                if number == count or not _follows(view, place, places[number]):
                    whole = places[first]._replace(width=(number - first) * width)
                    self.store(view, whole, stored.pick(range(first * width, number * width)))
                    first = number
            del pending[:count]

    def store(self, view: View, place: Place, stored: Vec) -> None:
        stride = view.strides[place.axis]
        if stride == 1 or place.width == 1:
            self.code.store(self.address(view, place.coordinates), stored)
            return
        for lane in range(place.width):
            address = self.address(view, place.coordinates, lane * stride)
            self.code.store(address, stored.pick([lane]))

    def _read_all(
        self, view: View, places: Sequence[Place], displacement: Vec | None = None
    ) -> Vec:
        parts = [self.read(view, place, displacement) for place in places]
        if all(part is parts[0] and part.lanes == 1 for part in parts):
            return parts[0]
        return join([part.repeat(places[0].width) for part in parts])

    def _floats_at(self, view: View, places: Sequence[Place]) -> Vec:
        """The floats that begin at a view's elements, whatever its buffer stores."""
        floats = [
            self.code.load(self.address(view, at, lane * view.strides[axis]), "float")
            for at, axis, width in places
            for lane in range(width if view.strides[axis] else 1)
        ]
        if all(each is floats[0] for each in floats):
            return floats[0]
        return join([each.repeat(len(places) * places[0].width // len(floats)) for each in floats])

    def _spread(self, node: Expr, value: Vec, lanes: int) -> Vec:
        if node.op == "constant":
            return self.code.constant(node.detail, value.element, lanes)
        return value.repeat(lanes)

    def _tabled(
        self, node: Expr, places: Sequence[Place], produced: Vec | None
    ) -> tuple[Buffer, Vec]:
        """The bytes that a table gives, and how they are to be read."""
        *lowest, entries = node.detail
        arguments, results = (Buffer(0, "uint8", limits=(low, low + 255)) for low in lowest)
        indices = self._encoded(arguments, node.args[0], places, produced)
        return results, byte_tables.look_up(self.target, entries, indices)

    def _encoded(
        self, buffer: Buffer, expr: Expr, places: Sequence[Place], produced: Vec | None
    ) -> Vec:
        element = ELEMENTS[buffer.storage]
        if buffer.storage not in LOWEST:
            expr = expr.args[0] if expr.op == element == "half" else expr  # storing rounds it
            value = self.evaluate(expr, *places, produced=produced)
            if buffer.storage == "bfloat16":
                return _to_bfloat(value)
            return value.cast("fptrunc" if element == "half" else "zext", element)
        if expr.op == "tabled":
            return _recoded(*self._tabled(expr, places, produced), buffer)
        if expr.op == "load" and not expr.args and expr.detail.buffer.storage in LOWEST:
            stored = self._read_all(expr.detail, places).repeat(len(places) * places[0].width)
            return _recoded(expr.detail.buffer, stored, buffer)
        if expr.op != "round":
            whole = self.evaluate(expr, *places, produced=produced).to_nearest_integer()
            return _plus(whole.resize(element), buffer.zero)
        low, high = expr.detail
        # Below the range of int32 the conversion still gives a very negative number; above, not.
        steps = self.evaluate(expr.args[0], *places, produced=produced)
        is_wide = high - low > 255 or max(-low, high) > 2**14
        is_capped = is_wide or not expr.args[0].largest() < 2**31 - 2**12
        whole = (_capped(steps, high) if is_capped else steps).to_nearest_integer()
        if is_wide:
            return _plus(whole.at_least(low).resize(element), buffer.zero)
        stored = narrowing.saturated(self.target, whole, buffer.zero, buffer.storage)
        sign, (least, most) = (
            "u" if buffer.storage == "uint8" else "s",
            integer_range(buffer.storage),
        )
        if low + buffer.zero > least:
            stored = stored.intrinsic(f"{sign}max", _wrapped(low + buffer.zero, element))
        if high + buffer.zero < most and not is_capped:
            stored = stored.intrinsic(f"{sign}min", _wrapped(high + buffer.zero, element))
        return stored


def _follows(view: View, place: Place, other: Place) -> bool:
    """Whether the second place's elements come right after those of the first."""
    pairs = list(zip(place.coordinates, other.coordinates, view.strides, strict=False))
    if view.strides[place.axis] != 1 or any(a.variable is not b.variable for a, b, _ in pairs):
        return False
    moved = (s * (b.constant - a.constant) for a, b, s in pairs if a.constant != b.constant)
    return sum(moved) == place.width


def _recoded(source: Buffer, stored: Vec, target: Buffer) -> Vec:
    stored = stored.resize(ELEMENTS[target.storage], signed=source.storage != "uint8")
    return _plus(stored, target.zero - source.zero)


def _decoded(buffer: Buffer, stored: Vec) -> Vec:
    if buffer.storage == "bool":
        return stored.compare("ne", 0)
    if buffer.storage == "bfloat16":
        return from_bfloat(stored)
    if buffer.storage == "float16":
        return stored.cast("fpext", "float")
    if buffer.limits is None or buffer.storage == "float32":
        return stored
    wide = stored.resize("i32", signed=buffer.storage != "uint8")
    return (wide - buffer.zero if buffer.zero else wide).cast("sitofp", "float")


def from_bfloat(stored: Vec) -> Vec:
    return stored.resize("i32").binary("shl", 16).bits_as("float")


def _to_bfloat(value: Vec) -> Vec:
    """To the nearest, ties to even. The instruction for this would flush subnormal numbers."""
    bits = value.bits_as("i32")
    upper = (bits + bits.binary("lshr", 16).binary("and", 1) + 0x7FFF).binary("lshr", 16)
    return value.compare("eq", value).select(upper, 0x7FC0).resize("i16")


def _capped(value: Vec, high: int) -> Vec:
    """Positive floats are in the order of their bits, and more units can compare integers."""
    if high < 0:
        return value.at_most(high)
    return value.bits_as("i32").at_most(value.like(high).bits_as("i32")).bits_as("float")


def _plus(value: Vec, amount: int) -> Vec:
    return value + _wrapped(amount, value.element) if amount else value


def _wrapped(number: int, element: str) -> int:
    half = 1 << int(element[1:]) - 1
    return (number + half) % (2 * half) - half


def _value_element(type: str) -> str:
    return "i1" if type == "bool" else ELEMENTS[type]


def _operate(node: Expr, args: Sequence[Vec]) -> Vec:
    first, *others = args
    if node.op in _OPERATIONS:
        return _OPERATIONS[node.op](*args)
    if node.op in _INSTRUCTIONS:
        return first.binary(node.op, *others)
    if node.op == "round":
        low, high = node.detail
        capped = _capped(first, high)
        floored = (
            capped.at_least(low) if low else capped.bits_as("i32").at_least(0).bits_as("float")
        )
        return floored.intrinsic("rint")
    if node.op == "sign_bit":
        return first.bits_as("i32").compare("slt", 0)
    if node.op == "lrint":
        return first.to_nearest_integer()
    if node.op == "bits":
        return first.bits_as(ELEMENTS[node.type])
    if node.op == "cast":
        return _cast(first, _value_element(node.type))
    if node.type == "bool":
        return first.compare(node.op, *others)
    return first.intrinsic(node.op, *others)


def _cast(value: Vec, element: str) -> Vec:
    if element == "i1":
        return value.compare("ne", 0)
    if value.element == "i1":
        return value.select(value.code.constant(1, element, value.lanes), 0)
    if value.element == "float":
        top = 2 ** (int(element[1:]) - 1)
        inside = value.at_least(-top).cast("fptosi", element)
        return value.compare("slt", top).select(inside, top - 1)  # NaN too, as in LiteRT
    return value.cast("sitofp", "float") if element == "float" else value.resize(element)
