"""Samples with their true classes, from a folder, a table or an archive."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from litelower.tools.evaluate.archives import read_archive
from litelower.tools.evaluate.tables import read_table
from litelower.tools.media.finding import Listing, list_folder
from litelower_models.diagnostics import printable
from litelower_models.graph import Array

log = logging.getLogger("litelower")

DataSource = str | os.PathLike[str] | Mapping[str, Array] | tuple[Array, ...]

_NO_CLASS = ("__MACOSX", "__pycache__", "@eaDir")  # what archivers and file servers leave


@dataclass(frozen=True)
class LabelledData:
    truths: list[str]  # each sample's class, as the data spells it
    found: Listing = field(default_factory=Listing)  # a file for each sample,
    stacks: Mapping[str, Array] = field(default_factory=dict)  # or arrays with a row for each
    noun: str = "label"  # what holds a class's name, for messages
    are_numbers: bool = False  # the truths are known to be class numbers

    def source(self, sample: int) -> str:
        return f"sample {sample}" if self.stacks else str(self.found.files[sample])


def read_labelled(data: DataSource) -> LabelledData:
    if isinstance(data, tuple):
        data = {f"arr_{position}": array for position, array in enumerate(data)}
    if not isinstance(data, Mapping | str | os.PathLike):
        raise ValueError("the data must be a path, a mapping of arrays, or (inputs, labels)")
    if not isinstance(data, Mapping):
        path = Path(data)
        if path.is_dir():
            return _read_folder(path)
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if path.suffix.lower() in (".tflite", ".npy"):
            raise ValueError(
                f"{path} is no labelled data; after the models, give a folder with a subfolder "
                "for each class, a CSV of files and labels, or an .npz of inputs and labels"
            )
        if path.suffix.lower() != ".npz":
            files, truths = read_table(path)
            return LabelledData(truths, Listing(files))
    stacks, truths, are_numbers = read_archive(data)
    return LabelledData(truths, stacks=stacks, are_numbers=are_numbers)


def _read_folder(folder: Path) -> LabelledData:
    listed = list_folder(folder)
    found, truths = Listing(skipped=listed.skipped), []
    for file in listed.files:
        name, *inside = file.relative_to(folder).parts or ("",)
        if not inside:
            raise ValueError(
                f"{file} is in no class's subfolder; {folder} needs one subfolder for each class, "
                "with its samples in it, or else give a CSV of files and labels"
            )
        if {name, *inside}.isdisjoint(_NO_CLASS):
            found.files.append(file)
            truths.append(name)
    if not truths:
        raise ValueError(f"{folder} has no subfolder with pictures, sounds or NumPy files in it")
    names = {each.name for each in folder.iterdir() if each.is_dir() and each.name[0] != "."}
    if twice := [each for each in found.skipped if each.name in names and each.parent == folder]:
        raise ValueError(f"{twice[0]} is a link to the samples of another class")
    if empty := sorted(names - {*truths, *_NO_CLASS}):
        log.warning("these classes have no samples: %s", printable(", ".join(empty)))
    return LabelledData(truths, found, noun="subfolder")
