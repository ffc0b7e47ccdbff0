"""Results go to stdout, all else to stderr. Import this inside a command: it loads Rich."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.text import Text

from litelower.render.terminal import diagnostic_text
from litelower_models.diagnostics import Diagnostic, printable

_PIPE_WIDTH = 10_000  # in a pipe nothing is wrapped or cut, so that grep sees whole lines


def console(*, stderr: bool = False) -> Console:
    """Strings are never read as markup. Pass text from a model through `printable` first."""
    terminal = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not terminal.file.isatty():
        terminal.width = _PIPE_WIDTH
    return terminal


def show(*parts: RenderableType, stderr: bool = False) -> None:
    """Print each part on its own lines, without the spaces that pad a table's last column."""
    terminal = console(stderr=stderr)
    with terminal.capture() as captured:
        for part in parts:
            terminal.print(part)
    text = "".join(line.rstrip(" ") + "\n" for line in captured.get().splitlines())
    terminal.file.write(text.encode(terminal.encoding, "replace").decode(terminal.encoding))


def show_json(data: object) -> None:
    sys.stdout.write(json.dumps(data, indent=2) + "\n")


def show_diagnostics(findings: Iterable[Diagnostic]) -> None:
    show(*map(diagnostic_text, findings), stderr=True)


def complain(message: str) -> None:
    lines = "\n".join(map(printable, message.split("\n")))
    show(Text.assemble(("error", "bold red"), ": ", lines), stderr=True)


def remark(message: str) -> None:
    """Tell the user something that is no part of the result."""
    show(Text(printable(message), "dim"), stderr=True)


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal's stderr. Call what this yields with the counts done and in all."""
    from rich.progress import MofNCompleteColumn, Progress

    terminal = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=terminal,
        transient=True,
        disable=not terminal.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        terminal.show_cursor()  # Ctrl-C ends the process with no chance to restore it
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def delegation_log(is_wanted: bool) -> Iterator[None]:
    """Write the `litelower` logger's records to stderr."""
    log, handler = logging.getLogger("litelower"), logging.StreamHandler()
    level = log.level
    if is_wanted:
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
