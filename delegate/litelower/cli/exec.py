"""`litelower exec`."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import Annotated

import typer

from litelower.cli.errors import fail

# All that follows the program's name is the program's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def exec(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM [ARGS]...",
            help="A Python script, or a command that a package installed, and its arguments.",
        ),
    ],
    is_module: Annotated[
        bool, typer.Option("-m", help="PROGRAM is a module, as for `python -m`.")
    ] = False,
    is_code: Annotated[
        bool, typer.Option("-c", help="PROGRAM is code, as for `python -c`.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Write each model's delegation log to stderr.")
    ] = False,
) -> None:
    """Run a Python program with litelower as its LiteRT, tflite_runtime or tf.lite."""
    from litelower.tools.install import environment
    from litelower_lowering.litert import plugins

    if is_module and is_code:
        fail("give -m or -c, not both")
    if is_module or is_code:
        arguments = [sys.executable, "-m" if is_module else "-c", *command]
    else:
        arguments = [sys.executable, *_script(command[0]), *command[1:]]
    variables = os.environ | environment(verbose, plugins.imported)
    sys.stdout.flush()
    if os.name != "posix":  # where `execve` would return to the shell at once
        import subprocess

        raise typer.Exit(subprocess.call(arguments, env=variables))
    os.execve(sys.executable, arguments, variables)


def _script(name: str) -> list[str]:
    """What to give this Python, which is the one that has litelower."""
    if name == "-" or os.path.exists(name):
        path = name
    elif re.fullmatch(r"python[\d.]*", name):
        return []
    elif not (path := shutil.which(name) or ""):
        fail(f"{name}: there is no such script or command; for a module, give -m {name}")
    if os.path.isfile(path) and not path.endswith(".py"):
        with open(path, "rb") as file:
            start = file.read(512)
        # pip starts a command through sh where the path of Python is long or has spaces.
        is_other_script = start.startswith(b"#!") and b"python" not in start
        if is_other_script or start.startswith(b"\x7fELF") or path.endswith(".tflite"):
            fail(f"{path} is not a Python program")
    return [path]
