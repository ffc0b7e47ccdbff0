"""Which back end takes which operator on which types, as generated nodes show it."""

from functools import lru_cache
from pathlib import Path

import litelower
from litelower_models.format.reader import read_model
from litelower_models.graph import ABSENT
from support.generators import cases

TABLE = Path(__file__).parents[1] / "ops/__snapshots__/test_coverage/test_table.txt"
BACKENDS = ("numpy", "xnnpack", "jit")
USUAL_SEEDS = range(12)
_SEARCHED_SEEDS = range(48)


def types_of(op, case):
    """Its node's distinct input and output types. A "q" marks a quantized one."""
    graphs = read_model(case.model).subgraphs
    graph, node = next((g, node) for g in graphs for node in g.nodes if node.op == op)

    def names(indices):
        tensors = (graph.tensors[index] for index in indices if index != ABSENT)
        return ",".join(dict.fromkeys("q" * bool(t.quantization) + t.type for t in tensors)) or "-"

    return f"{names(node.inputs)} -> {names(node.outputs)}"


@lru_cache(1)
def covering_cases(op):
    """Each (seed, case, types) of the usual seeds, and the first of later ones with other types."""
    found, seen = [], set()
    for seed in _SEARCHED_SEEDS:
        for case in cases(op, seed):
            if (types := types_of(op, case)) not in seen or seed in USUAL_SEEDS:
                found.append((seed, case, types))
                seen.add(types)
    return found


def rows(op):
    """One for each set of types. A back end in brackets takes only some of its nodes."""
    by_types = {}
    for _, case, types in covering_cases(op):
        by_types.setdefault(types, []).append(case)
    for types, group in sorted(by_types.items()):
        cells = []
        for backend in BACKENDS:
            statuses = {_takes(backend, op, case) for case in group} - {None}
            if True in statuses:
                cells.append(f"({backend})" if False in statuses else backend)
        yield f"{op} {types}: {' '.join(cells)}".rstrip()


def _takes(backend, op, case):
    """None for a node that is for no back end to take, as it is folded or dynamic."""
    report = litelower.inspect(case.model, list(dict.fromkeys([backend, "numpy"])))
    nodes = [n for n in report.nodes if n.op == op and n.status not in ("folded", "dynamic")]
    return any(node.backend == backend for node in nodes) if nodes else None


def pinned():
    """Each (operator, back end) of the stored table."""
    lines = TABLE.read_text().splitlines() if TABLE.exists() else []
    return {
        (line.split()[0], cell.strip("()"))
        for line in lines
        for cell in line.rpartition(":")[2].split()
    }
