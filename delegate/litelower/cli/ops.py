"""`litelower ops`."""

from typing import Annotated

import typer

from litelower.cli.errors import FAILED, fail
from litelower.cli.options import Format, FormatOption


def ops(
    pattern: Annotated[
        str, typer.Argument(metavar="TEXT", help="Only operators whose name contains this.")
    ] = "",
    format: FormatOption = Format.text,
) -> None:
    """List the operators and the back ends that can take each."""
    from dataclasses import asdict

    from litelower.cli.output import remark, show, show_json
    from litelower.planning.registry import backend_names
    from litelower.render.terminal import table
    from litelower.tools.catalogue import operator_entries

    entries = [entry for entry in operator_entries() if pattern.lower() in entry.op.lower()]
    if not entries:
        fail(f"no defined operator has {pattern!r} in its name; others go to the host", FAILED)
    if format is Format.json:
        show_json([asdict(entry) for entry in entries])
        return
    names = backend_names()
    rows = (
        [
            entry.op + " (custom)" * entry.custom,
            *("yes" if name in entry.backends else "-" for name in names),
        ]
        for entry in entries
    )
    totals = [str(sum(name in entry.backends for entry in entries)) for name in names]
    show(table(["operator", *names], [*rows, ["in all", *totals]]))
    remark("A back end may refuse a node for its types or sizes; `litelower inspect` says why.")
