"""Write the reference pages from the definitions: `python docs/generate.py`."""

from functools import partial
from pathlib import Path

from litelower.planning.registry import BUILT_IN
from litelower.tools.catalogue import diagnostic_codes, operator_entries
from litelower_lowering.targets.catalogue import documented_targets

NOTICE = "<!-- Written by `python docs/generate.py`. Edit the definitions, not this page. -->"


def table(headings, rows):
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines
    )


def operators_page():
    entries = operator_entries()

    def section(custom):
        rows = [
            [
                entry.op,
                *("yes" if name in entry.backends else "" for name in BUILT_IN),
                ", ".join(f"`{operand}`" for operand in entry.inputs),
            ]
            for entry in entries
            if entry.custom == custom
        ]
        return table(["Operator", *BUILT_IN, "Inputs"], rows)

    customs = sum(entry.custom for entry in entries)
    counts = f"{len(entries) - customs} builtin and {customs} custom operators"
    totals = ", ".join(
        f"`{name}` {sum(name in entry.backends for entry in entries)}" for name in BUILT_IN
    )
    return f"""{NOTICE}
# Operators

litelower defines {counts}. Each has full validation, a shape rule and
a NumPy kernel. Any other operator is `unsupported` and goes to the host, LiteRT's own kernels.

A back end marked "yes" takes some or all nodes of that operator ({totals}).
It may refuse a node for its types, sizes or options; `litelower inspect` gives the reason.
`litelower ops` prints this list.

An input in brackets is optional, and one with `...` repeats. One with `*` shapes the output, so
the node is `dynamic` unless that input is a constant or folds to one.

## Builtin

{section(False)}

## Custom

{section(True)}
"""


def diagnostics_page():
    codes = diagnostic_codes().values()

    def section(severity):
        rows = [[f"`{c.name}`", c.explanation] for c in codes if c.severity == severity]
        return table(["Code", "Meaning"], rows)

    return f"""{NOTICE}
# Diagnostics

A diagnostic has a permanent code, a severity, a place (subgraph, node and tensor, by their indices
in your file), what was expected and what was found, and a fix where there is one.
`litelower explain CODE` prints the text below. In Python, read `Report.diagnostics` or
`ModelError.diagnostics`.

## Errors

The model is refused, or the call fails.

{section("error")}

## Warnings

The model runs, but something in it is odd or slow.

{section("warning")}

## Notes

They tell why a back end did not take a node.

{section("note")}
"""


EFFECTS = {
    "refused": "left out",
    "stranded": "stranded",
    "fails": "the model fails",
    "wrong": "wrong results",
}


def target_page(target):
    rows = [
        [
            f"`{each.name}`",
            ", ".join(each.ops) or "all",
            each.text + (f" Fix: {each.fix}." if each.fix else ""),
            EFFECTS[each.effect],
        ]
        for group in target.constraints
        for each in group
    ]
    return f"""{NOTICE}
# The target `{target.family}`

{target.about}

`litelower inspect MODEL --target {target.name}` checks these constraints; see [Targets](stock.md).
A finding's `constraint` is the name of the first one that its node breaks.

{table(["Constraint", "Operators", "What must hold", "Or else"], rows)}
"""


PAGES = {
    "operators.md": operators_page,
    "diagnostics.md": diagnostics_page,
    **{f"target-{t.family}.md": partial(target_page, t) for t in documented_targets()},
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
