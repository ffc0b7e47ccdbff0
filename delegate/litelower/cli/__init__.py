"""The `litelower` command.

Each command is the function of the same name in its own module. Those modules are all imported for
`--help`, so they import NumPy, Rich and the library only inside the function.
"""

from __future__ import annotations

import os
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from litelower.cli.errors import UNUSABLE, guarded
from litelower.cli.options import with_plugins

COMMANDS = (
    "demo",
    "inspect",
    "log",
    "run",
    "generate",
    "evaluate",
    "exec",
    "ops",
    "explain",
    "bench",
    "compare",
    "regress",
    "convert",
    "compile",
    # one name a line, in the order of `--help`
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help would double the time of `--help`
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 fine, 1 the model or the check failed, 2 bad usage or an unreadable "
    "file. Start with `litelower demo`.",
)
for _name in COMMANDS:
    _module = import_module(f"{__name__}.{_name}")
    _register = app.command(_name, context_settings=getattr(_module, "CONTEXT_SETTINGS", None))
    _register(guarded(with_plugins(getattr(_module, _name))))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"litelower {version('litelower')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Validate, explain and run .tflite models."""


def main() -> None:
    # Python's own handler waits for native code to return, which an endless loop never does.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # In order, so that each gets back its own descriptor, which a file would otherwise take.
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:
            setattr(sys, stream, open(os.devnull, mode, errors="replace"))  # noqa: SIM115
    try:
        app(prog_name="litelower")
    except OSError as error:  # from writing the help
        print(f"error: {error}", file=sys.stderr)
        sys.exit(UNUSABLE)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # it has been reported, and Python would try again as it ends
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
