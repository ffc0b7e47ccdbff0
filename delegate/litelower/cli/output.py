"""Results go to stdout, all else to stderr. Import this inside a command: it loads Rich."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from litelower.render.terminal import diagnostic_text
from litelower_models.diagnostics import Diagnostic, printable
from litelower_models.files import write_atomically

_PIPE_WIDTH = 10_000  # in a pipe nothing is wrapped or cut, so that grep sees whole lines


def rendered(*parts: RenderableType, stderr: bool = False, is_plain: bool = False) -> str:
    """Each part on its own lines, in colour if the stream is a terminal.

    Strings are never read as markup. Pass text from a model through `printable` first.
    """
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty() and not is_plain
    console = Console(
        stderr=stderr,
        width=None if is_terminal else _PIPE_WIDTH,
        color_system=None if is_plain else "auto",
        markup=False,
        emoji=False,
        highlight=False,
    )
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    return "".join(line.rstrip(" ") + "\n" for line in captured.get().splitlines())


def show(*parts: RenderableType, stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    text = rendered(*parts, stderr=stderr)
    encoding = stream.encoding or "utf-8"  # a progress bar's stand-in for the stream has none
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def json_text(data: object) -> str:
    return json.dumps(_standard(data), indent=2) + "\n"


def _standard(data: object) -> object:
    """JSON has no bytes, complex numbers, NaN or infinities, so they become strings."""
    if isinstance(data, dict):
        return {key: _standard(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_standard, data))
    if isinstance(data, complex) or (isinstance(data, float) and not math.isfinite(data)):
        return str(data)
    return data.decode(errors="backslashreplace") if isinstance(data, bytes) else data


def show_json(data: object) -> None:
    sys.stdout.write(json_text(data))


def deliver(content: str, path: Path | None, *, inputs: Iterable[Path] = ()) -> None:
    """Write a result as UTF-8 to a file, or to stdout where there is none."""
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(content.encode(errors="backslashreplace"))
    else:
        write_atomically(path, content.encode(errors="backslashreplace"), inputs=inputs)
        remark(f"wrote {path}")


def show_diagnostics(findings: Iterable[Diagnostic]) -> None:
    show(*map(diagnostic_text, findings), stderr=True)


def complain(message: str) -> None:
    lines = "\n".join(map(printable, message.split("\n")))
    show(Text.assemble(("error", "bold red"), ": ", lines), stderr=True)


def remark(message: str) -> None:
    """Tell the user something that is no part of the result."""
    show(Text(printable(message), "dim"), stderr=True)


@contextmanager
def progress(description: str, *, is_wanted: bool = True) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal's stderr. Call what this yields with the counts done and in all."""
    if not is_wanted or not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    terminal = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=terminal,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        terminal.show_cursor()  # Ctrl-C ends the process with no chance to restore it
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def delegation_log(is_wanted: bool) -> Iterator[None]:
    """Have the `litelower` logger say all that it can."""
    log = logging.getLogger("litelower")
    level = log.level
    log.setLevel(logging.DEBUG if is_wanted else level)
    try:
        yield
    finally:
        log.setLevel(level)
