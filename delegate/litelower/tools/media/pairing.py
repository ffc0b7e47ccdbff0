"""For a model with several inputs, which .npy file is which input of which sample."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from litelower_lowering.ir.values import Value


def pair_files(
    files: Sequence[Path], inputs: Mapping[str, Value], *, is_ordered: bool
) -> list[tuple[Path, ...]]:
    """Each sample's files in the order of the inputs. Raises ValueError where names do not tell.

    Files of one sample share their folder and whatever their names hold beside the input's.
    """
    aliases = _aliases(inputs)
    found = {file: _match(file, aliases) for file in files}
    if not any(found.values()):
        words = ("input_", "input", "arr_", "in", "")
        numbered = {f"{word}{i}": i for i in range(len(inputs)) for word in words}
        if {numbered.get(_plain(file.stem)) for file in files} == {*range(len(inputs))}:
            found = {file: (numbered[_plain(file.stem)], "") for file in files}
    if len(files) == len(inputs):
        named = {match[0]: file for file in files if (match := found[file])}
        nameless = [file for file in files if not found[file]]
        are_distinct = len(named) + len(nameless) == len(files)
        if are_distinct and len(nameless) <= 1:
            return [tuple(named.get(i) or nameless[0] for i in range(len(inputs)))]
        if is_ordered and (not are_distinct or all(files[i] == f for i, f in named.items())):
            return [tuple(files)]
    samples: dict[tuple[Path, str], dict[int, Path]] = {}
    for file, match in found.items():
        if match is None:
            raise ValueError(f"{file} is named after no input; {how_to_give(inputs)}")
        sample = samples.setdefault((file.parent, match[1]), {})
        if (other := sample.setdefault(match[0], file)) != file:
            raise ValueError(f"{other} and {file} are named after the same input")
    return [tuple(sample[i] for i in sorted(sample)) for sample in samples.values()]


def how_to_give(inputs: Mapping[str, Value]) -> str:
    return (
        f"the model takes the inputs {list(inputs)}; give one .npy file for each, named after it "
        "or listed in that order, or .npz files that hold them all"
    )


def _aliases(inputs: Mapping[str, Value]) -> dict[str, int]:
    """Each input's position by its names, the longest first, so that `ids` leaves `type_ids`."""
    aliases: dict[str, int] = {}
    for position, (name, value) in enumerate(inputs.items()):
        aliases[_plain(name)] = position
        for known in (name, value.tensor.name):
            for alias in (known, re.sub(r"^serving_default_|:\d+$", "", known)):
                aliases.setdefault(_plain(alias), position)
    return dict(sorted(aliases.items(), key=lambda entry: -len(entry[0])))


def _match(file: Path, aliases: Mapping[str, int]) -> tuple[int, str] | None:
    """The input that a file is named after, and the rest of its name."""
    stem = f"_{_plain(file.stem)}_"
    for alias, position in aliases.items():
        if alias and f"_{alias}_" in stem:
            return position, stem.replace(f"_{alias}_", "_", 1)
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")
