"""Warnings about well-formed nodes that will not do what their author meant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from litelower_lowering.ir.steps import Graph, Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ir.variables import Access, Variable
from litelower_models.diagnostics import Code
from litelower_models.format.storage import integer_range
from litelower_models.graph import Model

VARIABLE_UNSET = Code(
    "variable-unset",
    "warning",
    "The node reads a resource variable or a hash table that no node can have filled by then, so "
    "a call that reaches it fails.",
)
PRECISION_LOST = Code(
    "precision-lost",
    "warning",
    "A quantized tensor is joined with one of a far wider range, under that one's scale, which "
    "leaves it few distinct values. A detector's scores beside its boxes in pixels all become 0.",
)

_FEWEST_STEPS = 8
_JOINS = ("CONCATENATION", "PACK")
# They keep their first input's real values, whatever scale they store them under.
_CARRIERS = frozenset(
    {"QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "STRIDED_SLICE"}
    | {"SLICE", "GATHER"}
)


def check_variables(model: Model, entries: Mapping[int, Graph]) -> None:
    """Warn of reads that come before every assignment, and note who assigns each variable."""
    writers: defaultdict[Hashable, set[int]] = defaultdict(set)
    for index, entry in entries.items():
        for step in entry.all_steps():
            if isinstance(op := step.op, Access) and op.is_write and op.variable:
                writers[op.variable.key].add(index)
                op.variable.signatures |= {s.key for s in model.signatures if s.subgraph == index}
    for index, entry in entries.items():
        others = {key for key, found in writers.items() if found - {index}}
        _check_reads(entry, others, set(writers), is_certain=True)


def _check_reads(
    graph: Graph, assigned: set[Hashable], ever_assigned: set[Hashable], *, is_certain: bool
) -> None:
    """A read in a branch or a loop may be skipped until a later node has assigned its variable."""
    for step in graph.steps:
        for body in step.bodies:
            always_runs = is_certain and step.name not in ("IF", "WHILE")
            _check_reads(body, assigned, ever_assigned, is_certain=always_runs)
        if not isinstance(op := step.op, Access) or (variable := op.variable) is None:
            continue
        if op.is_write:
            assigned.add(variable.key)
        elif variable.key not in (assigned if is_certain else ever_assigned):
            name = step.analysis.variables.name_of(variable.key)
            is_late = variable.key in ever_assigned
            why = "only later nodes assign" if is_late else "no node assigns"
            message = f'it reads the variable "{name}", which {why}'
            step.report(VARIABLE_UNSET(message, fix=how_to_assign(None)))


def check_tables(entries: Mapping[int, Graph]) -> None:
    """Warn of lookups in a table that nothing is imported into."""
    steps = [
        step
        for entry in entries.values()
        for step in entry.all_steps()
        if step.name in ("HASHTABLE_IMPORT", "HASHTABLE_FIND") and step.op
    ]
    if not all(step.input().is_constant for step in steps):
        return  # a handle that is chosen at run time may name any table
    filled = {step.input().ints() for step in steps if step.name == "HASHTABLE_IMPORT"}
    for step in steps:
        if (table := step.input().ints()) not in filled:
            message = f"it reads hash table {table[0]}, which no node fills"
            fix = "convert the model again from a SavedModel, which keeps the table's initialiser"
            step.report(VARIABLE_UNSET(message, fix=fix))


def how_to_assign(variable: Variable | None, reader: frozenset[str] = frozenset()) -> str:
    """The fix for a read that comes too soon. `reader` has the signatures of that node."""
    if variable and (others := sorted(variable.signatures - reader)):
        return "first call the signature " + " or ".join(f'"{key}"' for key in others)
    return (
        "give the variable an initial value, and convert the model again from a SavedModel, which "
        "stores that value in a CALL_ONCE node"
    )


def check_joins(graph: Graph) -> None:
    joins = [s for s in graph.steps if s.name in _JOINS and s.op and s.output.quant]
    producers = {value: step for step in graph.steps for value in step.outputs} if joins else {}
    narrowest: dict[Value, Value] = {}  # the finest tensor whose real values each one carries
    for step in graph.steps if joins else ():
        if step.name in _CARRIERS and step.op:
            earlier = narrowest.get(step.input(), step.input())
            narrowest[step.output] = min(earlier, step.output, key=_span)
    for step in joins:
        assert step.output.quant is not None
        scale = step.output.quant.scale
        for part in step.operands:
            origin = narrowest.get(part, part)
            if not origin.is_constant and part.size and _span(origin) < _FEWEST_STEPS * scale:
                _report_loss(step, origin, producers.get(origin), scale)


def _span(value: Value) -> float:
    """The width of the real values that a tensor can hold."""
    if value.quant is None or value.quant.scales.size != 1 or not value.quant.scale:
        return float("inf")
    low, high = integer_range(value.type)
    return (high - low) * value.quant.scale


def _report_loss(step: Step, origin: Value, producer: Step | None, scale: float) -> None:
    assert origin.quant is not None
    quant = origin.quant
    low, high = ((end - quant.zero_point) * quant.scale for end in integer_range(origin.type))
    levels = round(high / scale) - round(low / scale) + 1
    outcome = "they all round to 0" if levels == 1 else f"they keep only {levels} distinct values"
    source = f"node {producer.index} {producer.name}" if producer else f"tensor {origin.index}"
    message = (
        f"{source} gives values from {low:.2g} to {high:.2g}, but they are joined with wider ones "
        f"under the scale {scale:.3g}, so {outcome}"
    )
    fix = (
        "bring the parts to one range before joining them (divide boxes by the picture's size), "
        "or make them separate outputs; then quantize the model again"
    )
    step.report(PRECISION_LOST(message, tensor=origin.index, fix=fix))
