"""Turn the library's exceptions into one message and an exit status."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import NoReturn, ParamSpec

import typer

FAILED = 1  # the model or the check
UNUSABLE = 2  # bad usage, or a file that cannot be read

_UNREADABLE_CODES = {"not-tflite", "damaged-file"}
_Parameters = ParamSpec("_Parameters")


def fail(message: str, status: int = UNUSABLE) -> NoReturn:
    """End the command with one line on stderr."""
    from litelower.cli.output import complain

    complain(message)
    raise typer.Exit(status)


def guarded(command: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """ModelError exits with 1. OSError, ValueError and ImportError mean bad usage: they give 2."""

    @functools.wraps(command)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        from litelower_models.diagnostics import ModelError

        log, handler = logging.getLogger("litelower"), logging.StreamHandler()
        log.addHandler(handler)
        try:
            try:
                command(*args, **kwargs)
            finally:
                log.removeHandler(handler)
                sys.stdout.flush()  # here, where Typer makes a closed pipe quiet
        except BrokenPipeError:
            raise
        except ModelError as error:
            from litelower.cli.output import show_diagnostics

            show_diagnostics(error.diagnostics)
            is_unreadable = error.diagnostics[0].code in _UNREADABLE_CODES
            raise typer.Exit(UNUSABLE if is_unreadable else FAILED) from None
        except (OSError, ValueError, ImportError) as error:
            fail(describe_error(error))
        except MemoryError:
            fail("there is not enough memory for this model", FAILED)

    return run


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
