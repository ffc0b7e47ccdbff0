"""Check one node against its definition, and its inferred outputs against the declared ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litelower_lowering.analysis import option_fields
from litelower_lowering.ir import limits
from litelower_lowering.ir.definition import COMMON, Operand, Operator, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value, check_size
from litelower_models.diagnostics import Code, Diagnostic, Fault, brackets
from litelower_models.format import schema
from litelower_models.graph import Shape, fits

OPERAND_COUNT = Code(
    "operand-count",
    "error",
    "The node has more or fewer inputs or outputs than its operator takes, or leaves out one "
    "that is required.",
)
OPERAND_TYPE = Code(
    "operand-type",
    "error",
    "An input has a type that the operator does not take, or that differs from an input which it "
    "must match.",
)
OPERAND_RANK = Code("operand-rank", "error", "An input has a rank that the operator does not take.")
OPTIONS_TABLE = Code(
    "options-table",
    "error",
    "The node's options are missing, unreadable, or the table of another operator. LiteRT would "
    "go on with zeros in every field.",
)
OPTION_ENUM = Code(
    "option-enum", "error", "An option holds a number that its enum in the schema does not define."
)
OUTPUT_TYPE = Code(
    "output-type", "error", "An output is declared with another type than the operator produces."
)
OUTPUT_SHAPE = Code(
    "output-shape",
    "error",
    "An output's declared shape is fully static and differs from the one that follows from the "
    "node's inputs and options. One of them is wrong, and nothing tells which. If the node is "
    "right, `litelower convert` declares the inferred shape.",
)
DECLARED_SHAPE_IGNORED = Code(
    "declared-shape-ignored",
    "warning",
    "An output's declared shape differs from the inferred one, in a way that converters are known "
    "to get wrong: fixed sizes beside open ones, a custom operator's output, or an ARG_MAX or "
    "ARG_MIN with its axis kept. The inferred shape is used.",
)
UNSUPPORTED_TYPE = Code(
    "unsupported-type",
    "note",
    "litelower does not implement the operator for this rarely used type, so the node is left to "
    "LiteRT's own kernel.",
)
UNREAD_OPTION = Code(
    "unread-option",
    "note",
    "The node sets an option that litelower does not implement and that may change its result, so "
    "it is left to LiteRT's own kernel.",
)


def check_signature(step: Step, definition: Operator) -> None:
    """Everything that can be checked without shapes: counts, types and the options table."""
    _without_follow_on_faults(step, lambda: _check_signature(step, definition))


def resolve(step: Step) -> None:
    """Parse a node and size its outputs."""
    with np.errstate(all="ignore"):  # a corrupt scale may overflow, and the library prints nothing
        _without_follow_on_faults(step, lambda: _resolve(step))


def _without_follow_on_faults(step: Step, check: Callable[[], None]) -> None:
    """Run `check`, but do not blame this node for what an earlier one was already blamed for.

    Say a pool gives [1,56,56,64] in a tensor that is declared [1,56,51,64]. That is the pool's
    error, and nothing tells which shape is right. A node that reads the tensor is therefore at
    fault only if it fits neither. Its error is then the one about the declared shape.
    """
    try:
        check()
    except Fault:
        if not _adopt_inferred_inputs(step, check):
            raise


def _adopt_inferred_inputs(step: Step, check: Callable[[], None]) -> bool:
    """Give the disputed inputs their inferred shapes and types, if `check` passes with those."""
    assert step.definition is not None
    inferred = {value: value.inferred for value in step.operands if value.inferred}
    if not inferred:
        return False
    before = [(v, v.shape, v.type, v.inferred) for v in (*inferred, *step.outputs)]
    for value, (shape, tensor_type) in inferred.items():
        value.shape, value.type = shape, tensor_type
    try:
        _check_signature(step, step.definition)
        check()
    except Fault:
        for value, shape, tensor_type, alternative in before:
            value.shape, value.type, value.inferred = shape, tensor_type, alternative
        return False
    return True


def _check_signature(step: Step, definition: Operator) -> None:
    operands = definition.operands
    fewest = max((i + 1 for i, operand in enumerate(operands) if not operand.optional), default=0)
    is_open = bool(operands) and operands[-1].repeated
    if len(step.inputs) < fewest or (len(step.inputs) > len(operands) and not is_open):
        expected = f"{fewest} to {len(operands)}" if fewest < len(operands) else f"{fewest}"
        expected = f"at least {fewest}" if is_open else expected
        raise Fault(OPERAND_COUNT, f"it takes {expected} inputs, but has {len(step.inputs)}")
    if definition.outputs not in (None, len(step.outputs)):
        message = f"it gives {definition.outputs} outputs, but has {len(step.outputs)}"
        raise Fault(OPERAND_COUNT, message)
    step.inputs += (None,) * (len(operands) - is_open - len(step.inputs))
    for position, (operand, value) in enumerate(paired(step)):
        if value is not None:
            _check_type(step, operand, value)
        elif not operand.optional or operand.repeated:
            raise Fault(OPERAND_COUNT, f"input {position}, the {operand.name}, is left out")
    step.options = _options(step, definition)
    if step.node.options and (fields := option_fields.unread(step.node.options)):
        message = f"it sets {' and '.join(fields)}, which litelower does not implement"
        leave_to_host(step, UNREAD_OPTION(message))


def leave_to_host(step: Step, reason: Diagnostic) -> None:
    """For a node that is beyond its definition. Only the first reason is told."""
    if step.verdict != "foreign":
        step.report(reason)
    step.verdict = "foreign"


def _resolve(step: Step) -> None:
    assert step.definition is not None
    for operand, value in paired(step):
        if operand.rank is not None and value is not None and not value.dynamic:
            _check_rank(operand, value)
    step.op = step.definition.op.parse(step)
    results = step.op.infer(step)
    if len(results) != len(step.outputs):
        raise Fault(OPERAND_COUNT, f"it gives {len(results)} outputs, but has {len(step.outputs)}")
    pairs = list(zip(step.outputs, results, strict=True))
    try:
        for output, result in pairs:
            _check_result(step, output, result)
    except Fault as fault:
        if fault.diagnostic.code != limits.LIMIT_EXCEEDED.name:
            for output, result in pairs:
                shape = output.shape if result.shape is None else result.shape
                output.inferred = (shape, result.type)
        raise


def paired(step: Step) -> list[tuple[Operand, Value | None]]:
    """Each input with the operand that it fills."""
    assert step.definition is not None
    operands = list(step.definition.operands)
    for position, operand in enumerate(operands):
        if operand.static_if and len(step.inputs) >= len(operands) and operand.static_if(step):
            operands[position] = replace(operand, static=True)
    operands += operands[-1:] * (len(step.inputs) - len(operands))
    return list(zip(operands, step.inputs, strict=False))


def _check_type(step: Step, operand: Operand, value: Value) -> None:
    model = None if operand.like is None else step.inputs[operand.like]
    if model is not None and model is not value:
        if value.type != model.type:
            message = f"the {operand.name}, {value}, must have the type of {model}"
            raise Fault(OPERAND_TYPE, message, tensor=value.index)
    elif operand.types is not None and value.type not in operand.types:
        message = f"the {operand.name} is {value}, but must be {_either(list(operand.types))}"
        if value.type in COMMON or operand.static:
            raise Fault(OPERAND_TYPE, message, tensor=value.index)
        leave_to_host(step, UNSUPPORTED_TYPE(message + " to be delegated", tensor=value.index))


def _check_rank(operand: Operand, value: Value) -> None:
    assert operand.rank is not None
    ranks = [operand.rank] if isinstance(operand.rank, int) else list(operand.rank)
    if value.rank not in ranks:
        wanted = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 3 else _either(ranks)
        message = f"the {operand.name}, {value}, has rank {value.rank}, but must have rank {wanted}"
        raise Fault(OPERAND_RANK, message, tensor=value.index)


def _either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def _options(step: Step, definition: Operator) -> Mapping[str, Any]:
    table, options = definition.options, step.node.options
    # Old converters attach the wrong table to operators that have no fields to read.
    if table is None or not option_fields.defaults(table):
        return {}
    if options is None and not definition.options_required:
        return option_fields.defaults(table)
    if options is None or options.table != table:
        message = f"it needs {table}, but has {options.table if options else 'no options'}"
        raise Fault(OPTIONS_TABLE, message, fix="convert the model again")
    for field, value in options.fields.items():
        enum = schema.field_enum(table, field)
        if enum is not None and value not in (names := schema.enum_names(enum)):
            known = _either([f"{number} ({name})" for number, name in names.items()][:8])
            raise Fault(OPTION_ENUM, f"the option {field} is {value}, but must be {known}")
    return options.fields


def _check_result(step: Step, output: Value, result: Result) -> None:
    if result.type != output.type:
        message = f"output tensor {output.index} is declared {output.type}, but the node gives "
        message += result.type
        raise Fault(OUTPUT_TYPE, message, tensor=output.index)
    if result.shape is None:
        output.dynamic = output.dynamic or f"the data that reaches node {step.index} {step.name}"
        return
    declared = output.shape
    is_unranked = not declared and not output.tensor.has_rank
    if result.shape != declared and not output.resized and not is_unranked:
        _dispute_shape(step, output, result.shape)
    output.shape = result.shape
    try:
        check_size(output)
    except Fault as fault:
        output.shape = declared
        fault.prefix(f"output tensor {output.index} ", output.index)
        raise


def _dispute_shape(step: Step, output: Value, inferred: Shape) -> None:
    """Raise where the declaration binds, and warn where it is a hint that is wrong."""
    assert step.op is not None
    signature = output.tensor.shape_signature or ()
    if -1 in signature:
        if not fits(inferred, signature):
            message = _mismatch(step, output, signature, inferred)
            step.report(DECLARED_SHAPE_IGNORED(message, tensor=output.index))
        return
    message = _mismatch(step, output, output.shape, inferred)
    if not step.node.is_custom and not step.op.is_old_declaration(step):
        fix = "if the node is right, `litelower convert` repairs the declared shape"
        raise Fault(OUTPUT_SHAPE, message, tensor=output.index, fix=fix)
    step.report(DECLARED_SHAPE_IGNORED(message, tensor=output.index))
    output.resized = True  # later nodes were declared to fit the wrong shape


def _mismatch(step: Step, output: Value, declared: Shape, inferred: Shape) -> str:
    assert step.op is not None
    data = [value for operand, value in paired(step) if value is not None and not operand.static]
    over = " and ".join(brackets(value.shape) for value in data[:2])
    cause = (step.op.describe() or step.name) + (f" over {over}" if over else "")
    return (
        f"output tensor {output.index} is declared {brackets(declared)}, but {cause} "
        f"gives {brackets(inferred)}"
    )
