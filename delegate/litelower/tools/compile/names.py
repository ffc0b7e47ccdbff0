"""C names for a compiled model's functions, from a file's stem and from signature keys."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from litelower.planning.plan import Plan
from litelower_lowering.ir.steps import Graph

# With `_create`, `_destroy` or `_error` these would replace a function of the C library.
_TAKEN = r"pthread(_\w+)?|sem|timer|epoll|memfd|thrd|mtx|cnd|tss|aio"


class RunFunction(NamedTuple):
    name: str
    macros: str  # how the names that describe its inputs and outputs begin
    key: str | None
    graph: Graph
    aliases: Mapping[tuple[str, int], str]  # a signature's names, by side and tensor


def prefix_for(stem: str) -> str:
    word = _word(stem)
    is_usable = word[:1].isalpha() and not re.fullmatch(_TAKEN, word)
    return word if is_usable else f"model_{word}".rstrip("_")


def run_functions(prefix: str, plan: Plan) -> list[RunFunction]:
    """One for the main subgraph, and then one for each signature."""
    functions: dict[str, RunFunction] = {}
    for position, signature in enumerate(plan.model.signatures):
        word = _word(signature.key)
        while not word or word.upper() in functions:
            word = f"{word or 'signature'}_{position}"
        sides = {"input": signature.inputs, "output": signature.outputs}
        functions[word.upper()] = RunFunction(
            f"{prefix}_run_{word}",
            f"{prefix}_{word}".upper(),
            signature.key,
            plan.entries[signature.subgraph],
            {(side, i): name for side, names in sides.items() for name, i in names.items()},
        )
    aliases = next((each.aliases for each in functions.values() if each.graph.index == 0), {})
    main = RunFunction(f"{prefix}_run", prefix.upper(), None, plan.entries[0], aliases)
    return [main, *functions.values()]


def _word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")
