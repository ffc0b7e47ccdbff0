"""C names for a compiled model's functions, from a file's stem and from signature keys."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from litelower.planning.log import log
from litelower.planning.plan import Plan, check_signature_names
from litelower_lowering.ir.steps import Graph
from litelower_models.diagnostics import printable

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


def macro_prefix(prefix: str) -> str:
    """<unistd.h> has R_OK, W_OK, X_OK and F_OK."""
    return f"MODEL_{macros}" if (macros := prefix.upper()) in ("R", "W", "X", "F") else macros


def run_functions(prefix: str, plan: Plan) -> list[RunFunction]:
    """One for the main subgraph, and then one for each signature that can be called."""
    functions: dict[str, RunFunction] = {}
    for position, signature in enumerate(plan.model.signatures):
        if faults := check_signature_names(plan.model, signature):
            log.warning("%s, so it gets no function", printable(faults[0].message))
            continue
        word = _word(signature.key)
        while not word or word.upper() in functions:
            word = f"{word or 'signature'}_{position}"
        sides = {"input": signature.inputs, "output": signature.outputs}
        functions[word.upper()] = RunFunction(
            f"{prefix}_run_{word}",
            f"{macro_prefix(prefix)}_{word.upper()}",
            signature.key,
            plan.entries[signature.subgraph],
            {(side, i): name for side, names in sides.items() for name, i in names.items()},
        )
    aliases = next((each.aliases for each in functions.values() if each.graph.index == 0), {})
    main = RunFunction(f"{prefix}_run", macro_prefix(prefix), None, plan.entries[0], aliases)
    return [main, *functions.values()]


def _word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")
