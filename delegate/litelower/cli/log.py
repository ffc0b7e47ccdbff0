"""`litelower log`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from litelower.cli.errors import FAILED, fail
from litelower.cli.options import Format, FormatOption, OutputOption


def log(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="What the device printed. Without it, or -, stdin."),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option("--model", "-m", metavar="MODEL", help="The .tflite file that it loaded."),
    ] = None,
    format: FormatOption = Format.text,
    output: OutputOption = None,
) -> None:
    """Explain a device's log: the nodes, the cause and the fix."""
    from litelower.cli.output import deliver, json_text, remark, rendered
    from litelower.render.logs import render_log
    from litelower.tools.logs import explain_log
    from litelower.tools.logs.text import MOST_BYTES

    if file is None or str(file) == "-":
        if sys.stdin.isatty():
            remark("paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter)")
        report = explain_log(sys.stdin.buffer.read(MOST_BYTES + 1), model)
    else:
        report = explain_log(file, model)
    if format is Format.json:
        content = json_text(report.as_dict())
    else:
        content = rendered(render_log(report, model is not None), is_plain=output is not None)
    deliver(content, output, inputs=[path for path in (file, model) if path])
    is_unsaid = format is Format.json or output is not None
    if is_unsaid and not report.findings:
        remark("recognised nothing in the log")
    if report.matches_model is False:
        if is_unsaid:
            fail("the log and the model do not belong together", FAILED)
        raise typer.Exit(FAILED)
