"""Compile a model ahead of time, into an object file and a C header."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from litelower.planning.log import log
from litelower.planning.plan import NOT_DELEGATED, InputShapes, Plan, input_names, resolve_shapes
from litelower.runtime.executor import Executor
from litelower.tools.compile.header import BANNER, C_TYPES, header_text
from litelower.tools.compile.names import prefix_for, run_functions
from litelower.tools.signatures import as_main, subgraph_of
from litelower_lowering.backends.jit import JitBackend
from litelower_lowering.backends.jit.ahead.layout import Callee, Layout
from litelower_lowering.backends.jit.ahead.objects import SYSTEMS, object_file, target_for
from litelower_lowering.execution.programs import Partition
from litelower_lowering.ir.limits import LIMIT_EXCEEDED
from litelower_lowering.ir.steps import Graph
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Diagnostic, ModelError, brackets, printable
from litelower_models.files import refuse_to_overwrite, write_atomically
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Model, Shape

_HOW_TO_COMPILE = (
    "an object file holds only what jit takes: cut this node off the model, or restate it with "
    "the operators that `litelower ops` lists for jit"
)
_HOW_TO_CHOOSE = "--signature compiles one signature and leaves out the others"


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
    signature: str | None = None,
) -> ObjectFile:
    """Write `output` and a header beside it. Raises ModelError unless jit takes every node.

    A `signature` is compiled alone, as the main graph. The key `signature/input` in `input_shapes`
    names an input of any signature.
    """
    path, backend = Path(output), JitBackend()
    if path.suffix != ".o":
        raise ValueError(f"the output is an object file, so name it like net.o, not {path}")
    if system not in SYSTEMS:
        raise ValueError(f"the system is {' or '.join(SYSTEMS)}, not {system!r}")
    backend.target = target = target_for(cpu)
    parsed, header, prefix = read_model(model), path.with_suffix(".h"), prefix_for(path.stem)
    sources = [model] if isinstance(model, str | os.PathLike) else []
    _check_destination(path, header, [*sources, *parsed.weight_files])

    parsed = as_main(parsed, signature)
    plan = Plan(parsed, [backend], _resizes(parsed, input_shapes), fallback=False)
    if errors := _errors(plan):
        raise ModelError(errors)
    _warn_of_open_sizes(plan)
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


def _resizes(model: Model, shapes: InputShapes | None) -> dict[int, dict[int, Shape]]:
    if not isinstance(shapes, Mapping):
        return {0: dict(resolve_shapes(model, shapes)[0])}
    resizes: dict[int, dict[int, Shape]] = {}
    for name, shape in shapes.items():
        key = None
        if isinstance(name, str) and name not in input_names(model):
            key = next((s.key for s in model.signatures if name.startswith(f"{s.key}/")), None)
            name = name if key is None else name.removeprefix(f"{key}/")
        subgraph = subgraph_of(model, key)
        own: dict[Any, Any] = {name: shape}
        resizes.setdefault(subgraph, {}).update(resolve_shapes(model, own, subgraph)[subgraph])
    return resizes


def _warn_of_open_sizes(plan: Plan) -> None:
    """A file declares 1 for an open size, which suits a batch but seldom a length or a height."""
    for subgraph, graph in plan.entries.items():
        names = {index: name for name, index in input_names(plan.model, subgraph).items()}
        owner = next((f"{s.key}/" for s in plan.model.signatures if s.subgraph == subgraph), "")
        for value in graph.inputs:
            is_open = -1 in (value.tensor.shape_signature or ())[1:]
            if is_open and value.index not in plan.resizes.get(subgraph, {}):
                name = (owner if subgraph else "") + names.get(value.index, value.tensor.name)
                log.warning(
                    'the input "%s" has open sizes, and is compiled as %s; --input-shape sets them',
                    printable(name),
                    brackets(value.shape),
                )


def _errors(plan: Plan) -> list[Diagnostic]:
    errors = [error for entry in plan.entries for error in plan.errors(entry)]
    has_sound_entry = not all(map(plan.errors, plan.entries))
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

    def with_fix(error: Diagnostic) -> Diagnostic:
        fixes = [_HOW_TO_COMPILE if error.code == NOT_DELEGATED.name else error.fix]
        fixes += [_HOW_TO_CHOOSE] if has_sound_entry and len(plan.entries) > 1 else []
        return replace(error, fix=". Or ".join(filter(None, fixes)) or error.fix)

    return list(map(with_fix, dict.fromkeys(errors)))


def _callee(plan: Plan, graph: Graph) -> Callee:
    (partition,) = [s.partition for s in plan.graphs[graph].stages] or [Partition((), (), (), ())]
    return Callee(graph, partition)


def _initial_state(plan: Plan) -> Runtime:
    """Initialisers run now, on this machine, and the object file has what they leave."""
    if not plan.initialisers:
        return Runtime()
    return Executor(Plan(plan.model, ["jit", "numpy"], plan.resizes)).runtime
