"""Compile a model ahead of time, into an object file and a C header."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass, replace
from pathlib import Path

from litelower.planning.plan import NOT_DELEGATED, InputShapes, Plan, resolve_shapes
from litelower.runtime.executor import Executor
from litelower.tools.compile.header import BANNER, C_TYPES, header_text
from litelower.tools.compile.names import prefix_for, run_functions
from litelower_lowering.backends.jit import JitBackend
from litelower_lowering.backends.jit.ahead.layout import Callee, Layout
from litelower_lowering.backends.jit.ahead.objects import SYSTEMS, object_file, target_for
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.limits import LIMIT_EXCEEDED
from litelower_lowering.ir.steps import Graph
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Diagnostic, ModelError
from litelower_models.files import refuse_to_overwrite, write_atomically
from litelower_models.format.reader import ModelSource, read_model

_HOW_TO_COMPILE = (
    "an object file holds only what jit takes: cut this node off the model, or restate it with "
    "the operators that `litelower ops` lists for jit"
)


@dataclass(frozen=True)
class ObjectFile:
    """What `compile` wrote."""

    path: Path
    header: Path
    prefix: str  # of every name in the two
    architecture: str
    cpu: str
    system: str
    functions: dict[str, str | None]  # those that run the model, each with its signature's key
    nbytes: int
    handle_bytes: int  # what `create` allocates for one thread


def compile(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    cpu: str | None = None,
    system: str = "linux",
    input_shapes: InputShapes | None = None,
) -> ObjectFile:
    """Write `output` and a header beside it. Raises ModelError unless jit takes every node."""
    path, backend = Path(output), JitBackend()
    if path.suffix != ".o":
        raise ValueError(f"the output is an object file, so name it like net.o, not {path}")
    if system not in SYSTEMS:
        raise ValueError(f"the system is {' or '.join(SYSTEMS)}, not {system!r}")
    backend.target = target = target_for(cpu)
    parsed, header, prefix = read_model(model), path.with_suffix(".h"), prefix_for(path.stem)
    sources = [model] if isinstance(model, str | os.PathLike) else []
    _check_destination(path, header, [*sources, *parsed.weight_files])

    plan = Plan(parsed, [backend], resolve_shapes(parsed, input_shapes), fallback=False)
    if errors := _errors(plan):
        raise ModelError(errors)
    graphs = list(plan.entries.values())
    layout = Layout([_callee(plan, graph) for graph in graphs], target, _initial_state(plan))
    functions = run_functions(prefix, plan)
    runs = {function.name: graphs.index(function.graph) for function in functions}
    content = object_file(layout, system, prefix, runs)
    result = ObjectFile(
        path,
        header,
        prefix,
        target.architecture,
        target.name,
        system,
        {function.name: function.key for function in functions},
        len(content),
        layout.variants[0].nbytes,
    )
    text = header_text(prefix, functions, target, system, result.handle_bytes)
    write_atomically(path, content)  # type: ignore[arg-type]
    write_atomically(header, text.encode())
    return result


def _check_destination(path: Path, header: Path, inputs: list[str | os.PathLike[str]]) -> None:
    """Refuse before the work, and before one of the two is written without the other."""
    for each in (path, header):
        refuse_to_overwrite(each, inputs)
        if each.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(each))
        if each.exists() and not os.access(each, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(each))
    path.parent.stat()
    if header.is_file() and header.stat().st_size and BANNER.encode() not in header.read_bytes():
        raise FileExistsError(f"{header} was not written by litelower; choose another name")


def _errors(plan: Plan) -> list[Diagnostic]:
    errors = [*plan.diagnostics, *(error for entry in plan.entries for error in plan.errors(entry))]
    errors = errors or [
        replace(
            LIMIT_EXCEEDED(f"{value} is an input or output, and C has no array for it"),
            subgraph=graph.index,
            tensor=value.index,
        )
        for graph in plan.entries.values()
        for value in (*graph.inputs, *graph.outputs)
        if value.dtype.name not in C_TYPES or value.type == "resource" or value.dynamic
    ]
    return [
        replace(error, fix=_HOW_TO_COMPILE) if error.code == NOT_DELEGATED.name else error
        for error in dict.fromkeys(errors)
    ]


def _callee(plan: Plan, graph: Graph) -> Callee:
    (partition,) = [s.partition for s in plan.graphs[graph].stages] or [Partition((), (), (), ())]
    return Callee(graph, partition)


def _initial_state(plan: Plan) -> Runtime:
    """Initialisers run now, on this machine, and the object file has what they leave."""
    if not plan.initialisers:
        return Runtime()
    return Executor(Plan(plan.model, ["jit", "numpy"], plan.resizes)).runtime
