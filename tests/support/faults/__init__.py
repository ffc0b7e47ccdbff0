"""Small faulty models, each with the diagnostic that it must get.

Every module of this package is imported. Add a row with `@fault`, then record its text with
`pytest tests/test_diagnostics.py -k NAME --snapshot-update`:

    @fault("axis-range", node=0)
    def mean_axis_too_large(b):
        b.node("MEAN", [b.input([2, 3]), b.constant([2])], [b.output([2])], "ReducerOptions")

A row fills in the Builder that it is given, and that model is inspected. For a finding that
inspection does not make, the row may instead raise ModelError (as by loading and calling the
model), or return a report, a list of diagnostics, or the bytes of a file to inspect.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import litelower

_ROWS = {}


@dataclass(frozen=True)
class Row:
    code: str
    node: int | None  # None for a finding that belongs to no node
    subgraph: int
    backends: tuple[str, ...]
    make: Callable

    def diagnostics(self):
        builder = litelower.Builder()
        try:
            made = self.make(builder)
            if made is None or isinstance(made, bytes):
                made = litelower.inspect(builder.build() if made is None else made, self.backends)
        except litelower.ModelError as error:
            made = error
        return list(getattr(made, "diagnostics", made))


def fault(code, node=0, *, subgraph=0, backends=("numpy",), name=None):
    def register(make):
        key = name or make.__name__
        assert key not in _ROWS, f"two rows are called {key}"
        _ROWS[key] = Row(code, node, subgraph, tuple(backends), make)
        return make

    return register


@cache
def rows():
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return dict(sorted(_ROWS.items()))
