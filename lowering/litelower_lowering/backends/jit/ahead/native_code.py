"""What the glue needs beyond a kernel's IR: C signatures, calls with results, and records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from litelower_lowering.backends.jit.codegen.ir import Function, Index, Module, Vec

# What every processor of the architecture has. The kernels' own features must not leak in.
_BASELINES = {"x86_64": ("x86-64", "+sse2,+xsave"), "aarch64": ("generic", "+neon")}


class GlueModule(Module):
    def __init__(self, architecture: str) -> None:
        super().__init__(128)
        self.architecture = architecture
        self.signatures: dict[str, str] = {}  # of the functions that it calls and does not define
        self.defined: set[str] = set()

    def __str__(self) -> str:
        cpu, features = _BASELINES[self.architecture]
        baseline = f'nounwind "target-cpu"="{cpu}" "target-features"="{features}"'
        outside = (line for name, line in self.signatures.items() if name not in self.defined)
        return "\n".join([super().__str__(), *outside, f"attributes #1 = {{ {baseline} }}"])


class GlueFunction(Function):
    module: GlueModule

    def __init__(
        self, module: GlueModule, name: str, *parameters: str, returns: str = "void"
    ) -> None:
        super().__init__(module, name)
        module.defined.add(name)
        self.parameters = [Vec(self, f"%p{i}", kind) for i, kind in enumerate(parameters)]
        self._lines[0] = f"define {returns} @{name}({', '.join(map(str, self.parameters))}) #1 {{"

    def number(self, value: int, element: str = "i64") -> Vec:
        return self.constant(value, element)

    def symbol(self, name: str) -> Vec:
        return Vec(self, name if name == "null" else f"@{name}", "ptr")

    def invoke(self, name: str, *arguments: Vec, returns: str = "void", fixed: int = 0) -> Vec:
        """Call a function. It is variadic if only the first `fixed` arguments are declared."""
        types = [argument.type for argument in arguments]
        declared = ", ".join([*types[:fixed], "..."] if fixed else types)
        self.module.signatures[name] = f"declare {returns} @{name}({declared})"
        text = f"call {returns} ({declared}) @{name}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.effect(text, returns)
        self._lines.append(text)
        return self.symbol("null")

    def after(self, base: Vec, nbytes: Vec | int) -> Vec:
        return self.address(base, Index(nbytes) if isinstance(nbytes, Vec) else Index(None, nbytes))

    def read(self, base: Vec, position: Vec | int = 0, element: str = "i64") -> Vec:
        """One of the 64-bit words at `base`."""
        return self.load(self.after(base, position * 8), element, changes=True)

    @contextmanager
    def count_to(self, count: Vec) -> Iterator[Vec]:
        with self.when(count.compare("sgt", 0)), self.loop(0, count) as loop:
            yield loop.index.value(self)

    def variable(self, initial: Vec | int) -> Record:
        """A word on the stack, as the field `value`, for what loops and branches change."""
        record = Record(self, _Variable, self.reserve(8))
        record["value"] = initial
        return record


class _Variable(NamedTuple):
    value: int


class Record:
    """One of `records` in memory."""

    def __init__(self, code: GlueFunction, kind: Any, start: Vec) -> None:
        self.code, self.start = code, start
        self._fields: Sequence[str] = kind._fields

    def __getitem__(self, field: str) -> Vec:
        return self.code.read(self.place(field))

    def __setitem__(self, field: str, value: Vec | int) -> None:
        self.code.store(self.place(field), self.code.number(0).like(value))

    def pointer(self, field: str) -> Vec:
        return self.code.read(self.place(field), 0, "ptr")

    def place(self, field: str) -> Vec:
        return self.code.after(self.start, 8 * self._fields.index(field))

    def item(self, field: str, kind: Any, position: Vec) -> Record:
        offset = position * (8 * len(kind._fields)) + 8
        return Record(self.code, kind, self.code.after(self.pointer(field), offset))

    @contextmanager
    def each(self, field: str, kind: Any) -> Iterator[tuple[Vec, Record]]:
        """Loop over the records of a list, with their positions."""
        with self.code.count_to(self.code.read(self.pointer(field))) as position:
            yield position, self.item(field, kind, position)


def is_set(value: Vec) -> Vec:
    return value.compare("ne", _zero(value))


def is_unset(value: Vec) -> Vec:
    return value.compare("eq", _zero(value))


def _zero(value: Vec) -> Vec:
    return Vec(value.code, "zeroinitializer", value.element)
