"""Read a CSV of files and labels, as people and spreadsheets save one."""

from __future__ import annotations

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from litelower.tools.media.finding import has_known_suffix
from litelower.tools.media.labels import decode_text
from litelower_models.diagnostics import printable

log = logging.getLogger("litelower")

_Row = tuple[int, list[str]]  # its line, and its cells

_DELIMITERS = ",;\t| "
_LINES_TO_LOOK_AT = 50
# Titles of the column of labels, the better ones first.
_TITLES = (
    r"(true )?(label|class|category|target)s?|(ground )?truth|y",
    r"(label|class|category|target) ?(name|id|idx|index|number)",
)


def read_table(path: Path) -> tuple[list[Path], list[str]]:
    """Each row's file and label. A file's path starts at the table's folder, or the current one."""
    text = decode_text(path.read_bytes(), str(path))
    try:
        delimiter = _delimiter(text)
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    first = next((cells for _, cells in rows if _file_column(cells) >= 0), None)
    if first is None:
        raise ValueError(
            f"{path} has no row with a file and its label, such as cats/1.jpg,cat; the name of a "
            "picture, a sound or a NumPy file needs its ending"
        )
    column = _file_column(first)
    start = next(i for i, (_, cells) in enumerate(rows) if _is_sample(path, cells, column))
    above = (cells for _, cells in reversed(rows[:start]) if len(cells) > 1)
    titles = max(above, key=lambda cells: bool(_titled(cells, column)), default=[])
    body = [row for row in rows[start:] if row[1] != titles]  # tables may have been joined
    if named := _from_one_hot(titles, body, column):
        titles, body, column = ["file", "label"], named, 0
    label = _label_column(path, titles, body, column)
    entries = []
    for line, cells in body:
        name, truth = (cells[i] if i < len(cells) else "" for i in (column, label))
        if not name or not truth:
            lack = f"{name!r} has no label" if name else "there is no file"
            raise ValueError(f"{path}, line {line}: {lack}")
        if len(cells) > max(len(titles), column + 1, label + 1):
            if label < column or len(titles) > label + 1:
                raise ValueError(f"{path}, line {line} has more cells than the others")
            truth = f"{delimiter.strip()} ".join(cells[label:])  # a name that nobody quoted
        entries.append((line, name, truth))
    files = _located(path, entries)
    _check_repeats(path, files, entries)
    return files, [truth for *_, truth in entries]


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (cells[0].startswith("#") and _is_remark(cells)):
            yield reader.line_num, cells


def _is_remark(cells: Sequence[str]) -> bool:
    """A heading may start with "#" too, and so may a file's name."""
    return len(cells) == 1 or (cells[0].startswith("# ") and _file_column(cells) >= 0)


def _delimiter(text: str) -> str:
    """The one that most often sets a file's name apart."""
    start = "\n".join(text.lstrip().split("\n", _LINES_TO_LOOK_AT)[:_LINES_TO_LOOK_AT])

    def fit(delimiter: str) -> tuple[int, int]:
        with suppress(csv.Error):
            names = [c[i] for _, c in _rows(start, delimiter) if (i := _file_column(c)) >= 0]
            return len(names), -sum(any(other in name for other in ",;\t|") for name in names)
        return 0, 0

    return max(_DELIMITERS, key=fit)


def _file_column(cells: Sequence[str]) -> int:
    """Or -1 where the row is not a file with something beside it."""
    found = (place for place, cell in enumerate(cells) if has_known_suffix(cell))
    return next(found, -1) if sum(map(bool, cells)) > 1 else -1


def _titled(titles: Sequence[str], files: int) -> list[int]:
    """The columns with the best title for labels."""
    plain = [re.sub(r"[\W_]+", " ", title).strip().casefold() for title in titles]
    for pattern in _TITLES:
        named = [i for i, title in enumerate(plain) if i != files and re.fullmatch(pattern, title)]
        if named:
            return named
    return []


def _from_one_hot(titles: Sequence[str], body: Sequence[_Row], files: int) -> list[_Row]:
    """Files and labels, if each other column is a class and each row has a 1 in one of them."""
    rows = []
    for line, cells in body:
        marks = [re.sub(r"\.0+$", "", cell) for i, cell in enumerate(cells) if i != files]
        if len(cells) != len(titles) or sorted(marks) != ["0"] * (len(marks) - 1) + ["1"]:
            return []
        rows.append((line, [cells[files], titles[(at := marks.index("1")) + (at >= files)]]))
    return rows if len(titles) > 2 and all(titles) and not _titled(titles, files) else []


def _label_column(path: Path, titles: Sequence[str], body: Sequence[_Row], files: int) -> int:
    if len(named := _titled(titles, files)) == 1:
        return named[0]
    # Only where a label is cut at its own commas do rows differ in length.
    width = len(titles) or min(len(cells) for _, cells in body)
    filled = {i for _, cells in body for i, cell in enumerate(cells[: max(width, 2)]) if cell}
    if len(others := filled - {files}) == 1:
        return others.pop()
    shown = titles or body[0][1]
    raise ValueError(
        f"{path} has the columns {list(shown)}, and it is not clear which holds the labels; call "
        "that one, and no other, 'label' in a heading line"
    )


def _is_sample(table: Path, cells: Sequence[str], column: int) -> bool:
    """A sample with a mistake in it must not pass for a heading, nor a title for a sample."""
    name = cells[column] if column < len(cells) else ""
    is_like_a_file = len(cells) > 1 and re.fullmatch(r"\S+\.[A-Za-z]\w{1,3}", name)
    is_there = any(_find(folder, name) for folder in (table.parent, Path()))
    return has_known_suffix(name) or bool(is_like_a_file) or is_there


def _find(folder: Path, name: str) -> Path | None:
    """Windows writes backslashes, and macOS may store accents apart from their letters."""
    slashed = os.path.expanduser(name.replace("\\", "/"))
    forms = (name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    return next((folder / form for form in forms if os.path.isfile(folder / form)), None)


def _located(path: Path, entries: Sequence[tuple[int, str, str]]) -> list[Path]:
    """All start at one folder, so that no file of the same name is taken from another."""
    is_beside = any(_find(path.parent, name) for _, name, _ in entries if not os.path.isabs(name))
    folder = path.parent if is_beside else Path()
    files = [_find(folder, name) for _, name, _ in entries]
    if missing := [entry for entry, file in zip(entries, files, strict=True) if file is None]:
        line, name, _ = missing[0]
        more = f", nor {len(missing) - 1} more of the {len(files)}" * (len(missing) > 1)
        raise ValueError(
            f"{path}, line {line}: there is no file {name!r}{more}; paths start at the table's "
            "folder, or else all at the current one"
        )
    return list(filter(None, files))


def _check_repeats(
    path: Path, files: Sequence[Path], entries: Sequence[tuple[int, str, str]]
) -> None:
    seen: dict[str, tuple[int, str]] = {}
    for file, (line, name, truth) in zip(files, entries, strict=True):
        first, earlier = seen.setdefault(os.path.abspath(file), (line, truth))
        if earlier.casefold() != truth.casefold():
            raise ValueError(
                f"{path}: {name!r} is {earlier!r} in line {first}, but {truth!r} in line {line}"
            )
    if repeats := len(files) - len(seen):
        log.warning("%s: %d rows repeat a file, and count again", printable(str(path)), repeats)
