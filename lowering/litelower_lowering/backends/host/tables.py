"""Hash tables. Each lives in one interpreter, which the nodes of every subgraph share.

What a table was filled with is kept in the runtime's state, so that it outlasts a resize and goes
into a pickle. A handle is the table's number.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litelower_lowering.ir.steps import Step
from litelower_lowering.litert.stock import LITERT_ERRORS, Session, host_failure
from litelower_lowering.runtime import Runner, Runtime
from litelower_models.builder import Builder
from litelower_models.diagnostics import brackets
from litelower_models.format.schema import TYPE_CODES, make_options
from litelower_models.graph import Array

_MAPPINGS = (("string", "int64"), ("int64", "string"))
# The input and output types that each operator may have.
_FORMS: dict[str, list[tuple[list[str], list[str]]]] = {
    "HASHTABLE": [([], ["resource"])],
    "HASHTABLE_IMPORT": [(["resource", key, value], []) for key, value in _MAPPINGS],
    "HASHTABLE_FIND": [(["resource", key, value], [value]) for key, value in _MAPPINGS],
    "HASHTABLE_SIZE": [(["resource"], ["int64"])],
}
# The subgraphs of a table's model, and the tensors of each.
_IMPORT, _FIND, _SIZE = range(3)
_KEYS, _VALUES, _RESULT = range(3)


def is_table_node(step: Step) -> bool:
    return step.name in _FORMS and not step.node.is_custom


def check(step: Step) -> None:
    """Raise ValueError for a table node that LiteRT's kernel would refuse."""
    found = [v.type if v else "nothing" for v in step.inputs], [v.type for v in step.outputs]
    if found not in _FORMS[step.name]:
        wanted = (f"{brackets(i)} to {brackets(o)}" for i, o in _FORMS[step.name])
        given = f"{brackets(found[0])} to {brackets(found[1])}"
        raise ValueError(f"LiteRT's kernel takes {' or '.join(wanted)}, not {given}")
    options = step.node.options
    if step.name == "HASHTABLE" and (options is None or options.table != "HashtableOptions"):
        raise ValueError("LiteRT's kernel needs HashtableOptions")


class Tables:
    def __init__(self) -> None:
        self._open: dict[int, tuple[Array, Session]] = {}  # with the keys that it was given

    def runner(self, step: Step, runtime: Runtime) -> Runner:
        def run(*inputs: Array) -> Sequence[Array]:
            try:
                results = self._run(step, runtime, inputs)
                return [
                    result if value.dynamic else result.reshape(value.shape)
                    for value, result in zip(step.outputs, results, strict=True)
                ]
            except LITERT_ERRORS as error:
                raise host_failure(step, f"the hash table failed: {error}") from None

        return run

    def _run(self, step: Step, runtime: Runtime, inputs: Sequence[Array]) -> Sequence[Array]:
        if step.name == "HASHTABLE":
            assert step.node.options is not None
            return [np.array([step.node.options.fields["table_id"]], np.int32)]
        table = inputs[0].item()
        is_filled = runtime.is_set(("table", table))
        if step.name == "HASHTABLE_IMPORT":
            if not is_filled:  # as in LiteRT, only the first import counts
                runtime.state["keys", table] = inputs[1].copy()
                runtime.state["values", table] = inputs[2].copy()
                self._session(table, runtime)
                is_filled.fill(True)
            return []
        if step.name == "HASHTABLE_SIZE":
            if not is_filled:
                return [np.zeros(1, np.int64)]
            return self._session(table, runtime).run({}, [_RESULT], _SIZE)
        if not is_filled:
            raise ValueError("nothing was imported into it")
        if not inputs[2].size:
            raise ValueError("the default value is empty")
        arrays = {_KEYS: inputs[1], _VALUES: inputs[2]}
        return self._session(table, runtime).run(arrays, [_RESULT], _FIND)

    def _session(self, table: int, runtime: Runtime) -> Session:
        keys, values = runtime.state["keys", table], runtime.state["values", table]
        if table not in self._open or self._open[table][0] is not keys:
            session = Session(_table_model(*_MAPPINGS[not keys.dtype.hasobject]))
            session.run({_KEYS: keys, _VALUES: values}, [], _IMPORT)
            self._open[table] = keys, session
        return self._open[table][1]


def _table_model(key: str, value: str) -> bytes:
    options = make_options(
        "HashtableOptions", key_dtype=TYPE_CODES[key], value_dtype=TYPE_CODES[value]
    )
    main = Builder()
    for b, op in ((main, "IMPORT"), (main.subgraph(), "FIND"), (main.subgraph(), "SIZE")):
        declare = b.tensor if op == "SIZE" else b.input
        operands = [declare([1], key), declare([1], value)]
        results = [] if op == "IMPORT" else [b.output([1], value if op == "FIND" else "int64")]
        handle = b.tensor([1], "resource")
        b.node("HASHTABLE", [], [handle], options)
        b.node(f"HASHTABLE_{op}", [handle, *(operands if op != "SIZE" else ())], results)
    return main.build()
