"""Resource variables: state that a handle names, shared by every subgraph and signature."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from litelower_lowering.analysis.cautions import how_to_assign
from litelower_lowering.analysis.walk import is_declared
from litelower_lowering.ir.definition import Kernel, Op, Operand, Result, operator
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ir.variables import Access, Variable, resource_key
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code, Fault
from litelower_models.graph import Array

VARIABLE_ACCESS = Code(
    "variable-access",
    "error",
    "A resource variable is named by a handle with one element. It is assigned before it is read, "
    "usually by a CALL_ONCE node, and it is read as the type that it was given.",
)

_HANDLE_TYPES = ("resource", "int32")
_HANDLE = Operand("handle", _HANDLE_TYPES)


@operator("VAR_HANDLE", options="VarHandleOptions", options_required=True)
@dataclass(frozen=True)
class VarHandle(Op):
    """It always folds, to the variable's number."""

    number: int
    name: str

    @classmethod
    def parse(cls, step: Step) -> Self:
        container, name = step.options["container"] or "", step.options["shared_name"] or ""
        return cls(step.analysis.variables.handle(container, name), name)

    def infer(self, step: Step) -> Sequence[Result]:
        output = step.output
        handle_type = output.type if output.type in _HANDLE_TYPES else "resource"
        return [Result(output.shape if output.size == 1 else (), handle_type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        return lambda: np.full(step.output.shape, self.number, np.int32)

    def describe(self) -> str:
        return f'the variable "{self.name}"'


@dataclass(frozen=True)
class VariableAccess(Access):
    """Unless the variable `is_initialised`, a read checks `Runtime.is_set`, and a write sets it."""

    @classmethod
    def _of(cls, step: Step, content: Value, *, is_sized: bool) -> Self:
        handle, variables = step.input(), step.analysis.variables
        if not handle.dynamic and handle.size != 1:
            message = f"the handle, {handle}, must have one element"
            raise Fault(VARIABLE_ACCESS, message, tensor=handle.index)
        if not handle.is_constant:
            step.state += (resource_key(None), *variables.by_key)
            return cls(None)
        variable = variables.find(resource_key(handle.ints()[0]), content, is_sized=is_sized)
        step.state += (variable.key,)
        return cls(variable)

    @property
    def static(self) -> Variable | None:
        """The variable, if it is known and is one array for the model's whole life."""
        return self.variable if self.variable and self.variable.shape is not None else None


@operator("READ_VARIABLE", _HANDLE, stateful=True, takes_dynamic=True)
@dataclass(frozen=True)
class ReadVariable(VariableAccess):
    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls._of(step, step.output, is_sized=is_declared(step.output))

    def infer(self, step: Step) -> Sequence[Result]:
        if self.static is None:
            step.output.dynamic = f"what was assigned to the variable that node {step.index} reads"
            return [Result(None, step.output.type)]
        step.output.resized |= self.static.resized
        return [Result(self.static.shape, self.static.type)]

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        if self.static:
            runtime.variable(self.static)
        is_checked = not (self.variable and self.variable.is_initialised)

        def read(handle: Array) -> Array:
            key = _key(handle)
            if is_checked and not runtime.is_set(key):
                signatures = step.analysis.model.signatures
                own = frozenset(s.key for s in signatures if s.subgraph == step.subgraph)
                fix = how_to_assign(self.variable, own)
                raise Fault(VARIABLE_ACCESS, "it reads a variable that was never assigned", fix=fix)
            content = runtime.state[key]
            if content.dtype != step.output.dtype:
                message = f"it reads {step.output.type} from a variable that holds {content.dtype}"
                raise Fault(VARIABLE_ACCESS, message)
            return content.copy()

        return read


@operator(
    "ASSIGN_VARIABLE", _HANDLE, Operand("value", None), outputs=0, stateful=True, takes_dynamic=True
)
@dataclass(frozen=True)
class AssignVariable(VariableAccess):
    is_write = True

    @classmethod
    def parse(cls, step: Step) -> Self:
        return cls._of(step, step.input(1), is_sized=not step.input(1).dynamic)

    def infer(self, step: Step) -> Sequence[Result]:
        return []

    def kernel(self, step: Step, runtime: Runtime) -> Kernel:
        array = runtime.variable(self.static) if self.static else None

        def assign(handle: Array, content: Array) -> Sequence[Array]:
            key = _key(handle)
            if array is None:
                runtime.state[key] = content.copy()
            else:
                array[...] = content
            runtime.is_set(key).fill(True)
            return ()

        return assign


def _key(handle: Array) -> Hashable:
    if handle.size != 1:
        raise Fault(VARIABLE_ACCESS, f"the handle has {handle.size} elements, but must have one")
    return resource_key(handle.item())
