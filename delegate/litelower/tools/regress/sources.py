"""Give each of a set of models a name that stays the same from one checkout to the next."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from litelower_models.format.reader import ModelSource

Models = ModelSource | Iterable[ModelSource] | Mapping[str, ModelSource]


def find_models(models: Models) -> tuple[dict[str, ModelSource], list[Path]]:
    """The models by name, and the folders that were searched for them.

    A file goes by its name, with its folders if names collide.
    """
    if isinstance(models, Mapping):
        return dict(models), []
    is_one = isinstance(models, str | bytes | bytearray | memoryview)
    given = list(models) if isinstance(models, Iterable) and not is_one else [models]
    paths: dict[Path, None] = {}
    folders = []
    unnamed: dict[str, ModelSource] = {}
    for source in given:
        if not isinstance(source, str | os.PathLike):
            unnamed[f"model{len(unnamed) or ''}"] = source  # type: ignore[assignment]
        elif (path := Path(source).absolute()).is_dir():
            if not (found := sorted(path.rglob("*.tflite"))):
                raise ValueError(f"{source} holds no .tflite file")
            folders.append(path)
            paths.update(dict.fromkeys(found))
        else:
            paths[path] = None
    if len({path.name for path in paths}) == len(paths):
        return {path.name: path for path in paths} | unnamed, folders
    root = os.path.commonpath(list(paths))
    return {path.relative_to(root).as_posix(): path for path in paths} | unnamed, folders
