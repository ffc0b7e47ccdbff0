"""The forms in which people save class names: lines, tables, JSON, YAML and label maps."""

from __future__ import annotations

import ast
import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

Names = list[str] | dict[int, str]  # in order, or by the file's own numbers

# Where Hugging Face, YOLO, COCO and torchvision keep the names in a larger file.
_HOLDERS = "id2label|names|categories|labels|classes|class_names|label2id|class_to_idx"
_OWNER = "(class|label|category)?[ _-]?"
# Titles of columns and fields, the better ones first.
_NAME_TITLES = ("display[ _]?name", f"{_OWNER}names?", "labels?|class(es)?|category", ".*name.*")
_NUMBER_TITLES = (f"{_OWNER}(index|idx)", f"{_OWNER}(id|no|number)|#|", "label|class|.*[ _]id")
_DELIMITERS = ",;\t|"
# A number may end in ".0": data frames write a column that way once it has had a gap.
_NUMBER = re.compile(r"-?\d{1,9}(\.0+)?")
_NUMBER_FIRST = re.compile(
    r"""["']?(?P<number>\d{1,9})((\.0+)?["']?\s*[,;:=\t|]|["']?([.)]|\s-)?\s)\s*(?P<name>.*)"""
)
_NUMBER_LAST = re.compile(r"""(?P<name>.*?\S) ?[,;:=\t|]\s*"?(?P<number>\d{1,9})(\.0+)?"?""")
_MOST_TITLE_LINES = 5


def structured(text: str) -> Names | None:
    """The names in a format that has a syntax, or None for plain lines."""
    if assigned := re.match(r"""(#.*\n)*\s*[A-Za-z_]\w* *= *(?=[\[({])|(?=\(\s*["'])""", text):
        return _names_in(_json(text[assigned.end() :]))  # as copied from a program
    if re.match(r"""((#|//).*\n)*\s*(\{\s*["'\d]|\[\s*(["'{\[(]|\d+\s*,.*\]\s*\Z))""", text):
        return _names_in(_json(text))
    if re.search(r"^\s*item\s*:?\s*\{", text, re.MULTILINE):
        return _names_in(_label_map(text))
    is_yaml_list = re.match(r"(---\s+)?- .*\n- ", text)
    if is_yaml_list or re.search(rf"^({_HOLDERS}) *:\s*([\[{{#-]|\n +\S)", text, re.MULTILINE):
        return _names_in(_yaml(text))
    return _table(text.splitlines(keepends=True))


def _json(text: str) -> object:
    """Or what Python prints for the same data."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text.strip())
        raise ValueError(f"the label file begins like JSON, but is not: {error}") from None


def _yaml(text: str) -> object:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # all text, so that "no" and "on" stay names
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"the label file begins like YAML, but is not: {cause}") from None


def _label_map(text: str) -> object:
    """The items of a TensorFlow Object Detection label map."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = descriptor_pb2.FileDescriptorProto(name="labels.proto")
    item, kinds = schema.message_type.add(name="Item"), descriptor_pb2.FieldDescriptorProto
    item.field.add(name="id", number=1, type=kinds.TYPE_INT32)
    item.field.add(name="name", number=2, type=kinds.TYPE_STRING)
    item.field.add(name="display_name", number=3, type=kinds.TYPE_STRING)
    item.field.add(name="item", number=4, type_name="Item", label=kinds.LABEL_REPEATED)
    whole = message_factory.GetMessages([schema])["Item"]()
    try:
        text_format.Parse(text, whole, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise ValueError(f"the label file begins like a label map, but is not: {error}") from None
    return [{"id": each.id, "name": each.display_name or each.name} for each in whole.item]


def _table(lines: Sequence[str]) -> Names | None:
    """Columns under a heading that says what they hold. Lines above it are a title."""
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        delimiter = max(_DELIMITERS, key=line.count)
        rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=delimiter != "\t")
        titles = [title.strip() for title in next(rows, [])]
        known = _titled(filter(None, titles), (*_NAME_TITLES[:3], *_NUMBER_TITLES[:2]))
        if len(titles) < 2 or not known or any(map(_is_number, titles)):
            continue
        if len(known) < 2 and not re.search(r"name|i(d|dx|ndex)$", known[0], re.IGNORECASE):
            continue  # a class may be called "label, tag"
        last = len(titles) - 1  # it keeps the commas of a name that nobody quoted
        cells = ([*row[:last], f"{delimiter} ".join(row[last:])] for row in rows)
        filled = [list(map(str.strip, row)) for row in cells if "".join(row).strip()]
        records = [dict(reversed(list(zip(titles, row, strict=False)))) for row in filled]
        return _names_in([{title: r.get(title, "") for title in titles} for r in records])
    return None


def _names_in(data: object) -> Names:
    if isinstance(data, dict):
        held = (data.get(key) for key in _HOLDERS.split("|"))
        data = next((part for part in held if isinstance(part, list | dict)), data)
    if isinstance(data, dict):
        return _mapping(data)
    if not isinstance(data, list | tuple) or not data:
        raise ValueError("the label file holds no names")
    if all(isinstance(entry, dict) for entry in data):
        return _records(data)
    if all(isinstance(e, list | tuple) and len(e) == 2 and _is_number(e[0]) for e in data):
        return _by_number((number, _name(name)) for number, name in data)
    return list(map(_name, data))


def _mapping(data: dict[Any, Any]) -> Names:
    """From number to name, or from name to number."""
    by_key, by_value = _are_numbers(data), _are_numbers(data.values())
    if by_key and by_value:  # the names are numbers too
        positions = ({*range(first, first + len(data))} for first in (0, 1))
        counting = [{str(number) for number in numbers} for numbers in positions]
        keys_count, values_count = ({*map(str, side)} in counting for side in (data, data.values()))
        by_key = keys_count and not (values_count and isinstance(next(iter(data.values())), int))
    if by_key:
        return _by_number((number, _name(name)) for number, name in data.items())
    if by_value:
        return _by_number((number, str(name)) for name, number in data.items())
    raise ValueError(
        f"the label file has the keys {list(data)[:8]}, which are not class numbers; "
        "put the names in a list under 'names'"
    )


def _records(records: Sequence[Mapping[Any, Any]]) -> Names:
    titles = list(records[0])
    columns = {str(title): [record.get(title, "") for record in records] for title in titles}
    numbers = next((t for t in _titled(columns, _NUMBER_TITLES) if _are_numbers(columns[t])), None)
    others = [title for title in columns if title and title != numbers]
    names = _titled(others, _NAME_TITLES) or others * (len(others) == 1)
    if not names:
        raise ValueError(f"the label file has the columns {titles}; call one of them 'name'")
    if all(cell == "" for cell in columns[names[0]]):
        raise ValueError(f"the label file's column {names[0]!r} is empty")
    if numbers is not None:
        return _by_number(zip(columns[numbers], map(_name, columns[names[0]]), strict=True))
    for title in _titled(others, _NUMBER_TITLES[:2]):
        if any(map(_is_number, columns[title])):
            stray = next(cell for cell in columns[title] if not _is_number(cell))
            raise ValueError(f"the label file's column {title!r} holds {stray!r}, not a number")
    return list(map(_name, columns[names[0]]))


def numbered_lines(lines: Sequence[str]) -> dict[int, str] | None:
    """The table that the lines form, if each has its own number. A title may stand above it."""
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        rows = [pattern.fullmatch(line) for line in lines]
        start = next((position for position, row in enumerate(rows) if row), len(rows))
        body = [row for row in rows[start:] if row]
        if start >= len(body) or start + len(body) < len(rows):
            continue
        names = {int(row["number"]): unquoted(row["name"]) for row in body}
        # In "1 star", "2 stars" and "3 stars" the numbers are what tells the classes apart.
        units = {name.casefold().removesuffix("s") for name in names.values()}
        if min(names) <= 1 and 2 * len(units) > len(body) and 2 * len(names) > len(body):
            return _by_number((row["number"], unquoted(row["name"])) for row in body)
    return None


def unquoted(cell: str) -> str:
    name = cell.rstrip(_DELIMITERS + " ")
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        return name[1:-1].replace('""', '"').strip()
    return name or cell


def is_heading(line: str) -> bool:
    return line.startswith("#") or bool(_titled([unquoted(line).rstrip(":")], _NAME_TITLES[:3]))


def _name(entry: object) -> str:
    if isinstance(entry, dict) and (titles := _titled(map(str, entry), _NAME_TITLES)):
        entry = entry[titles[0]]
    if isinstance(entry, list | tuple) and entry:  # Keras puts WordNet's id first
        entry = entry[-1]
    if isinstance(entry, dict | list | tuple):
        raise ValueError("the label file has an entry that is no name and has no 'name'")
    return "" if entry is None else " ".join(str(entry).split())


def _titled(titles: Iterable[str], patterns: Sequence[str]) -> list[str]:
    given = list(titles)
    found = (t for pattern in patterns for t in given if re.fullmatch(pattern, t, re.IGNORECASE))
    return list(dict.fromkeys(found))


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float | str) and bool(_NUMBER.fullmatch(str(cell)))


def _are_numbers(cells: Iterable[object]) -> bool:
    return all(map(_is_number, cells))


def _by_number(pairs: Iterable[tuple[Any, str]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for cell, name in pairs:
        if (earlier := names.setdefault(number := int(float(cell)), name)) != name:
            raise ValueError(f"the label file gives {number} to both {earlier!r} and {name!r}")
    return names
