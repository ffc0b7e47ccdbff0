"""Decide which of a model's classes each name in the data stands for."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Literal

Reading = Literal["names", "numbers"]

_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]0+)?")
_SPLITS = {"train", "test", "val", "valid", "validation"}


def match_classes(
    names: Sequence[str],
    labels: Mapping[int, str],
    count: int,
    *,
    offset: int = 0,
    reading: Reading | None = None,
    noun: str = "label",
) -> dict[str, int]:
    """Raises ValueError unless the names fit the labels, or the class numbers, in one way only."""
    are_numbers = all(map(_NUMBER.fullmatch, names))
    if reading == "numbers" and not are_numbers:
        stray = next(name for name in names if not _NUMBER.fullmatch(name))
        raise ValueError(f"the {noun} {stray!r} is not a class number")
    attempts: list[Callable[[], dict[str, int]]] = []
    if are_numbers and reading != "names":
        attempts.append(lambda: _by_number(names, count, offset, noun))
    if reading != "numbers":
        attempts.append(lambda: _by_label(names, labels, noun))
    fits, problems = [], []
    for attempt in attempts:
        try:
            fits.append(attempt())
        except ValueError as problem:
            problems.append(problem)
    if not fits:
        raise problems[0]
    if name := next((name for name in names if fits[0][name] != fits[-1][name]), None):
        raise ValueError(
            f"the {noun} {name!r} could be class {fits[0][name]}, or class {fits[-1][name]}, which "
            "has that label; give --classes numbers or --classes names"
        )
    owners: dict[int, str] = {}
    for name, index in fits[0].items() if noun == "subfolder" else ():
        if (other := owners.setdefault(index, name)) != name:
            raise ValueError(f"the subfolders {other!r} and {name!r} are both class {index}")
    return fits[0]


def _by_number(names: Sequence[str], count: int, offset: int, noun: str) -> dict[str, int]:
    classes = {name: int(re.split("[.,]", name)[0]) + offset for name in names}
    for name, index in classes.items():
        if not 0 <= index < count:
            is_from_one = not offset and min(classes.values()) >= 1 and index == count
            raise ValueError(
                f"the {noun} {name!r} is class {index}, but the model has classes 0 to {count - 1}"
                + "; if the data counts from 1, give --label-offset -1" * is_from_one
            )
    return classes


def _by_label(names: Sequence[str], labels: Mapping[int, str], noun: str) -> dict[str, int]:
    indices = []
    for spellings in (lambda label: [label], lambda label: [_plain(label)], _synonyms):
        indices.append(index := defaultdict[str, set[int]](set))
        for number, label in labels.items():
            for spelling in spellings(label):
                index[spelling].add(number)
    classes = {}
    for name in names:
        keys = (name, _plain(name), _plain(name))
        found = next(
            (index[key] for index, key in zip(indices, keys, strict=True) if key in index), set()
        )
        if len(found) > 1:
            shown = " and ".join(f"{number} ({labels[number]!r})" for number in sorted(found)[:4])
            raise ValueError(
                f"the {noun} {name!r} is ambiguous: it fits the classes {shown}; give --labels "
                "that tell them apart, or use class numbers"
            )
        if not found:
            raise ValueError(_unknown(name, labels, noun))
        (classes[name],) = found
    return classes


def _unknown(name: str, labels: Mapping[int, str], noun: str) -> str:
    if noun == "subfolder" and name.casefold() in _SPLITS:
        return f"the subfolder {name!r} is no class; give the folder that holds the classes' own"
    if not labels:
        return (
            f"the {noun} {name!r} is not a class number, and the model has no labels; give "
            "--labels with its class names in order"
        )
    close = get_close_matches(name, labels.values(), 1)
    hint = f"did you mean {close[0]!r}?" if close else f"they begin {list(labels.values())[:5]}"
    return f"the {noun} {name!r} matches none of the model's labels; {hint}"


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"(?<=\S)-(?=\S)|[\s_]+", " ", re.sub(r"\s*,\s*", ",", folded)).strip()


def _synonyms(label: str) -> Iterable[str]:
    """As in ImageNet's "n01440764 tench, Tinca tinca"."""
    synset, rest = re.match(r"(n\d{8}\b)?(.*)", label, re.DOTALL).groups()  # type: ignore[union-attr]
    return map(_plain, filter(None, (synset, rest, *rest.split(","))))
