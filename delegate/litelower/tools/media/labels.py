"""Decide which class each name in a label file belongs to."""

from __future__ import annotations

import codecs
import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from litelower.tools.media import label_forms
from litelower.tools.media.label_forms import Names

LabelSource = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]

_BACKGROUND = re.compile(r"_*(background|bg|dummy|unlabell?ed|n/a|\?+)_*", re.IGNORECASE)


def label_content(labels: LabelSource | None) -> bytes | None:
    """A file's bytes, or the names as a file would hold them."""
    if labels is None or isinstance(labels, str | os.PathLike):
        return None if labels is None else Path(labels).read_bytes()
    names = dict(labels) if isinstance(labels, Mapping) else list(map(str, labels))
    return json.dumps(names).encode()


def parse_labels(content: bytes, classes: int, offset: int | None = None) -> dict[int, str]:
    """Names by class. Raises ValueError unless the file fits that many classes in one way only.

    An `offset` settles that: it is added to each of the file's numbers, or to its lines from 0.
    """
    text = decode_text(content, "the label file")
    try:
        found = label_forms.structured(text)
        readings = [found] if found else list(_readings(text, classes))
    except csv.Error as error:
        raise ValueError(f"the label file cannot be read as a table: {error}") from None
    if offset is not None:
        return _shifted(readings[0], offset)
    for names in readings:
        if (shift := _shift(names, classes)) is not None:
            return _shifted(names, shift)
    if isinstance(found, dict) and len(found) == classes:  # as COCO's 80 have ids up to 90
        return dict(enumerate(found[number] for number in sorted(found)))
    raise ValueError(_misfit(readings[0], classes))


def decode_text(content: bytes, subject: str) -> str:
    """Editors write UTF-8, PowerShell UTF-16 with its mark, and spreadsheets Windows-1252."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    text = re.sub(r"\r\n?", "\n", text.strip("\ufeff\x1a"))
    if "\0" in text or not text.strip():
        raise ValueError(f"{subject} is empty or is not text")
    return text


def is_background(label: str) -> bool:
    return bool(_BACKGROUND.fullmatch(label))


def _readings(text: str, classes: int) -> Iterator[Names]:
    """What plain lines may mean, the likeliest first."""
    lines = [line.strip() for line in text.rstrip().split("\n")]
    filled = [line for line in lines if line.strip(",; \t")]
    body = [line for line in filled if not line.startswith("# ")]
    numbered = label_forms.numbered_lines(body)
    # Above names such as "1 lane", "background" is no title.
    if numbered and not (_BACKGROUND.fullmatch(body[0]) and 0 not in numbered):
        yield numbered
        if {0, 1} <= numbered.keys() or {1, 2, 3} <= numbered.keys():
            return  # a numbering that does not fit is a mistake, and no part of the names
    if len(filled) == 1 < classes:
        delimiter = max(",;\t", key=text.count)
        yield [cell.strip() for cell in next(csv.reader(filled, delimiter=delimiter))]
    has_heading = bool(filled) and label_forms.is_heading(filled[0])
    # A blank line may be a class without a name. Beside a heading, it would hide a shift.
    for names in (filled, *([body, filled[1:]] if has_heading else [body, lines])):
        yield list(map(label_forms.unquoted, names))


def _shift(names: Names, classes: int) -> int | None:
    """What to add so that the last name is the last class's, where nothing else could be meant."""
    numbered = _shifted(names, 0)
    last = max(numbered, default=-1)
    if last == classes - 1:
        return 0
    # The file counts from 1, or has a background class that the model does not.
    return -1 if last == classes and _BACKGROUND.fullmatch(numbered.get(0, "bg")) else None


def _shifted(names: Names, shift: int) -> dict[int, str]:
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {number + shift: name for number, name in pairs if number + shift >= 0}


def _misfit(names: Names, classes: int) -> str:
    numbered = _shifted(names, 0)
    first, count = min(numbered, default=0), max(numbered, default=-1) + 1
    found = f"{len(names)} labels"
    found += f" with indices up to {count - 1}" if isinstance(names, dict) else ""
    message = f"the label file has {found}, but the model has {classes} classes; "
    if count + 1 == classes:
        return message + (
            "if its first class is the background, give --label-offset 1, and if its last one "
            "is, --label-offset 0"
        )
    if count - 1 == classes:
        return message + (
            f"if the first line, {numbered[first]!r}, is a heading or the background, give "
            "--label-offset -1, and if the last is spare, --label-offset 0"
        )
    return message + f"if it is this model's file, --label-offset {-first} makes its first class 0"
