"""`litelower explain`."""

from typing import Annotated

import typer

from litelower.cli.errors import fail
from litelower.cli.options import Format, FormatOption


def explain(
    code: Annotated[
        str | None,
        typer.Argument(metavar="CODE", help="Such as reshape-target. Leave it out to list all."),
    ] = None,
    format: FormatOption = Format.text,
) -> None:
    """Explain a diagnostic code."""
    import difflib
    import re

    from litelower.cli.output import show, show_json
    from litelower.render.terminal import diagnostic_text
    from litelower.tools.catalogue import diagnostic_codes

    codes = diagnostic_codes()
    # People paste the whole of "error[reshape-target]:".
    name = code and re.sub(r"^\w*\[|\]:?$", "", code.strip().lower()).replace("_", "-")
    if name and name not in codes:
        close = [known for known in codes if name in known] or difflib.get_close_matches(
            name, codes
        )
        hint = (
            f"did you mean {' or '.join(close[:3])}?" if close else "`litelower explain` lists all"
        )
        fail(f"there is no code {code!r}; {hint}")
    chosen = [codes[name]] if name else list(codes.values())
    if format is Format.json:
        entries = [
            {"code": c.name, "severity": c.severity, "explanation": c.explanation} for c in chosen
        ]
        show_json(entries[0] if name else entries)
    else:
        show(*(diagnostic_text(entry(entry.explanation)) for entry in chosen))
