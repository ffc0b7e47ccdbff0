"""Read class names from a label file."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Sequence

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what editors, PowerShell and spreadsheets write
# An index may end in ".0": data frames write a column that way once it has had a gap.
_INDEX_FIRST = re.compile(
    r"""\{?["']?(?P<index>\d+)((\.0+)?["']?\s*[,;:\t|]|["']?[.)]?\s)\s*(?P<name>.*)"""
)
_INDEX_LAST = re.compile(r"""(?P<name>.*?)\s*[,;:\t]\s*"?(?P<index>\d+)(\.0+)?"?""")


def parse_labels(content: bytes, classes: int | None = None) -> dict[int, str]:
    """Names by index, from one name a line, from a table with an index column, or from JSON.

    Raises ValueError unless they fit the number of `classes`, where that is given.
    """
    decoded = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    text = "\0" if decoded is None else str(decoded).strip("\ufeff\x1a")
    if "\0" in text or not text.strip():
        raise ValueError("the label file is empty or is not text")
    lines = _lines(text)
    filled = [line for line in lines if line]
    indexed = _indexed(filled)
    if indexed and (classes is None or max(indexed) < classes == len(indexed)):
        return indexed
    if indexed and sorted(indexed) == list(range(1, (classes or 0) + 1)):
        return {index - 1: name for index, name in indexed.items()}
    if indexed and max(indexed) < (classes or 0):
        return indexed
    is_numbered = indexed is not None and 0 in indexed
    for names in () if is_numbered else (lines, filled):  # a blank line may be a nameless class
        if classes in (None, len(names)):
            return dict(enumerate(map(_unquoted, names)))
    found = f"indices up to {max(indexed)}" if indexed else f"{len(filled)} labels"
    message = f"the label file has {found}, but the model has {classes} classes"
    if not indexed and len(filled) + 1 == classes:
        message += "; if its first class is the background, add a first line for that"
    elif not indexed and len(filled) - 1 == classes:
        message += f"; if the first line, {filled[0]!r}, is a heading or the background, remove it"
    raise ValueError(message)


def _lines(text: str) -> list[str]:
    try:
        data = json.loads(text)
    except ValueError:
        data = None
    if isinstance(data, list):
        return list(map(str, data))
    if isinstance(data, dict):
        return [f"{key}\t{name}" for key, name in data.items()]
    lines = (line.strip() for line in text.rstrip().splitlines())
    return [line if line.strip(",; \t") else "" for line in lines]


def _indexed(lines: Sequence[str]) -> dict[int, str] | None:
    """The table that the lines form, if each has its own index. Headings above it are skipped."""
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        rows = [pattern.fullmatch(line) for line in lines]
        start = next((position for position, row in enumerate(rows) if row), len(rows))
        body = [row for row in rows[start:] if row]
        if start >= len(body) or start + len(body) < len(rows):
            continue
        heading = lines[start - 1] if start else ""
        names = {int(row["index"]): _name(row, heading) for row in body}
        if len(names) == len(body) and (not start or min(names) <= 1):
            return names
    return None


def _name(row: re.Match[str], heading: str) -> str:
    """Where the heading has more than two columns, it must tell which holds the names."""
    delimiter = max(",;\t", key=heading.count)
    titles = heading.strip(delimiter).split(delimiter)
    if len(titles) <= 2:
        return _unquoted(row["name"].rstrip(",;}"))
    cells = next(csv.reader([row.string], delimiter=delimiter))
    for word in ("name", "label", "class"):
        for position, title in enumerate(titles):
            if word in title.lower() and not re.search(r"id\b|index", title.lower()):
                return "".join(cells[position : position + 1]).strip()
    raise ValueError(f"the label file has the columns {titles}; call one of them 'name'")


def _unquoted(name: str) -> str:
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        return name[1:-1].replace('""', '"')
    return name
