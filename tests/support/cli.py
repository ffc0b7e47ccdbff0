"""Run the `litelower` command."""

import subprocess
import sys

from typer.testing import CliRunner

from litelower.cli import app

COMMAND = [sys.executable, "-m", "litelower"]


def litelower(*arguments):
    """In this process. The result has `exit_code`, `stdout` and `stderr`."""
    arguments = [str(argument) for argument in arguments]
    return CliRunner().invoke(app, arguments, prog_name="litelower", catch_exceptions=False)


def litelower_process(*arguments, **options):
    """As a whole process. The result is a `CompletedProcess`."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
