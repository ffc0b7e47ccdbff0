"""Lookups by key: in a hash table that is filled once, or in sorted tensors.

A table's contents are in the runtime's state, so that they outlast a resize and go into a pickle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from litelower_lowering.analysis.validation import OPERAND_TYPE
from litelower_lowering.ir.definition import ANY, Kernel, Op, Operand, Result, at_least, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ir.variables import TABLES
from litelower_lowering.ops.common.checks import OPERAND_SHAPE, expect_shape
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code, Fault, brackets
from litelower_models.graph import Array

TABLE_ACCESS = Code(
    "table-access",
    "error",
    "A hash table maps strings to int64 or the reverse. It is filled before it is read, usually "
    "under a CALL_ONCE node, and it is read with the types that it was given.",
)

_HANDLE = Operand("handle", ("resource",))
_KEYS = Operand("keys", None)


@operator("HASHTABLE", options="HashtableOptions", options_required=True)
@dataclass(frozen=True)
class Table(Op):
    """Its handle is the table's number."""

    number: int

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls(step.options["table_id"])

    def infer(self, step: Step) -> Sequence[Result]:
        return [Result(step.output.shape if step.output.size == 1 else (1,), "resource")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda: np.full(step.output.shape, self.number, np.int32)

    def describe(self) -> str:
        return f"table {self.number}"


class TableAccess(Op):
    @classmethod
    def parse(cls, step: Step) -> Self:
        handle, *pair = step.operands
        step.state += (TABLES,)
        if not handle.dynamic and handle.size != 1:
            message = f"the handle, {handle}, must have one element"
            raise Fault(TABLE_ACCESS, message, tensor=handle.index)
        if pair and {value.type for value in pair} != {"string", "int64"}:
            message = f"it maps {pair[0]} to {pair[1]}, but one must be string and the other int64"
            raise Fault(OPERAND_TYPE, message, tensor=pair[0].index)
        return cls()


@operator(
    "HASHTABLE_IMPORT",
    _HANDLE,
    _KEYS,
    Operand("values", None),
    outputs=0,
    stateful=True,
    takes_dynamic=True,
)
class TableImport(TableAccess):
    """As in LiteRT, only the first import counts, and the first of two equal keys."""

    def infer(self, step: Step) -> Sequence[Result]:
        _, keys, values = step.operands
        if not keys.dynamic and not values.dynamic:
            expect_shape(values, "values", keys.shape, "to match the keys")
        return []

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        def fill(handle: Array, keys: Array, values: Array) -> Sequence[Array]:
            if keys.shape != values.shape:
                message = f"it has {brackets(keys.shape)} keys, but {brackets(values.shape)} values"
                raise Fault(OPERAND_SHAPE, message)
            if not (is_filled := runtime.is_set(("table", table := _number(handle)))):
                runtime.state["keys", table] = keys.copy()
                runtime.state["values", table] = values.copy()
                is_filled.fill(True)
            return ()

        return fill


@operator(
    "HASHTABLE_FIND", _HANDLE, _KEYS, Operand("default", None), stateful=True, takes_dynamic=True
)
class TableFind(TableAccess):
    def infer(self, step: Step) -> Sequence[Result]:
        _, keys, default = step.operands
        step.output.dynamic = keys.dynamic
        return [Result(None if keys.dynamic else keys.shape, default.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        contents, dtype = _reader(runtime, step.input(1)), step.output.dtype

        def find(handle: Array, keys: Array, default: Array) -> Array:
            if (table := contents(handle)) is None:
                raise Fault(TABLE_ACCESS, "it reads a hash table that nothing was imported into")
            if not default.size:
                raise Fault(TABLE_ACCESS, "its default value is empty")
            missing = default.item(0)
            found = [table.get(key, missing) for key in keys.ravel().tolist()]
            return np.array(found, dtype).reshape(keys.shape)

        return find


@operator("HASHTABLE_SIZE", _HANDLE, stateful=True, takes_dynamic=True)
class TableSize(TableAccess):
    def infer(self, step: Step) -> Sequence[Result]:
        return [Result((1,), "int64")]

    def is_old_declaration(self, step: Step) -> bool:
        """It is a scalar in TensorFlow, and the converter declares it so."""
        return not step.output.shape

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        contents = _reader(runtime, None)
        return lambda handle: np.array([len(contents(handle) or ())], np.int64)


def _number(handle: Array) -> Any:
    if handle.size != 1:
        raise Fault(TABLE_ACCESS, f"the handle has {handle.size} elements, but must have one")
    return handle.item()


def _reader(runtime: Runtime, asked: Value | None) -> Callable[[Array], dict[Any, Any] | None]:
    """Gives a handle's table if it is filled, and indexes it again only after another import."""
    indexed: dict[int, tuple[Array, dict[Any, Any]]] = {}

    def contents(handle: Array) -> dict[Any, Any] | None:
        if not runtime.is_set(("table", table := _number(handle))):
            return None
        keys = runtime.state["keys", table]
        if table not in indexed or indexed[table][0] is not keys:
            if asked and keys.dtype != asked.dtype:
                raise Fault(TABLE_ACCESS, f"it looks up {asked.type} keys in a table of others")
            backwards = (a.ravel().tolist()[::-1] for a in (keys, runtime.state["values", table]))
            indexed[table] = keys, dict(zip(*backwards, strict=True))
        return indexed[table][1]

    return contents


@operator(
    "HASHTABLE_LOOKUP",
    Operand("lookups", ("int32",), rank=1),
    Operand("keys", ("int32",), rank=1),
    Operand("values", (*ANY, "string"), rank=at_least(1)),
    outputs=2,
)
class SortedLookup(Op):
    """The row of each key that is found among the ascending keys, or zeros, and whether it was."""

    def infer(self, step: Step) -> Sequence[Result]:
        lookups, keys, values = step.operands
        expect_shape(keys, "keys", values.shape[:1], "to match the values")
        shape = lookups.shape + values.shape[1:]
        return [Result(shape, values.type), Result(lookups.shape, "uint8")]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        output = step.output

        def run(lookups: Array, keys: Array, values: Array) -> Sequence[Array]:
            rows = np.searchsorted(keys, lookups)
            hits = rows < keys.size
            hits[hits] = keys[rows[hits]] == lookups[hits]
            found = np.full(output.shape, b"" if output.type == "string" else 0, output.dtype)
            found[hits] = values[rows[hits]]
            return found, hits.astype(np.uint8)

        return run
