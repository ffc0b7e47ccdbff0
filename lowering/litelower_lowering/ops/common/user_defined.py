"""Register a user's operator, so that a mistake in its definition gives a diagnostic."""

from __future__ import annotations

import operator as builtin_operators
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import numpy as np

from litelower_lowering.ir import definition
from litelower_lowering.ir.definition import Kernel, Op, Operand, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code, Fault, ModelError, brackets
from litelower_models.format import schema
from litelower_models.graph import Array

CUSTOM_DEFINITION = Code(
    "custom-definition",
    "error",
    "The definition that was registered for a custom operator raised an exception, or its shape "
    "rule or kernel returned something that does not fit the node.",
)

_OpClass = TypeVar("_OpClass", bound=type[Op])


def operator(
    name: str, *operands: Operand, outputs: int | None = 1, stateful: bool = False
) -> Callable[[_OpClass], _OpClass]:
    """Register an `Op` subclass for the custom operator `name`, in place of any earlier one.

    With `outputs=None` the shape rule decides their number. A `stateful` node is never folded.
    """
    if not isinstance(name, str) or not all(isinstance(each, Operand) for each in operands):
        raise TypeError("write @operator(name, Operand(...), ...), with an Operand for each input")
    for operand in operands:
        if isinstance(operand.types, str) or set(operand.types or ()) - set(schema.TYPE_CODES):
            raise ValueError(f"the types of {operand.name} must be a list such as ['float32']")
        if operand.like not in (None, *range(len(operands))):
            raise ValueError(f"{operand.name} is like operand {operand.like}, which does not exist")

    def register(op: _OpClass) -> _OpClass:
        if not (isinstance(op, type) and issubclass(op, Op)) or op.kernel is Op.kernel:
            raise TypeError(f"the definition of {name} must be an Op subclass with a kernel method")
        definition.operators()  # those that ship come first, so that this one replaces them
        guarded = type(op.__name__, (_Guarded,), {"defined_by": op})
        definition.operator(name, *operands, outputs=outputs, custom=True, stateful=stateful)(
            guarded
        )
        return op

    return register


@contextmanager
def _blaming(part: str) -> Iterator[None]:
    try:
        yield
    except (Fault, ModelError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if frame.filename != __file__]
        where = f" at {theirs[0].filename}:{theirs[0].lineno}" if theirs else ""
        message = f"its {part} raised {type(error).__name__}{where}: {error}"
        raise Fault(CUSTOM_DEFINITION, message) from error


def _misfit(part: str, found: object, wanted: str) -> Fault:
    return Fault(CUSTOM_DEFINITION, f"its {part} returned {found}, but must return {wanted}")


@dataclass(frozen=True)
class _Guarded(Op):
    op: Op

    defined_by: ClassVar[type[Op]]

    @classmethod
    def parse(cls, step: Step) -> Self:
        with _blaming("parse method"):
            op: object = cls.defined_by.parse(step)
        if not isinstance(op, Op):
            raise _misfit("parse method", type(op).__name__, "an Op")
        return cls(op)

    def infer(self, step: Step) -> Sequence[Result]:
        with _blaming("shape rule"):
            results: object = self.op.infer(step)
        try:
            return [_plain(*result) for result in results]  # type: ignore[attr-defined]
        except (TypeError, ValueError):
            wanted = "a list with a Result(shape, type) for each output, and no negative size"
            raise _misfit("shape rule", repr(results)[:200], wanted) from None

    def describe(self) -> str:
        try:
            return str(self.op.describe())
        except Exception as error:
            return f"(its describe method raised {type(error).__name__})"

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        try:
            with _blaming("kernel method"):
                kernel = self.op.kernel(step, runtime)
            if not callable(kernel):
                raise _misfit("kernel method", type(kernel).__name__, "a function")
        except Fault as fault:
            raise ModelError([step.locate(fault.diagnostic)]) from fault.__cause__

        def run(*inputs: Array | None) -> Sequence[Array]:
            with _blaming("kernel"):
                results = kernel(*(None if x is None else _read_only(x) for x in inputs))
            return _checked(results if isinstance(results, list | tuple) else [results], step)

        return run


def _plain(shape: Sequence[int] | None, tensor_type: str) -> Result:
    sizes = None if shape is None else tuple(map(builtin_operators.index, shape))
    if not isinstance(tensor_type, str) or min(sizes or [0]) < 0:
        raise ValueError
    return Result(sizes, tensor_type)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _checked(results: Sequence[object], step: Step) -> list[Array]:
    if len(results) != len(step.outputs):
        raise _misfit("kernel", f"{len(results)} results", str(len(step.outputs)))
    arrays = []
    for result, output in zip(results, step.outputs, strict=True):
        wanted = output.type + ("" if output.dynamic else f" {brackets(output.shape)}")
        if not isinstance(result, np.ndarray | np.generic):
            raise _misfit("kernel", type(result).__name__, f"an array of {wanted}")
        if result.dtype != output.dtype or not (output.dynamic or result.shape == output.shape):
            raise _misfit("kernel", f"{result.dtype} {brackets(result.shape)}", wanted)
        arrays.append(np.array(result))  # a copy, as the kernel may use its buffer again
    return arrays
